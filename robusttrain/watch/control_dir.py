"""The temporary folder through which one machine's ranks, workers and watcher communicate."""

import contextlib
import dataclasses
import enum
import faulthandler
import os
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

from robusttrain.errors import TrainingFailed
from robusttrain.rundir.files import read_json, write_json
from robusttrain.watch import heartbeat
from robusttrain.watch.outcome import Ending, Outcome

# Real-time signals, because schedulers and users' code claim SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else None
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else None

_SPARE_FILES = 8
_SPARE_BYTES = 2**17


class Flag(enum.IntEnum):
    STOP = 0  # a StopReason: save and exit
    ABORT = 1  # a rank is lost: stop waiting for it
    EXTEND_DEADLINE = 2  # counts up while the watcher sees the slow ranks making progress
    RECYCLE_WORKERS = 3  # counts up each time that memory is low


class ControlDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.flags = memoryview(heartbeat.map_file(path / "flags", 8 * len(Flag))).cast("q")
        self._stack_file: Any = None

    @classmethod
    def create(cls) -> "ControlDir":
        """In the temporary folder, or in memory if that is full, with some space reserved."""
        problem = None
        for root in (None, "/dev/shm"):
            path = None
            try:
                path = Path(tempfile.mkdtemp(prefix="robusttrain-", dir=root))
                for number in range(_SPARE_FILES):
                    (path / f"{number}.spare").write_bytes(os.urandom(_SPARE_BYTES))
                return cls(path)
            except OSError as error:
                problem = problem or error
                if path:
                    shutil.rmtree(path, ignore_errors=True)
        raise TrainingFailed(
            f"The watcher needs 2 MB in a temporary folder ({problem}). Free some space, or set "
            "TMPDIR to another folder."
        )

    def make_room(self) -> None:
        """Give up reserved space, so that heartbeats, stacks and outcomes fit on a full disk."""
        with contextlib.suppress(OSError, StopIteration):
            if shutil.disk_usage(self.path).free < _SPARE_BYTES // 2:
                next(self.path.glob("*.spare")).unlink()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return ControlDir, (self.path,)

    def rank_heartbeat(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.beat"

    def worker_heartbeat(self, pid: int) -> Path:
        return self.path / f"worker-{pid}.beat"

    def stack_file(self, pid: int) -> Path:
        return self.path / f"{pid}.stack"

    def register(self, beat: Path) -> None:
        """Publish this process's heartbeat, and let the watcher ask for its stack."""
        self.make_room()
        self._stack_file = self.stack_file(os.getpid()).open("ab")
        if DUMP_SIGNAL:
            faulthandler.register(DUMP_SIGNAL, self._stack_file, all_threads=True)
        heartbeat.publish_to(beat)

    def record_crashes(self) -> None:
        faulthandler.enable(self._stack_file, all_threads=True)

    def unregister(self) -> None:
        heartbeat.publish_to(None)
        if DUMP_SIGNAL:
            faulthandler.unregister(DUMP_SIGNAL)

    def is_first_to(self, act: str) -> bool:
        """True for only the first process that calls it."""
        with contextlib.suppress(OSError):
            (self.path / act).touch(exist_ok=False)
            return True
        return not self.path.exists()

    def post(self, name: str, value: dict[str, Any]) -> None:
        """Leave a value for another process to `fetch`."""
        self.make_room()
        with contextlib.suppress(OSError):
            write_json(self.path / f"{name}.json", value, durable=False)

    def fetch(self, name: str) -> dict[str, Any]:
        return read_json(self.path / f"{name}.json")

    def post_outcome(self, owner: int | str, outcome: Outcome) -> None:
        self.post(f"outcome-{owner}", dataclasses.asdict(outcome))

    def outcome(self, owner: int | str) -> Outcome | None:
        stored = self.fetch(f"outcome-{owner}")
        return Outcome(**{**stored, "ending": Ending(stored["ending"])}) if stored else None
