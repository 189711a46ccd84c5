"""Checkpoints on disk: written atomically, verified, pruned, and skipped when damaged."""

import contextlib
import errno
import json
import threading
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import torch

from robusttrain.checkpoint.snapshot import Snapshotter, not_finite
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.rundir import rescue
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import DISK_FULL, read_json, replacing
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.healthy import keep_healthy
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
        self._own: set[int] = set()  # steps whose files are known to be this run's
        self._facts: dict[str, Any] = {}

    def describe_model(self, facts: dict[str, Any]) -> None:
        """What a weights file says of its model, so that a checkpoint can serve as one."""
        self._facts = facts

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
        if not state.get("progress", {}).get("finished"):
            if verify:  # a stop, after which the same command would not find this checkpoint
                rescue.require_in_place(self.folder)
        elif problem := rescue.relocate(self.folder, has_finished=True):
            self.events.announce("warning", step, problem)

    def finish(self) -> None:
        if self._writer:
            self._writer.join()
            self._writer = None

    def newest_intact(self) -> Path | None:
        rescue.require_in_place(self.folder)
        self._set_aside_foreign(read_json(self.folder.marker).get("id"))
        steps = self.folder.saved_steps()
        damaged: dict[int, str] = {}
        for step in reversed(steps):
            if (damage := damage_of(self.folder.checkpoint(step))) is None:
                self._set_aside(damaged, step)
                self._prune()
                return self.folder.checkpoint(step)
            damaged[step] = damage
        self._set_aside(damaged, 0)
        return None

    def _set_aside_foreign(self, run_id: str | None) -> None:
        """A checkpoint without an id is from an older release, and counts as the run's own."""
        folder, steps = self.folder, self.folder.saved_steps()
        unknown = [step for step in steps if step not in self._own]
        ids = {step: stored_record(folder.checkpoint(step)).get("id") for step in unknown}
        foreign = [step for step in unknown if ids[step] not in (None, run_id)]
        self._own = set(steps) - set(foreign)
        for step in foreign:
            file = folder.checkpoint(step)
            problem = f"The checkpoint {folder.shown(file)} belongs to another run"
            if not self._own:  # never after a write
                raise ConfigError(
                    f"{problem}, and this run has none of its own. To go on with that run, copy "
                    "its whole folder; to start from its weights, set train.init_from to its "
                    "folder. Remove the file to train this run from step 0."
                )
            file.replace(file.with_suffix(".foreign"))
            message = f"{problem}, so it is not used. It was renamed to {file.stem}.foreign."
            self.events.announce("checkpoint_foreign", step, message)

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
        record = {**self.folder.record, "checksum": _checksum(self.folder.record)}
        content = {"version": FORMAT_VERSION, "run": record, "facts": self._facts, **snapshot}
        try:
            rescue.relocate(self.folder)
            try:
                self._write_file(step, content, verify)
            except OSError:
                if not rescue.relocate(self.folder):  # unless it was lost during the write
                    raise
                self._write_file(step, content, verify)
        except OSError as error:
            name = self.folder.name
            fix = f"Check the disk that holds {name}"
            if error.errno in (*DISK_FULL, errno.EFBIG):
                fix = f"Free some space on the disk that holds {name}, or lower checkpoint.keep"
            advice = rescue.relocate(self.folder) or f"The earlier ones are intact. {fix}."
            raise TrainingFailed(f"{failed}: {error.strerror or error}. {advice}") from None
        self._own.add(step)
        with contextlib.suppress(OSError):
            self._set_aside_foreign(self.folder.record.get("id"))
        healthy_steps = snapshot.get("progress", {}).get("healthy_steps", {}).values()
        keep_healthy(self.folder, healthy_steps, leaving=self.folder.saved_steps()[: -self.keep])
        if verify:
            self._prune()

    def _write_file(self, step: int, content: State, verify: bool) -> None:
        if not self.folder.is_lost():
            self.folder.restore_layout()
        with replacing(self.folder.checkpoint(step)) as scratch:
            with scratch.open("wb") as file:
                watched: Any = _WatchedFile(file)
                torch.save(content, watched)
                if watched.error:
                    raise watched.error
            if verify and (damage := damage_of(scratch)):
                raise OSError(f"it read back damaged: {damage}")

    def _prune(self) -> None:
        for step in self.folder.saved_steps()[: -self.keep]:
            with contextlib.suppress(OSError):
                self.folder.checkpoint(step).unlink()


def load_checkpoint(path: Path) -> dict[str, Any]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["version"] > FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a newer robusttrain. Upgrade to resume it.")
    return state


def stored_record(path: Path) -> dict[str, Any]:
    """The run.json of the run that wrote the checkpoint. Empty if it has none, or is damaged."""
    with contextlib.suppress(Exception):
        record = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["run"]
        return dict(record) if record.pop("checksum") == _checksum(record) else {}
    return {}


def _checksum(record: dict[str, Any]) -> int:
    """So that a flipped bit cannot make a checkpoint look like another run's."""
    return zlib.crc32(json.dumps(record).encode())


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


def damage_of(path: Path) -> str | None:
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
