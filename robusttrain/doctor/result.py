"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    """A "problem" stops training, a "warning" may, and a "note" is only worth knowing."""

    topic: str
    level: Literal["ok", "note", "warning", "problem"]
    finding: str
    fix: str = ""
