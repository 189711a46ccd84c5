"""Notice that a live run's folder is deleted, moved or read-only, and keep the work elsewhere."""

import contextlib
import json
import shlex
import shutil
import time
from pathlib import Path

from robusttrain.errors import TrainingFailed
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.ownership import LOCK_NAME, Claim, write_obstacle

_COPIED = ("metrics.jsonl", "events.jsonl", "fingerprints.json", "remedies", "best.safetensors")
_CHECK_SECONDS = 0.25  # not after every step, since a shared disk answers slowly


class FolderGuard:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next_check = 0.0

    def check(self) -> None:
        if time.monotonic() >= self._next_check:
            require_in_place(self._folder)
            self._next_check = time.monotonic() + _CHECK_SECONDS


def require_in_place(folder: RunFolder) -> None:
    """End the run if it has lost its folder. The ranks then save as after any fault."""
    if problem := relocate(folder):
        raise TrainingFailed(problem)


def relocate(folder: RunFolder, has_finished: bool = False) -> str:
    """Make `folder` a place that the run can write to. Returns a message if it is another one."""
    claim = folder.current_claim
    if not claim or (home := claim.find()) == Path(claim.path):
        return ""
    problem = f"The run folder {folder.given_name} {_fate(claim)}."
    if not (home or folder.record.get("first_start")):
        return f"{problem} This start had not trained yet. Start it again, with a usable run.dir."
    if not (home or _make_spare(folder, claim)):
        return f"{problem} No other place can be written to, so the latest steps are lost."
    lost = "" if claim.original() else ", without the earlier metrics and best weights"
    quoted = shlex.quote(folder.name)
    hint = f" To go on, run the same command with run.dir={quoted}, or `robusttrain fit {quoted}`."
    return f"{problem} The work is kept in {folder.name}{lost}." + hint * (not has_finished)


def _fate(claim: Claim) -> str:
    path, original = Path(claim.path), claim.original()
    if original == path:
        return f"has become read-only ({write_obstacle(path) or 'for a time'})"
    fate = f"was moved to {original}" if original else "was deleted, or moved to another disk"
    return fate + ", and another run is there now" * (path / "run.json").exists()


def _make_spare(folder: RunFolder, claim: Claim) -> bool:
    original = claim.original()
    for spare in claim.spares():
        with contextlib.suppress(OSError):
            spare.mkdir(exist_ok=True)  # not its parents: the user may have deleted those
            (spare / "logs" / "live").mkdir(parents=True, exist_ok=True)
            for source in (original / name for name in _COPIED) if original else ():
                with contextlib.suppress(OSError):
                    _copy(source, spare / source.name)
            (spare / "run.json").write_text(json.dumps(folder.record, indent=1))
            (spare / "config.yaml").write_bytes(folder.config_text)
            (spare / LOCK_NAME).write_text(json.dumps({"token": claim.token}))
            return claim.find() is not None
    return False


def _copy(source: Path, target: Path) -> None:
    """Without the permissions, which may be read-only."""
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for file in source.iterdir():
            _copy(file, target / file.name)
    else:
        shutil.copyfile(source, target)
