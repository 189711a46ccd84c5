"""A part of the check, and its result."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from scripts.benchmark.figures import Figure

EXIT_PASSED, EXIT_FAILED, EXIT_NO_GPU, EXIT_SKIPPED = 0, 1, 2, 3


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    MISSED = "MISSED"  # it ran, and a figure is on the wrong side of its target
    CUT = "CUT"  # by its time limit, or by a signal
    NOT_RUN = "NOT RUN"  # its turn has not come, or no time was left for it
    RUNNING = "RUNNING"
    SKIPPED = "SKIPPED"  # the machine lacks something that it, or one of its tests, needs


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    summary: str = ""
    details: str = ""
    figures: list[Figure] = field(default_factory=list)
    seconds: float | None = None


@dataclass(frozen=True)
class Part:
    """A command. In its arguments, FOLDER stands for an empty folder of its own.

    `judge` gets that folder and the command's output, even if the command failed or was cut.
    """

    name: str
    command: list[str]
    limit: float  # in seconds
    judge: Callable[[Path, str], Result] = lambda folder, output: Result(Verdict.PASSED)
    reason_to_skip: str = ""


FOLDER = "{folder}"


def exit_status(results: list[Result]) -> int:
    verdicts = {result.verdict for result in results}
    if verdicts == {Verdict.PASSED}:
        return EXIT_PASSED
    return EXIT_SKIPPED if verdicts <= {Verdict.PASSED, Verdict.SKIPPED} else EXIT_FAILED


def tail(text: str, lines: int = 40) -> str:
    """The end of a text, with very long lines cut, so that the report is short enough to paste."""
    return "\n".join(line[:300] for line in text.rstrip().splitlines()[-lines:])
