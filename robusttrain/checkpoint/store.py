"""Checkpoints on disk: written atomically, verified, pruned, and skipped when damaged."""

import contextlib
import threading
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import torch

from robusttrain.checkpoint.snapshot import Snapshotter, not_finite
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import replacing
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

FORMAT_VERSION = 1

State = dict[str, Any]


class CheckpointStore:
    def __init__(self, folder: RunFolder, keep: int, events: EventLog) -> None:
        self.folder = folder
        self.keep = keep
        self.events = events
        self.snapshotter = Snapshotter()
        self._writer: threading.Thread | None = None

    def save_in_background(self, step: int, state: State, parameters: Collection[str]) -> None:
        """Returns once the state is copied. A failure to write is announced, and not raised."""
        self.finish()
        arguments = step, self.snapshotter.take(state), parameters
        self._writer = threading.Thread(
            target=self._write_or_announce, args=arguments, name="checkpoint", daemon=True
        )
        self._writer.start()

    def save(
        self, step: int, state: State, parameters: Collection[str], verify: bool = True
    ) -> None:
        """`parameters` names the model's entries that must be finite. A buffer need not be."""
        self.finish()
        self._write(step, self.snapshotter.take(state, copy=False), parameters, verify)

    def finish(self) -> None:
        if self._writer:
            self._writer.join()
            self._writer = None

    def newest_intact(self) -> Path | None:
        steps = self.folder.saved_steps()
        damaged: dict[int, str] = {}
        for step in reversed(steps):
            if (damage := _damage(self.folder.checkpoint(step))) is None:
                self._set_aside(damaged, step)
                self._prune()
                return self.folder.checkpoint(step)
            damaged[step] = damage
        self._set_aside(damaged, 0)
        return None

    def _set_aside(self, damaged: dict[int, str], instead: int) -> None:
        for step, damage in damaged.items():
            file = self.folder.checkpoint(step)
            file.replace(file.with_suffix(".damaged"))
            plan = f"Using step {instead}" if instead else "No other is left: starting from step 0"
            message = (
                f"The checkpoint {self.folder.shown(file)} is damaged ({damage}), and was renamed "
                f"to {file.stem}.damaged. {plan}."
            )
            self.events.announce("checkpoint_damaged", step, message)

    def _write_or_announce(self, step: int, snapshot: State, parameters: Collection[str]) -> None:
        try:
            self._write(step, snapshot, parameters, verify=True)
        except TrainingFailed as error:
            self.events.announce("checkpoint_failed", step, f"{error} Training goes on.")

    def _write(self, step: int, snapshot: State, parameters: Collection[str], verify: bool) -> None:
        failed = f"The checkpoint of step {step} was not written"
        checked = {
            "model": {name: snapshot["model"].get(name) for name in parameters},
            "optimizer": snapshot["optimizer"]["state"],
            "average": snapshot["average"],
        }
        if bad := next(not_finite(checked), None):
            raise TrainingFailed(f"{failed}: {bad} holds NaN or infinity. Lower optim.lr.")
        try:
            with replacing(self.folder.checkpoint(step)) as scratch:
                with scratch.open("wb") as file:
                    watched: Any = _WatchedFile(file)
                    torch.save({"version": FORMAT_VERSION, **snapshot}, watched)
                    if watched.error:
                        raise watched.error
                if verify and (damage := _damage(scratch)):
                    raise OSError(f"it read back damaged: {damage}")
        except OSError as error:
            raise TrainingFailed(
                f"{failed}: {error.strerror or error}. The earlier ones are intact. Free some "
                f"space on the disk that holds {self.folder.name}, or lower checkpoint.keep."
            ) from None
        if verify:
            self._prune()

    def _prune(self) -> None:
        for step in self.folder.saved_steps()[: -self.keep]:
            with contextlib.suppress(OSError):
                self.folder.checkpoint(step).unlink()


def load_checkpoint(path: Path) -> dict[str, Any]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["version"] > FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a newer robusttrain. Upgrade to resume it.")
    return state


class _WatchedFile:
    """Reports progress during a long write, and keeps the OSError, which torch.save would hide."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.flush = file.flush
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        if heartbeat.current().phase == Phase.SAVING:
            heartbeat.note_progress()
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = self.error or error
            return len(data)


def _damage(path: Path) -> str | None:
    """What is wrong with the file, if anything. torch.load does not check the zip checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return "it is not a checkpoint"
            part = archive.testzip()
    except PermissionError:
        raise
    except Exception as error:  # what zipfile raises depends on which byte is wrong
        return str(error) or type(error).__name__
    return part and f"the checksum of {part} is wrong"
