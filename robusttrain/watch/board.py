"""The scratch folder through which one machine's ranks, workers and watcher talk."""

import contextlib
import dataclasses
import enum
import faulthandler
import os
import shutil
import signal
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robusttrain.errors import EXIT_FAILED, TrainingFailed
from robusttrain.rundir.files import read_json, write_json
from robusttrain.watch import heartbeat

# Real-time signals, because schedulers and users' code claim SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else None
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else None

_SPARE_FILES = 8
_SPARE_BYTES = 2**17


class StopReason(enum.IntEnum):
    NONE = 0
    RELAUNCH = 1  # the supervisor starts the ranks again, with other settings
    SIGNAL = 2
    CONSOLE_CLOSED = 3
    MEMORY = 4
    CTRL_C = 5


class Order(enum.IntEnum):
    STOP = 0  # a StopReason: save and leave
    ABORT = 1  # a rank is lost: stop waiting for it
    HOLD = 2  # counts up while the watcher vouches for the ranks that are being waited for
    SHED = 3  # counts up each time that loader workers should give back memory


class Ending(str, enum.Enum):
    FINISHED = "finished"
    STOPPED = "stopped"
    REFUSED = "refused"  # bad input
    FAILED = "failed"  # diagnosed, and a restart would not help
    ERROR = "error"  # an exception in the user's code
    REMEDIED = "remedied"  # a restart will go differently
    PROBE = "probe"  # the first collective failed
    STALL = "stall"
    CRASH = "crash"
    KILLED = "killed"
    LINK = "link"  # a collective failed, and no rank owns the fault

    def __str__(self) -> str:
        return self.value


@dataclass
class Outcome:
    """How a rank, or a whole attempt, ended."""

    ending: Ending
    message: str = ""
    step: int = 0
    rank: int | None = None
    place: str = ""
    traceback: str = ""
    evidence: str = ""
    exit_status: int = EXIT_FAILED
    metrics: dict[str, float] = field(default_factory=dict)
    while_starting: bool = False
    on_device: bool = False  # a kernel failed; `place` is known only if launches were blocking
    at: float = field(default_factory=time.time)

    @property
    def is_fault(self) -> bool:
        return self.ending not in (Ending.FINISHED, Ending.STOPPED)

    @property
    def text(self) -> str:
        return f"{self.message}\n{self.traceback}".rstrip()


class Board:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.orders = memoryview(heartbeat.map_file(path / "orders", 8 * len(Order))).cast("q")
        self._stack_file: Any = None

    @classmethod
    def create(cls) -> "Board":
        """In the temporary folder, or in memory if that is full, with some space set aside."""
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
        """A disk that fills must not take the heartbeats, stacks and outcomes with it."""
        with contextlib.suppress(OSError, StopIteration):
            if shutil.disk_usage(self.path).free < _SPARE_BYTES // 2:
                next(self.path.glob("*.spare")).unlink()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (self.path,)

    def rank_beat(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.beat"

    def worker_beat(self, pid: int) -> Path:
        return self.path / f"worker-{pid}.beat"

    def stack_file(self, pid: int) -> Path:
        return self.path / f"{pid}.stack"

    def check_in(self, beat: Path) -> None:
        """Publish this process's heartbeat, and let the watcher ask for its stack."""
        self.make_room()
        self._stack_file = self.stack_file(os.getpid()).open("ab")
        if DUMP_SIGNAL:
            faulthandler.register(DUMP_SIGNAL, self._stack_file, all_threads=True)
        heartbeat.publish_to(beat)

    def record_crashes(self) -> None:
        faulthandler.enable(self._stack_file, all_threads=True)

    def check_out(self) -> None:
        heartbeat.publish_to(None)
        if DUMP_SIGNAL:
            faulthandler.unregister(DUMP_SIGNAL)

    def is_first_to(self, act: str) -> bool:
        """True for one of the processes that ask."""
        with contextlib.suppress(OSError):
            (self.path / act).touch(exist_ok=False)
            return True
        return not self.path.exists()

    def post(self, name: str, value: dict[str, Any]) -> None:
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
