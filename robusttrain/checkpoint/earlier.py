"""Find the checkpoint that `train.continue_from` names. Its run is only read, and may be live."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from robusttrain.checkpoint.store import damage_of, load_checkpoint, stored_record
from robusttrain.config.locate import is_run_folder
from robusttrain.errors import ConfigError
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.experiment import is_complete
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat

_KEYS = {"version", "progress", "model", "optimizer", "scheduler"}


def copy_checkpoint(source: str, copy: Path, events: EventLog) -> tuple[str | None, dict[str, Any]]:
    """Returns the folder of the checkpoint's run, if it is still there, and that run's record."""
    path = Path(source).expanduser()
    path = path.parent if path.name == "config.yaml" else path
    if not path.exists():
        raise _refusal(source, "does not exist. Give a run folder, or one of its checkpoints.")
    run = RunFolder(path if path.is_dir() else path.absolute().parent.parent)
    marker = read_json(run.marker)
    try:
        if path.is_dir():
            _copy_newest(source, run, marker.get("id"), copy, events)
        else:
            shutil.copyfile(path, copy)
            if damage := damage_of(copy):
                raise _not_a_checkpoint(source, damage)
    except OSError as error:
        fix = "Check that it can be read, and that the disk of run.dir has room for it."
        raise _refusal(source, f"could not be copied ({error.strerror}). {fix}") from None
    record = stored_record(copy)
    if not is_run_folder(run.path) or record.get("id") not in (None, marker.get("id")):
        return None, record
    return str(run.path), marker if is_complete(marker) and not record else record


def load_copy(source: str, copy: Path) -> dict[str, Any]:
    try:
        if (stored := load_checkpoint(copy)).keys() >= _KEYS:
            return stored
    except ConfigError:
        raise _refusal(source, "was written by a newer robusttrain. Upgrade to use it.") from None
    except Exception:  # what torch raises depends on what the file holds
        pass
    raise _not_a_checkpoint(source, "it holds something else")


def _copy_newest(
    source: str, run: RunFolder, run_id: str | None, copy: Path, events: EventLog
) -> None:
    tried: set[int] = set()
    while step := max(set(run.saved_steps()) - tried, default=0):
        tried.add(step)
        heartbeat.note_progress()
        with contextlib.suppress(FileNotFoundError):  # a live run has replaced it
            shutil.copyfile(run.checkpoint(step), copy)
            is_foreign = stored_record(copy).get("id") not in (None, run_id) and run_id
            if not (problem := damage_of(copy) or (is_foreign and "it belongs to another run")):
                return
            message = f"{run.shown(run.checkpoint(step))} is passed over: {problem}."
            events.announce("checkpoint_damaged", step, message)
    fix = "Give a run folder with a file in its checkpoints folder, or such a file."
    if run.final_weights.exists() or run.best_weights.exists():
        fix = f"To start from its weights alone, set train.init_from={source} instead."
    raise _refusal(source, f"holds no checkpoint to go on from. {fix}")


def _not_a_checkpoint(source: str, why: str) -> ConfigError:
    return _refusal(
        source,
        f"is not a whole checkpoint of a robusttrain run ({why}). Give a run folder, or a file "
        "from its checkpoints folder. To start from weights alone, set train.init_from instead.",
    )


def _refusal(source: str, problem: str) -> ConfigError:
    return ConfigError(f"train.continue_from is '{source}', which {problem}")
