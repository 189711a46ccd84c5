"""The label of a set that is scored: "val", "val/NAME" for one of several, or "test".

It begins the names of the set's metrics, and keeps its samples apart from those of other sets.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from robusttrain.data.objects import reachable
from robusttrain.data.references import is_trainer
from robusttrain.errors import ConfigError
from robusttrain.watch import heartbeat

Part = TypeVar("Part")

_LONGEST_NAME = 48
_current: list[tuple[str, Any]] = []


def labelled(built: Any, split: str) -> dict[str, Any]:
    """What `build_dataset(split)` returned, as {label: dataset}."""
    if is_named(built):
        for name in built:
            require_name(name, f'build_dataset("{split}") has a set named')
        return {f"{split}/{name}": one for name, one in built.items() if one is not None}
    if type(built) in (dict, list, tuple):  # may be a map-style dataset, unless it holds datasets
        first = next(iter(built.values() if isinstance(built, dict) else built), None)
        if isinstance(first, Dataset | DataLoader):
            raise ConfigError(
                f'build_dataset("{split}") returned a {type(built).__name__} of datasets without '
                'names. Return a dict whose keys are text, such as {"day": day, "night": night}.'
            )
    return {} if built is None else {split: built}


def is_named(built: Any) -> bool:
    """A mapping with integer keys is itself a map-style dataset."""
    is_plain = isinstance(built, Mapping) and not isinstance(built, Dataset)
    return is_plain and isinstance(next(iter(built), None), str)


def require_name(name: Any, subject: str) -> None:
    is_short = isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME
    if not (is_short and name.isprintable() and "/" not in name):
        raise ConfigError(
            f"{subject} {name!r}. That becomes a part of the metrics' names, so make it text of "
            f"1 to {_LONGEST_NAME} characters, without a slash."
        )


@contextlib.contextmanager
def scoring(label: str, dataset: Any) -> Iterator[None]:
    """The watcher needs the label too, to blame a sample that crashes the rank."""
    _current.append((label, dataset))
    heartbeat.current().set_split(label)
    try:
        yield
    finally:
        _current.pop()
    heartbeat.current().set_split("train")  # not after a fault, which the watcher has yet to see


def current() -> str:
    return _current[-1][0] if _current else "val"


def current_parts(kind: type[Part]) -> list[Part]:
    """The datasets of this class in the set that is being scored, however it wraps them."""
    inside = reachable(_current[-1][1], "", is_trainer) if _current else ()
    return [value for _, value in inside if isinstance(value, kind)]


class CurrentLabel:
    """Not a property, so that a subclass may use the name for something of its own."""

    def __get__(self, trainer: object, owner: type) -> Any:
        if trainer is not None and not _current:
            raise AttributeError("self.eval_set exists only in eval_batch and summarize.")
        return self if trainer is None else current()
