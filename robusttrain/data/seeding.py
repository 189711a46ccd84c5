"""Seeds as a function of the position in the run, so that no random state has to be saved."""

import enum
import functools
import random
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1


class Purpose(enum.IntEnum):
    """Part of every seed. Stored runs depend on these numbers."""

    BUILD = 1
    ORDER = 2
    TRAIN_SAMPLE = 3
    VAL_SAMPLE = 4
    REPLACEMENT = 5
    STREAM = 6
    MODEL = 7
    EPOCH_HOOK = 8
    STEP_HOOK = 9
    EVALUATION = 10
    SAMPLER = 21
    DRAWN_SAMPLE = 22
    SEQUENCE = 23
    COLLATE = 24


def mix(*numbers: int) -> int:
    """64 well-spread bits from a tuple of integers (SplitMix64's finaliser, applied in turn)."""
    if not numbers:
        return 0
    state = (_mix_again(*numbers[:-1]) + numbers[-1] + 0x9E3779B97F4A7C15) & _MASK
    state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
    return state ^ (state >> 31)


# Cached, because from one sample to the next only the last number changes.
_mix_again = functools.lru_cache(maxsize=64)(mix)


def global_generators() -> tuple[Any, ...]:
    return torch.default_generator, np.random.mtrand._rand, random._inst  # type: ignore[attr-defined]


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` is 200 times slower than this."""
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)  # not torch's bits, since both use the Mersenne Twister
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
