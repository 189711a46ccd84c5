"""Move the rows of a class head to where another list of classes has the same names."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

# Several published checkpoints give these COCO classes their Pascal VOC names.
_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}


@dataclass(frozen=True)
class Rows:
    """Along `dim`, a tensor is [anchors, outputs, width]. "No object" may follow the outputs."""

    anchors: int = 1
    width: int = 1
    dim: int = 0


@dataclass(frozen=True)
class Heads:
    """The tensors of a model that have a row for each class."""

    rows: dict[str, Rows]
    size: int
    """How many outputs there are: the classes, a background, and any that are not used."""
    outputs: Sequence[int]
    """The output of each class."""
    has_background: bool = False
    """As output 0."""
    is_certain: bool = True
    doubtful: list[str] = field(default_factory=list)
    """Layers that may have rows for the classes too, in an unknown order."""


class KnowsHeads:
    """A built-in model, which can say where its classes are."""

    def class_heads(self) -> Heads | None:
        return None


def rows_of(model: nn.Module, layers: Mapping[str, Rows]) -> dict[str, Rows]:
    """From the names of layers to those of their tensors."""
    paths = {name: name.rpartition(".")[0] for name in model.state_dict()}
    return {name: layers[path] for name, path in paths.items() if path in layers}


def plain_name(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(plain, plain)


def class_keys(ours: Sequence[str], theirs: Sequence[str]) -> tuple[list[Hashable], list[Hashable]]:
    """Keys that are equal for one class, however it is spelled, and unique within each list."""
    is_safe = all(len({*map(plain_name, names)}) == len({*names}) for names in (ours, theirs))

    def keys(names: Sequence[str]) -> list[Hashable]:
        seen = Counter[str]()
        found: list[Hashable] = []
        for name in map(plain_name, names) if is_safe else names:
            found.append((name, seen[name]))
            seen[name] += 1
        return found

    return keys(ours), keys(theirs)


def by_name(
    own: Tensor,
    stored: Tensor,
    rows: Rows,
    heads: Heads,
    keys: tuple[list[Hashable], list[Hashable]],
    description: Mapping[str, Any],
) -> Tensor | None:
    """`own`, with each row that `stored` has too. None if that is laid out in another way."""
    per_output = rows.anchors * rows.width
    if own.dim() != stored.dim() or stored.shape[rows.dim] % per_output:
        return None
    result = own.detach().to("cpu", copy=True)
    target, source = (
        tensor.movedim(rows.dim, 0).unflatten(0, (rows.anchors, -1, rows.width))
        for tensor in (result, stored)
    )
    extra = target.shape[1] - heads.size
    size = source.shape[1] - extra
    outputs = _stored_outputs(description, len(keys[1]), size, heads.has_background)
    if outputs is None or target.shape[2:] != source.shape[2:]:
        return None
    places = dict(zip(keys[1], outputs, strict=True))
    pairs = {at: places[k] for k, at in zip(keys[0], heads.outputs, strict=True) if k in places}
    pairs |= {heads.size + index: size + index for index in range(extra)}
    # The background, and the unused outputs of a published head that both models have kept.
    unnamed = range(size if size == heads.size else int(heads.has_background))
    pairs |= {at: at for at in set(unnamed) - set(heads.outputs) - set(outputs)}
    target[:, list(pairs)] = source[:, list(pairs.values())].to(result.dtype)
    return result


def _stored_outputs(
    description: Mapping[str, Any], classes: int, size: int, has_background: bool
) -> Sequence[int] | None:
    outputs = description.get("class_outputs")
    if description.get("head_size") == size and isinstance(outputs, list):
        is_sound = len(outputs) == classes and all(output in range(size) for output in outputs)
        return outputs if is_sound else None
    return range(has_background, size) if size == has_background + classes else None
