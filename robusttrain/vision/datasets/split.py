"""Hold out validation images if the data has no split of its own."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np


def hold_out(
    names: Sequence[str], fraction: float, seed: int = 0, groups: Sequence[int] | None = None
) -> np.ndarray:
    """True for each validation image: at least one, and never all, when there are two or more.

    The choice follows a hash of the seed and each name, so it is the same on every machine, and
    adding images moves few of the old ones. Images with the same value in `groups` (duplicates)
    stay in the same split.
    """
    group_of = list(range(len(names))) if groups is None else [int(group) for group in groups]
    sizes = Counter(group_of)
    rank: dict[int, bytes] = {}
    for name, group in zip(names, group_of, strict=True):
        text = f"{seed}\0{unicodedata.normalize('NFC', name)}"
        digest = hashlib.sha256(text.encode("utf-8", "surrogateescape")).digest()
        rank[group] = min(digest, rank.get(group, digest))
    wanted = max(1, round(len(names) * fraction)) if fraction > 0 else 0
    held: set[int] = set()
    for group in sorted(rank, key=rank.__getitem__)[:-1]:
        if wanted <= 0:
            break
        held.add(group)
        wanted -= sizes[group]
    return np.array([group in held for group in group_of], dtype=bool)
