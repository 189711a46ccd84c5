"""Take chance out of a forward pass, so that runs with dropout can be compared across ranks.

Each rank draws its own random numbers, for its own part of the batch. `Levelled` lets each draw
happen and records it, and then replaces it by values that are the same for every sample.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from robusttrain.data.seeding import seed_generators
from robusttrain.verify.fingerprints import fingerprint, noise
from robusttrain.verify.records import Fingerprints

_UNIFORM = ("rand", "rand_like", "uniform")
_NORMAL = ("randn", "randn_like", "normal")
_WHOLE = ("randint", "randint_like", "random")
_FUSED_DROPOUT = ("dropout_p", "dropout")  # arguments of attention and RNN kernels


class Levelled(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.draws: Fingerprints = {}
        self.is_incomplete = False  # some random numbers were used as they came

    @contextlib.contextmanager
    def seeded(self, seed: int, device: torch.device | None = None) -> Iterator[None]:
        """All ranks get one seed, so they also agree on single numbers from other generators."""
        seed_generators(seed, device)
        before = _host_states()
        with self:
            yield
        self.is_incomplete |= before != _host_states()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
        name = func.overloadpacket.__name__.rstrip("_")
        if fused := next((key for key in _FUSED_DROPOUT if key in names), None):
            given |= {fused: 0.0} if fused in given else {}
            positional = [given.pop(key) for key in names[: len(args)]]
            return func(*positional, **given)
        result = func(*args, **kwargs or {})
        drawn = result[-1] if isinstance(result, tuple) else result
        self.draws[f"{name} (draw {len(self.draws) + 1})"] = fingerprint(drawn)
        if name == "native_dropout":
            if given["train"] is not False and given["p"] < 1:
                return given["input"] / (1 - given["p"]), drawn.fill_(True)
        elif (level := _level(name, given, drawn)) is not None:
            drawn.copy_(level)
        else:
            self.is_incomplete = True
        return result


def _level(name: str, given: dict[str, Any], drawn: Tensor) -> Tensor | None:
    """Values that vary along the last axis only, which is seldom that of the samples."""
    if name == "randperm":
        return torch.arange(len(drawn), device=drawn.device)
    normal = noise(drawn.shape[-1] if drawn.dim() > 1 else 1, drawn.device).clone()
    normal[:1] = 0.02  # a little above the middle: a single draw then drops no branch at p <= 0.5
    normal = normal if drawn.dim() else normal[0]
    uniform = (torch.erf(normal / 2**0.5) / 2 + 0.5).clamp(0.01, 0.99)
    if name == "bernoulli":
        # Without `p`, the chances are in `self`, unless that has just been overwritten.
        chance = given.get("p", 0.5 if given["self"] is drawn else given["self"])
        return torch.as_tensor(chance, device=drawn.device) > 0
    if name in _NORMAL:
        return given.get("mean", 0.0) + given.get("std", 1.0) * normal
    low = given.get("low", given.get("from", 0))
    high = given.get("high", given.get("to", 1 if name in _UNIFORM else None))
    if name in _UNIFORM:
        return low + (high - low) * uniform
    return (low + (high - low) * uniform).floor() if name in _WHOLE and high is not None else None


def _host_states() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *rest
