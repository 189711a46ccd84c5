"""Find a dataset that changes its own data as it is read, so that each epoch sees other data."""

import contextlib
import copy
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from robusttrain.data.objects import ARRAYS, attributes, reachable
from robusttrain.data.references import is_trainer

_DATA = (*ARRAYS, list, dict, tuple, deque)
# The size of one attribute, pickled. Arrays may be larger by a factor, since they are quicker.
_QUICK_BYTES, _MOST_BYTES, _ARRAY_FACTOR = 2**20, 2**28, 16

_Key = tuple[int, str]  # an object's id, and the name of its attribute


class Inspection:
    """Make it before a read. It reads again only if the dataset's data may have changed."""

    def __init__(self, datasets: list[Any]) -> None:
        self._datasets = datasets
        found = [pair for one in datasets for pair in reachable(one, _name(one), is_trainer)]
        self._holders = {id(one): (path, one) for path, one in found if attributes(one)}
        self._before = self._fingerprints(_QUICK_BYTES)

    def culprits(self, first: Any, read: Callable[[], Any], is_thorough: bool) -> list[str]:
        """The attributes that keep changing, if every `read` gives something else.

        A cache or a scratch buffer changes too, but the second and third reads then agree. With
        `is_thorough`, it also reads again if an attribute is too large to compare quickly.
        """
        after = self._fingerprints(_QUICK_BYTES)
        changed = [key for key, value in after.items() if self._before.get(key) != value]
        if not changed and not (is_thorough and None in after.values()):
            return []
        seen = self._fingerprint(first, _MOST_BYTES)
        with unchanged(self._datasets):
            self._work_on_copies([key for key in changed if after[key] is not None])
            try:
                for _ in range(2):
                    if seen == (seen := self._fingerprint(read(), _MOST_BYTES)):
                        return []
                before = self._fingerprints(_MOST_BYTES)
                read()
                last = self._fingerprints(_MOST_BYTES)
                changed = [key for key, value in last.items() if before.get(key) != value]
            except Exception:  # as after `annotation.pop("boxes")`
                pass
        return sorted({f"{self._holders[holder][0]}.{name}" for holder, name in changed})

    def _fingerprints(self, most: int) -> dict[_Key, int | None]:
        return {
            (number, name): self._fingerprint(value, most)
            for number, (_, holder) in self._holders.items()
            for name, value in list(attributes(holder).items())
            if _is_data(value)
        }

    def _fingerprint(self, value: Any, most: int) -> int | None:
        checksum = _Checksum(most)
        try:
            _DataPickler(checksum, self._holders).dump(value)
        except Exception:  # too large, or it holds itself
            return None
        return checksum.value

    def _work_on_copies(self, keys: list[_Key]) -> None:
        # The transforms in a list stay themselves.
        copied = {number: holder for number, (_, holder) in self._holders.items()}
        for holder, name in keys:
            own: Any = attributes(copied[holder])
            with contextlib.suppress(Exception):
                own[name] = copy.deepcopy(own[name], copied)


@contextlib.contextmanager
def unchanged(dataset: Any) -> Iterator[None]:
    """Undo assignments to the attributes of the dataset and its parts: a counter, an open file."""
    holders: list[Any] = [attributes(one) for _, one in reachable(dataset, "", is_trainer)]
    saved = [dict(own) for own in holders]
    try:
        yield
    finally:
        for own, before in zip(holders, saved, strict=True):
            for name in own.keys() - before.keys():
                del own[name]
            own.update(before)


def _name(dataset: Any) -> str:
    return type(dataset).__name__


def _is_data(value: Any) -> bool:
    is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    return isinstance(value, _DATA) and not is_read_only


class _Checksum:
    def __init__(self, most: int) -> None:
        self.value, self.room = 0, most

    def write(self, data: Any) -> None:
        self.reserve(len(data))
        self.value = zlib.crc32(data, self.value)

    def reserve(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise MemoryError


class _DataPickler(pickle.Pickler):
    """Runs none of the user's code: an object stands for its attributes."""

    def __init__(self, checksum: _Checksum, holders: dict[int, Any]) -> None:
        super().__init__(checksum, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # equal values give equal bytes, whichever of them are one object
        self.checksum, self.holders = checksum, holders

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, ARRAYS):
            self.checksum.reserve(value.nbytes // _ARRAY_FACTOR + 200)
            if isinstance(value, torch.Tensor):
                value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            dense: Any = np.ascontiguousarray(value)
            content = dense.tolist() if dense.dtype.hasobject else zlib.crc32(dense)
        elif isinstance(value, np.generic):
            content = value.tobytes()
        elif isinstance(value, dict):
            content = dict(value)
        elif isinstance(value, list | tuple | deque):
            content = list(value)
        else:
            content = None if id(value) in self.holders else dict(attributes(value))
        return list, ([content],)
