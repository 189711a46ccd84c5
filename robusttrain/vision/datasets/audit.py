"""What a dataset's `audit()` tells `robusttrain check`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Notices = list[tuple[str, str]]  # a message and its kind, as `Trainer.notify` takes them
NOT_READY = "not_ready"  # the kind of finding after which `check` does not say "Ready to train"


@dataclass(frozen=True)
class Finding:
    """One kind of problem in the data. A problem that stops training is a `DataError` instead."""

    kind: str
    """A stable name for scripts, such as "unpaired_image"."""
    message: str
    """The cause, what was done about it, and the fix."""
    files: Sequence[str | Path] = ()
    count: int | None = None
    """How often it occurs, if that is not once per file."""
    level: Literal["warning", "note"] = "warning"


@dataclass(frozen=True)
class Audit:
    """The audit of one split. Notes and findings that both splits give are shown once."""

    notes: Sequence[str] = ()
    """How the data was read, a line each."""
    class_counts: Mapping[str, int] = field(default_factory=dict)
    unit: str = "samples"
    """What `class_counts` counts."""
    findings: Sequence[Finding] = ()
    images: Sequence[str | Path] = ()
    """The split's image files. Each is decoded, and compared with those of the other split."""
