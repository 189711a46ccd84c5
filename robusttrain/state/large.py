"""Values that change in every step, and are too costly to copy each time: a teacher, a bank."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from robusttrain.state.copies import is_long
from robusttrain.state.probes import ChangeProbe
from robusttrain.state.tracker import Key
from robusttrain.state.values import arrays_in

_MOST_BYTES, _MOST_SECONDS, _MOST_TENSORS = 2**24, 0.02, 32
_ACTIVATION_BYTES = 2**18
_OF_A_MODULE = re.compile(r"\._(parameters|buffers)$")


class LargeValues:
    """They are read only for a checkpoint. That is right unless unfinished code has written one."""

    def __init__(self, read: Callable[[Key], Any]) -> None:
        self._read = read
        self.settled: dict[Key, Any] = {}
        self._probe = ChangeProbe().remember()
        self._slow: dict[Key, int] = {}  # slow copies in a row
        self._has_unseen_writes = False
        self._writes: dict[str, bool] = {}  # whether each kind of code makes such writes

    def add(self, keys: list[Key], has_unseen_writes: bool) -> None:
        self.settled |= {key: self._read(key) for key in keys}
        self._has_unseen_writes |= has_unseen_writes
        self._writes = {}

    def settle(self) -> None:
        """A piece of the user's code has finished."""
        if self.settled:
            self.settled, probe = {key: self._read(key) for key in self.settled}, ChangeProbe()
            for value in self.settled.values():
                probe.add(value, set())
            self._probe = probe.remember()

    def observe(self, where: str, has_changed: bool) -> None:
        self._writes[where] = has_changed or self._writes.get(where, False)

    def is_intact(self, interrupted: str | None) -> bool:
        may_be_written = self._has_unseen_writes and self._writes.get(interrupted or "", True)
        return not (self._probe.has_changed() or (interrupted and may_be_written))

    def too_costly(self, costs: Mapping[Key, tuple[int, float]]) -> list[Key]:
        """`costs` has the bytes and the seconds of each copy that one step or hook has needed."""
        # One slow copy may be that of a whole history, or a pause of the garbage collector.
        for key, (_, seconds) in costs.items():
            self._slow[key] = self._slow.get(key, 0) + 1 if seconds > _MOST_SECONDS else 0
        tensors = [key for key in costs if _OF_A_MODULE.search(key[0])]
        heavy = sum(costs[key][0] for key in tensors) > _MOST_BYTES or len(tensors) > _MOST_TENSORS
        others = [key for key in costs if costs[key][0] > _MOST_BYTES or self._slow[key] >= 3]
        return list(dict.fromkeys(tensors * heavy + others))


def activations(values: Mapping[Key, Any]) -> set[Key]:
    """Large tensors that are still in a step's graph. A later step could not train through them."""
    sizes = {
        key: sum(
            array.nbytes
            for array in arrays_in(value)
            if isinstance(array, Tensor) and array.grad_fn and not array.is_sparse
        )
        for key, value in values.items()
        if not is_long(value)
    }
    is_large = sum(sizes.values()) > _ACTIVATION_BYTES
    return {key for key, size in sizes.items() if size and is_large}
