"""Strings in two arrays. A list would be copied into each worker, as its refcounts change."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import SupportsIndex

import numpy as np


class PackedStrings:
    """It also holds plain bytes, which `raw` and `each_raw` give back."""

    def __init__(self, strings: Iterable[str | bytes] = ()) -> None:
        encoded = [
            text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
            for text in strings
        ]
        self._bytes = np.frombuffer(b"".join(encoded), dtype=np.uint8)
        self._offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: SupportsIndex) -> str:
        return self.raw(index).decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return (raw.decode("utf-8", "surrogateescape") for raw in self.each_raw())

    def raw(self, index: SupportsIndex) -> bytes:
        place = range(len(self))[index]
        return self._bytes[self._offsets[place] : self._offsets[place + 1]].tobytes()

    def each_raw(self) -> list[bytes]:
        whole = self._bytes.tobytes()
        return [whole[start:end] for start, end in pairwise(self._offsets.tolist())]

    def select(self, indices: np.ndarray) -> "PackedStrings":
        whole, ends = self._bytes.tobytes(), self._offsets[np.add.outer(indices, [0, 1])]
        chosen = PackedStrings()
        chosen._bytes = np.frombuffer(
            b"".join(map(whole.__getitem__, map(slice, *ends.T.tolist()))), np.uint8
        )
        chosen._offsets = np.concatenate([[0], np.cumsum(ends[:, 1] - ends[:, 0])])
        return chosen

    def to_arrays(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}_bytes": self._bytes, f"{name}_offsets": self._offsets}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], name: str) -> "PackedStrings":
        packed = cls()
        packed._bytes, packed._offsets = arrays[f"{name}_bytes"], arrays[f"{name}_offsets"]
        return packed
