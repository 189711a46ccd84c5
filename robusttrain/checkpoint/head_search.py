"""Find the class heads of a model. A size that equals the number of classes is not proof enough."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from robusttrain.checkpoint.class_heads import Heads, KnowsHeads, Rows
from robusttrain.errors import ConfigError
from robusttrain.wording import says

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_OF_CLASSES = r"cls|class(es|ifiers?|ification)?|labels?|logits?|scores?|seg|prototypes?"
_OF_OTHERS = r"b?box(es)?|reg|regress\w+|loc|offsets?|coords?|depth|flow|pose|attn|attention|gate"


def find_heads(
    model: nn.Module, description: Mapping[str, Any], stored: Mapping[str, Tensor], theirs: int
) -> Heads:
    """`stored` are the tensors of a model like it, for `theirs` classes."""
    ours, own = len(description["classes"]), model.state_dict()
    modules = dict(model.named_modules(remove_duplicate=False))
    plain = Heads({}, ours, range(ours))
    if (declared := description.get("class_layers")) is not None:
        return replace(plain, rows=_declared(declared, modules, own, ours))
    for path, module in modules.items():
        heads = module.class_heads() if isinstance(module, KnowsHeads) else None
        if heads and heads.rows and len(heads.outputs) == ours:
            rows = {f"{path}.{name}".lstrip("."): each for name, each in heads.rows.items()}
            # The user may have added a head.
            added = _guess(modules, own, ours).rows
            marks = f"{_OF_CLASSES}|aux"
            named = {k: v for k, v in added.items() if k not in rows and says(k, marks)}
            is_plain = list(heads.outputs) == list(range(heads.size))
            if is_plain and named:
                return replace(heads, rows=rows | named, is_certain=False)
            return replace(heads, rows=rows)
    if ours != theirs:
        return replace(plain, rows=_resized(model, stored, ours, theirs), is_certain=False)
    return _guess(modules, own, ours)


def _declared(
    names: Any, modules: Mapping[str, nn.Module], own: Mapping[str, Any], classes: int
) -> dict[str, Rows]:
    rows: dict[str, Rows] = {}
    for name in [names] if isinstance(names, str) else names:
        if not (found := _rows_in(name, modules, own, classes)):
            raise ConfigError(
                f'describe() has {name!r} in "class_layers", but the model has no such layer or '
                f"tensor with {classes} rows. Give names as in model.state_dict()."
            )
        rows |= found
    return rows


def _rows_in(
    path: str, modules: Mapping[str, nn.Module], own: Mapping[str, Any], classes: int
) -> dict[str, Rows]:
    rows = {}
    for name, tensor in own.items():
        if isinstance(tensor, Tensor) and (not path or f"{name}.".startswith(f"{path}.")):
            layer = modules.get(name.rpartition(".")[0])
            dim = int(getattr(layer, "transposed", False) is True and tensor.dim() > 1)
            if tensor.shape[dim : dim + 1] == (classes,):
                rows[name] = Rows(dim=dim)
    return rows


def _resized(
    model: nn.Module, stored: Mapping[str, Tensor], ours: int, theirs: int
) -> dict[str, Rows]:
    """With another number of classes, the shapes tell. Buffers may come from the data."""
    rows = {}
    for name, own in model.state_dict(keep_vars=True).items():
        is_learned = isinstance(own, nn.Parameter) or ".running_" in name
        if is_learned and name in stored and stored[name].dim() == own.dim():
            sizes = list(zip(own.shape, stored[name].shape, strict=True))
            if [pair for pair in sizes if pair[0] != pair[1]] == [(ours, theirs)]:
                rows[name] = Rows(dim=sizes.index((ours, theirs)))
    return rows


def _guess(modules: Mapping[str, nn.Module], own: Mapping[str, Any], classes: int) -> Heads:
    """By where a layer stands, and by what it is called."""
    layers = {path: module for path, module in modules.items() if isinstance(module, _LAYERS)}
    inputs = [_sizes(layer)[0] for layer in layers.values()]
    named, unnamed, doubtful = list[str](), list[str](), list[str]()
    for (path, layer), next_input in zip(layers.items(), [*inputs[1:], None], strict=False):
        outputs = _sizes(layer)[1]
        if any(isinstance(modules[later], _LAYERS) for later in _followers(path, modules)):
            continue
        own_name = re.sub(r"(\.\d+)+$", "", path).rpartition(".")[2]
        if says(path, "rpn") or (says(path, _OF_OTHERS) and not says(own_name, _OF_CLASSES)):
            continue
        if outputs != classes:
            could_be = outputs % classes == 0 or outputs % (classes + 1) == 0
            doubtful += [path] * (could_be and says(own_name, _OF_CLASSES))
        elif says(own_name, f"{_OF_CLASSES}|head"):
            named.append(path)
        elif next_input != classes or says(own_name, "aux"):
            (named if says(path, f"{_OF_CLASSES}|head|aux") else unnamed).append(path)
    if not named and unnamed and (len(unnamed) == 1 or unnamed[-1] == list(layers)[-1]):
        named.append(unnamed.pop())
    # What follows a head, such as a BatchNorm; and tensors outside layers, such as prototypes.
    named += [later for path in named for later in _followers(path, modules)]
    for name in own:
        path, _, key = name.rpartition(".")
        holder = modules.get(path)
        label = path.rpartition(".")[2] if isinstance(holder, nn.Embedding) else key
        named += [name] * says(label, _OF_CLASSES)
    rows = {k: v for path in named for k, v in _rows_in(path, modules, own, classes).items()}
    # R-CNN has a box for each class.
    boxes = [
        re.sub("cls_score$", "bbox_pred", path) for path in named if path.endswith("cls_score")
    ]
    rows |= {k: Rows(width=4) for path in boxes for k in _rows_in(path, modules, own, 4 * classes)}
    return Heads(rows, classes, range(classes), is_certain=False, doubtful=doubtful + unnamed)


def _sizes(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.in_channels, layer.out_channels


def _followers(path: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The modules that its output is sure to pass through, since they are in one Sequential."""
    found = []
    while path:
        parent = path.rpartition(".")[0]
        if not isinstance(modules[parent], nn.Sequential):
            break
        inside = [name for name in modules if name.startswith(f"{parent}.".lstrip("."))]
        later = inside[inside.index(path) + 1 :]
        found += [name for name in later if not name.startswith(f"{path}.")]
        path = parent
    return found
