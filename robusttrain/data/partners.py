"""Partners: other samples that a sample is made from, as in a mosaic.

They must be samples that the run trains on, or a held-out fold would leak into training. A fault in
a partner is blamed on the partner, or one bad file would cost every sample that draws it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from robusttrain.data.wrappers import indices_reaching
from robusttrain.watch import heartbeat

Value = TypeVar("Value")
_DRAWS = 5


class Partners:
    """One reader's. Its dataset may be a wrapper around the one that asks for a partner."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._reaching: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by the id of a part
        self._host = 0, 0, ""
        self.begin({}, None)

    def begin(self, avoid: Mapping[int, int], chosen: list[Any] | None) -> None:
        """For each request. `chosen` is the global batch, if a sampler has made it."""
        self._avoid, self._chosen = avoid, chosen
        self.notices: set[str] = set()

    @contextlib.contextmanager
    def of_sample(self, index: int, epoch: int, file: str) -> Iterator[None]:
        self._host = index, epoch, file
        heartbeat.current().set_sample(*self._host)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def read(
        self, part: Any, files: Any, random: np.random.Generator, read: Callable[[int], Value]
    ) -> Value | None:
        outer, inner = self._allowed(part, len(files))
        epoch, value = self._host[1], None
        for place in random.integers(len(inner), size=_DRAWS):
            index = int(inner[place])
            blamed = self._host[0] if outer is None else int(outer[place])
            if value is None and epoch < self._avoid.get(blamed, epoch + 1):
                heartbeat.current().set_sample(blamed, epoch, files[index])
                value = self._read_or_report(read, index, files[index])
        # Not in a `finally`: if a stall is interrupted, the heartbeat must still name the partner.
        heartbeat.current().set_sample(*self._host)
        return value

    def _allowed(self, part: Any, size: int) -> tuple[Any, Sequence[int] | np.ndarray]:
        """The possible partners' indices in the reader's dataset, if known, and in `part`."""
        outer: Any = range(size)
        inner = outer
        if part is not self._dataset:
            if id(part) not in self._reaching:
                self._reaching[id(part)] = indices_reaching(self._dataset, part)
            outer, inner = self._reaching[id(part)]
        if self._chosen is not None and len(inner):
            keys = [key for key in self._chosen if type(key) is int]
            is_whole = part is self._dataset
            kept = np.array(keys, int) % size if is_whole else np.flatnonzero(np.isin(outer, keys))
            outer, inner = (kept, kept) if is_whole else (outer[kept], inner[kept])
        if not len(inner):
            outer, inner = None, range(size)
        if len(inner) == size > len(self._dataset):
            self.notices.add(
                f"the training set has {len(self._dataset):,} samples, but mosaic and mixup draw "
                f"from all {size:,} images of the dataset inside it. If the others are held out, "
                "they leak into training: choose the samples with torch's Subset."
            )
        return outer, inner

    def _read_or_report(self, read: Callable[[int], Value], index: int, file: str) -> Value | None:
        with contextlib.suppress(Exception):  # retry once: a network disk can fail briefly
            return read(index)
        try:
            return read(index)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".replace(f"{file}: ", "").split())
            self.notices.add(f"{file} is left out of mosaics and mixups: {cause[:300]}")
            return None


_current: ContextVar[Partners | None] = ContextVar("partners", default=None)


def read_partner(
    dataset: Any, files: Any, random: np.random.Generator, read: Callable[[int], Value]
) -> Value | None:
    """What `read` gives for a random index of `dataset`. None if several draws all failed."""
    if (partners := _current.get()) is None:  # outside a loader
        return read(int(random.integers(len(files), size=_DRAWS)[0]))
    return partners.read(dataset, files, random, read)
