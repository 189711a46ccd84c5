"""How a rank or an attempt ended, and why it was asked to stop."""

import enum
import time
from dataclasses import dataclass, field

from robusttrain.errors import EXIT_FAILED


class StopReason(enum.IntEnum):
    NONE = 0
    RELAUNCH = 1  # the supervisor starts the ranks again, with other settings
    SIGNAL = 2
    CONSOLE_CLOSED = 3
    MEMORY = 4
    CTRL_C = 5


class Ending(str, enum.Enum):
    FINISHED = "finished"
    STOPPED = "stopped"
    REFUSED = "refused"  # bad input
    FAILED = "failed"  # diagnosed, and a restart would not help
    ERROR = "error"  # an exception in the user's code
    REMEDIED = "remedied"  # a remedy is stored, so a restart will go differently
    PROBE = "probe"  # the first collective failed
    STALL = "stall"
    CRASH = "crash"
    KILLED = "killed"
    LINK = "link"  # a collective failed, and no rank is known to be the cause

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
    stop_reason: int = 0  # if the run was asked to stop before this fault, which may be an effect
    at: float = field(default_factory=time.time)

    @property
    def is_fault(self) -> bool:
        return self.ending not in (Ending.FINISHED, Ending.STOPPED)

    @property
    def text(self) -> str:
        return f"{self.message}\n{self.traceback}".rstrip()
