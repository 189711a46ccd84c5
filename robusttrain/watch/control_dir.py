"""The temporary folder through which one machine's ranks, workers and watcher communicate."""

import contextlib
import dataclasses
import enum
import faulthandler
import glob
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from robusttrain.errors import TrainingFailed
from robusttrain.rundir import console
from robusttrain.rundir.files import read_json, write_json
from robusttrain.watch import heartbeat
from robusttrain.watch.outcome import Ending, Outcome

# Real-time signals, because schedulers and users' code claim SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else None
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else None

_SPARE_FILES = 8
_SPARE_BYTES = 2**17
_DELETED = " (deleted)"

_records_crashes = False


class Flag(enum.IntEnum):
    STOP = 0  # a StopReason: save and exit
    ABORT = 1  # a rank is lost: stop waiting for it
    EXTEND_DEADLINE = 2  # counts up while the watcher sees the slow ranks making progress
    RECYCLE_WORKERS = 3  # counts up each time that memory is low


class ControlDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "flags").exists():
            self.restore()
        self.flags = memoryview(heartbeat.map_file(path / "flags", 8 * len(Flag))).cast("q")
        self._stack_file: Any = None
        self._store_file: Any = None

    @classmethod
    def create(cls) -> "ControlDir":
        """In the temporary folder, or in memory if that is unfit, with some space reserved."""
        problem = None
        for root in (None, "/dev/shm"):
            path = None
            try:
                path = Path(tempfile.mkdtemp(prefix="robusttrain-", dir=root))
                for number in range(_SPARE_FILES):
                    (path / f"{number}.spare").write_bytes(os.urandom(_SPARE_BYTES))
                with (path / "flags").open("wb") as flags:
                    _require_locks(flags.fileno())
                if problem:
                    console.warn(f"TMPDIR cannot be used ({problem}), so the watcher uses {root}.")
                return cls(path)
            except OSError as error:
                problem = problem or error
                if path:
                    shutil.rmtree(path, ignore_errors=True)
        raise TrainingFailed(
            f"The watcher needs 2 MB in a temporary folder that has file locks ({problem}). Free "
            "some space, or set TMPDIR to a folder on a local disk."
        )

    def restore(self) -> None:
        """After a cleaner has deleted the folder or its files, link to those that are still open.

        The links go through this process's descriptors, which it therefore never closes.
        """
        with contextlib.suppress(OSError):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        inside = os.path.realpath(self.path) + os.sep
        for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                target = os.readlink(descriptor)
                link = Path(target.removesuffix(_DELETED))
                if target.startswith(inside) and target.endswith(_DELETED) and not link.exists():
                    own = os.open(descriptor, os.O_RDONLY)
                    link.unlink(missing_ok=True)  # a link through a process that has ended
                    link.symlink_to(f"/proc/{os.getpid()}/fd/{own}")

    def store_file(self) -> Path:
        """For torch's FileStore, which does not keep it open as `restore` needs."""
        self._store_file = (self.path / "store").open("ab")
        return self.path / "store"

    def make_room(self) -> None:
        """Give up reserved space, so that heartbeats, stacks and outcomes fit on a full disk."""
        if not (self.path / "flags").exists():
            self.restore()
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
        global _records_crashes
        _records_crashes = True
        faulthandler.enable(self._stack_file, all_threads=True)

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


def unregister() -> None:
    heartbeat.publish_to(None)
    if DUMP_SIGNAL:
        faulthandler.unregister(DUMP_SIGNAL)


def forget_registration() -> None:
    """In a fork, whose progress and crashes are not its parent's."""
    unregister()
    if _records_crashes:
        faulthandler.disable()


def _require_locks(descriptor: int) -> None:
    """torch's FileStore needs them, and some network file systems have none."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError as error:
            raise OSError(f"flock fails in {tempfile.gettempdir()}: {error.strerror}") from None
