"""Remedies: decisions that change later steps, and so must survive a restart.

Each is a small file of its own in `remedies/`, so any rank or watcher can add one without a lock.
"""

import contextlib
import dataclasses
import json
import secrets
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

from robusttrain.errors import ConfigError
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SmallerMicroBatch:
    """Memory ran out. It holds for as long as train.micro_batch_size equals `configured`."""

    kind: ClassVar[str] = "out_of_memory"
    configured: int | None
    micro_batch_size: int


@dataclass(frozen=True)
class PlannedSkip:
    """NaN made this step raise on one rank, so all ranks skip it without computing."""

    kind: ClassVar[str] = "skip"
    step: int
    cause: str
    layer: str


@dataclass(frozen=True)
class StalledSample:
    """A sample stalled or crashed its reader. After two in one epoch, it is replaced."""

    kind: ClassVar[str] = "sample_stalled"
    split: str
    sample: int
    epoch: int


@dataclass(frozen=True)
class PlannedEnd:
    """The user's code has called `request_stop`, so the run ends once `step` steps are finished."""

    kind: ClassVar[str] = "planned_end"
    step: int
    reason: str
    begins_epoch: bool  # it was called by on_epoch_start, which must therefore run first


@dataclass(frozen=True)
class TermRole:
    """Whether an entry of `compute_losses` is a loss. Evaluation has no gradients to tell by."""

    kind: ClassVar[str] = "term_role"
    name: str
    is_loss: bool


AnyRemedy = SmallerMicroBatch | PlannedSkip | StalledSample | PlannedEnd | TermRole
Remedy = TypeVar("Remedy", bound=AnyRemedy)
_CLASSES: dict[str, Any] = {c.kind: c for c in get_args(AnyRemedy)}


class Remedies:
    def __init__(self, path: Path, events: EventLog) -> None:
        self._path = path
        self._events = events
        self._complete = path / "complete"
        self._known: dict[str, Any] = {}  # by file name, which sorts by time

    def all(self, wanted: type[Remedy]) -> list[Remedy]:
        """Those that any process has stored, and those that this one failed to store."""
        if not self._complete.exists():
            self._known |= self._in_event_log
        for file in self._path.glob("[!.]*.json"):
            if file.name not in self._known:
                self._known[file.name] = _read(file)
        return [one for _, one in sorted(self._known.items()) if isinstance(one, wanted)]

    def add(self, remedy: AnyRemedy) -> str:
        """Returns a message for the user if it could not be stored, else an empty string."""
        name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
        self._known[name] = remedy
        try:
            self._import_event_log()
            self._write(name, remedy)
        except OSError as error:
            return (
                f"It cannot be stored in {self._path} ({error.strerror}), so a restart would "
                "forget it. Make that folder writable, or free some space on its disk."
            )
        return ""

    def prepare(self) -> None:
        """At start-up. A full disk must not prevent a resume: `add` tries again."""
        with contextlib.suppress(OSError):
            self._import_event_log()

    def clear(self) -> None:
        self._path.mkdir(exist_ok=True)
        self._complete.touch()
        for file in self._path.glob("*.json"):
            file.unlink()

    def _import_event_log(self) -> None:
        if not self._complete.exists():
            older = self._in_event_log  # before the caller records its new remedy there too
            self._path.mkdir(exist_ok=True)
            for name, remedy in older.items():
                self._write(name, remedy)
            self._complete.touch()

    @cached_property
    def _in_event_log(self) -> dict[str, Any]:
        """A run that has no `remedies/complete` comes from a release that kept them as events."""
        found = enumerate(map(_parse, self._events.read(*_CLASSES)))
        return {f"0-{number:06d}.json": remedy for number, remedy in found if remedy}

    def _write(self, name: str, remedy: Any) -> None:
        facts = {"version": FORMAT_VERSION, "kind": remedy.kind, **dataclasses.asdict(remedy)}
        write_json(self._path / name, facts)


def _read(file: Path) -> Any:
    """An OSError is passed on: a shared disk can fail for a moment, and a restart then helps."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        stored = json.loads(file.read_bytes())
        if stored["version"] == FORMAT_VERSION and (remedy := _parse(stored)):
            return remedy
    raise ConfigError(
        f"{file} is damaged, or was written by a newer robusttrain. Copy it again or upgrade; "
        "or delete it, and the run may meet the same fault again."
    )


def _parse(stored: dict[str, Any]) -> Any:
    with contextlib.suppress(KeyError):  # such as the event of an ordinary skip
        remedy = _CLASSES[stored["kind"]]
        return remedy(**{field.name: stored[field.name] for field in dataclasses.fields(remedy)})
    return None
