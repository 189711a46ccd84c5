"""Partners: other samples that a sample is made from, as in a mosaic.

A fault in a partner is blamed on the partner. Otherwise one bad file would cost every sample that
draws it, and each would be reported under the wrong name.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from robusttrain.watch import heartbeat

Value = TypeVar("Value")


@dataclass
class Host:
    """The sample that is being read."""

    dataset: Any
    index: int
    file: str
    epoch: int
    avoid: Mapping[int, int]
    unreadable: dict[str, str]  # is given each such partner's file, and its error

    def __enter__(self) -> None:
        heartbeat.current().set_sample(self.index, self.epoch, self.file)
        self._token = _host.set(self)

    def __exit__(self, *_: object) -> None:
        _host.reset(self._token)


_host: ContextVar[Host | None] = ContextVar("host", default=None)


def read_partner(dataset: Any, index: int, file: str, read: Callable[[], Value]) -> Value | None:
    """What `read` gives, or None if another partner must be drawn."""
    if (host := _host.get()) is None:
        return read()
    # Inside a wrapper such as ConcatDataset, the loader knows the partner by another index.
    blamed = index if dataset is host.dataset else host.index
    if blamed in host.avoid and host.epoch >= host.avoid[blamed]:
        return None
    heartbeat.current().set_sample(blamed, host.epoch, file)
    value = None
    for is_retry in (False, True):  # a network disk can fail briefly
        try:
            value = read()
            break
        except Exception as error:
            if is_retry:
                host.unreadable[file] = " ".join(str(error).split())[:300]
    # Not in a `finally`: if a stall is interrupted, the heartbeat must still name the partner.
    heartbeat.current().set_sample(host.index, host.epoch, host.file)
    return value
