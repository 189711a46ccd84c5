"""Strings in two arrays. A list would be copied into each worker, as its refcounts change."""

from collections.abc import Iterable, Iterator, Mapping
from typing import SupportsIndex

import numpy as np


class PackedStrings:
    def __init__(self, strings: Iterable[str] = ()) -> None:
        encoded = [text.encode("utf-8", "surrogateescape") for text in strings]
        self._bytes = np.frombuffer(b"".join(encoded), dtype=np.uint8)
        self._offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: SupportsIndex) -> str:
        place = range(len(self))[index]
        start, end = self._offsets[place : place + 2]
        return self._bytes[start:end].tobytes().decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))

    def to_arrays(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}_bytes": self._bytes, f"{name}_offsets": self._offsets}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], name: str) -> "PackedStrings":
        packed = cls()
        packed._bytes, packed._offsets = arrays[f"{name}_bytes"], arrays[f"{name}_offsets"]
        return packed
