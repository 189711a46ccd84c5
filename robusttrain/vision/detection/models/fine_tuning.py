"""Start from a checkpoint: decide whether to keep its class head, and say what was loaded."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from robusttrain.checkpoint.class_heads import plain_name
from robusttrain.wording import listed


def outputs_for(classes: Sequence[str], checkpoint_classes: Sequence[str]) -> list[int] | None:
    """The checkpoint's output for each class, if it knows them all."""
    if list(classes) == list(checkpoint_classes):
        return list(range(len(classes)))
    known = {plain_name(name): output for output, name in enumerate(checkpoint_classes)}
    outputs = [known.get(plain_name(name), -1) for name in classes]
    return outputs if -1 not in outputs and len(set(outputs)) == len(outputs) else None


def load_fitting(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Load every tensor whose name and shape fit, and return the names that were not loaded."""
    # timm's feature extractors rename "stages.0" to "stages_0".
    given = {name.replace(".", "_"): tensor for name, tensor in tensors.items()}
    untouched = set()
    with torch.no_grad():
        for name, own in module.state_dict().items():
            tensor = given.get(name.replace(".", "_"))
            if tensor is not None and tensor.shape == own.shape:
                own.copy_(tensor)
            elif not name.endswith("num_batches_tracked"):
                untouched.add(name)
    return untouched


def loading_summary(source: str, model: nn.Module, new: Collection[str], head_kept: bool) -> str:
    names = [name for name in model.state_dict() if not name.endswith("num_batches_tracked")]
    new = set(new).intersection(names)
    summary = f"Loaded {len(names) - len(new):,} of {len(names):,} tensors from {source}."
    if new:
        summary += f" Not loaded, so untrained: {listed(_outermost(new, names), 12)}."
    if head_kept:
        summary += " Its class head is kept, since it has all the data's class names."
    return summary


def _outermost(new: Collection[str], names: Collection[str]) -> list[str]:
    """The largest modules that hold only new tensors."""

    def prefixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

    loaded = {prefix for name in names if name not in new for prefix in prefixes(name)}
    return sorted({next(p for p in prefixes(name) if p not in loaded) for name in new})
