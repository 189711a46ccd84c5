"""Copy training state into a form that `torch.load(weights_only=True)` opens."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from robusttrain.errors import ConfigError

_ARRAY, _ON_DEVICE, _NUMBERS = "__numpy__", "__on_device__", "__numbers__"
_REVIVED = ("state['extra']", "state['ranks']", "state['data']")
_LONG_LIST = 2**10


class Snapshotter:
    """Copies tensors to the host. Reuses its buffers, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self.memory: dict[str, torch.Tensor] = {}

    def take(self, state: Any, copy: bool = True) -> Any:
        result = self._plain(state, "state", copy)
        if copy and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return result

    def _plain(self, value: Any, path: str, copy: bool) -> Any:
        if isinstance(value, torch.Tensor):
            on_host = self._copy(value.detach(), path) if copy else value.detach().cpu()
            # Mark the user's own tensors, since only `revive` will move them back to the device.
            is_users = path.startswith(_REVIVED)
            return on_device_marker(on_host) if is_users and not value.is_cpu else on_host
        if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {_ARRAY: torch.from_numpy(value.copy())}
        if isinstance(value, Mapping):
            result: Any = type(value)() if type(value) in (Counter, OrderedDict) else {}
            for key, item in value.items():
                result[self._plain(key, path, copy)] = self._plain(item, f"{path}[{key!r}]", copy)
            if hasattr(value, "_metadata"):  # the modules' versions, which load_state_dict reads
                result._metadata = value._metadata
            return result
        if type(value) is list and len(value) > _LONG_LIST and path.startswith(_REVIVED):
            # torch.load takes a second for each million numbers in a list.
            is_uniform = set(map(type, value)) in ({int}, {float})
            if is_uniform and (array := np.array(value)).dtype == type(value[0]):
                return {_NUMBERS: torch.from_numpy(array)}
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(self._plain(v, f"{path}[{i}]", copy) for i, v in enumerate(value))
        raise ConfigError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickled "
            "code. Use tensors, arrays, numbers, text, lists and dicts."
        )

    def _copy(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor.to("cpu", copy=True)
        kept = self.memory.get(path)
        if kept is None or kept.shape != tensor.shape or kept.dtype != tensor.dtype:
            kept = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self.memory[path] = kept
        return kept.copy_(tensor, non_blocking=True)


def on_device_marker(on_host: torch.Tensor) -> dict[str, torch.Tensor]:
    return {_ON_DEVICE: on_host}


def revive(value: Any, device: torch.device) -> Any:
    if type(value) is dict:
        if set(value) == {_ARRAY}:
            return value[_ARRAY].numpy()
        if set(value) == {_NUMBERS}:
            return value[_NUMBERS].tolist()
        if set(value) == {_ON_DEVICE}:
            return value[_ON_DEVICE].to(device)
    if type(value) in (dict, OrderedDict):
        for key, item in value.items():
            value[key] = revive(item, device)
    elif type(value) in (list, tuple):
        return type(value)(revive(item, device) for item in value)
    return value


def not_finite(value: Any, path: str = "") -> Iterator[str]:
    """The names of the tensors inside `value` that hold NaN or infinity."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_sparse:
        if not value.sum().isfinite() and not value.isfinite().all():  # the sum is faster
            yield path
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from not_finite(item, f"{path}.{key}".lstrip("."))
