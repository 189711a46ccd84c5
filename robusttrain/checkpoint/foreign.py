"""Other people's weights files: what kind of file it is, and the tensors and class names in it."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.serialization import MAGIC_NUMBER

from robusttrain.checkpoint.pickles import COPY_AGAIN, SAVE_AGAIN, StandIn
from robusttrain.errors import DataError

_DOWNLOAD = "Download the file itself, by its direct link."
_UNPACK = "Unpack it, and give the weights file in it."
_NOT_WEIGHTS = {
    rb"\Z": f"is empty. {COPY_AGAIN}",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    ),
    rb"/annex/objects/": "is a git-annex pointer, not the weights. Run `git annex get` on it.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!|html|head|body|\?xml|error)": (
        f"is a web page, such as a login or an error page, not weights. {_DOWNLOAD}"
    ),
    rb"\x1f\x8b|\xfd7zXZ|BZh|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": f"is compressed. {_UNPACK}",
    rb"(?s).{257}ustar": (
        "is a tar archive. Unpack it; or, if it is in PyTorch's format of 2017, which cannot be "
        "read without running code, and you trust it, save it again with "
        "torch.save(torch.load(FILE, weights_only=False), 'weights.pth')."
    ),
    rb"\x80[\x02-\x05]": f"is a plain pickle, which torch.save did not write. {SAVE_AGAIN}",
    rb"\x89HDF": "is an HDF5 file, as Keras writes. Give weights that were saved from PyTorch.",
    rb"(?s)\x08.\x12": "looks like an ONNX file. Give the weights that it was exported from.",
    rb"\0{64}": f"begins with zeros, as an unfinished download does. {COPY_AGAIN}",
}
_OLD_FORMAT = pickle.dumps(MAGIC_NUMBER, 2)[2:-1]
_CLASS_KEYS = ("classes", "class_names", "classnames", "class_to_idx", "idx_to_class", "id2label")
_MAX_DEPTH = 40


def is_safetensors(path: Path) -> bool:
    """False for a file of `torch.save`. Anything else is refused, whatever its suffix says."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if start[5:9] == b"\0\0\0{":
        return True
    if start.startswith(b"PK") or (start[:1] == b"\x80" and _OLD_FORMAT in start[:32]):
        return False
    problem = next((text for sign, text in _NOT_WEIGHTS.items() if re.match(sign, start)), None)
    if not problem and re.fullmatch(rb"(\xef\xbb\xbf)?[\s -~]+", start):
        problem = f"is text, not weights: it begins {start[:60].decode(errors='ignore')!r}. "
        problem += _DOWNLOAD
    problem = problem or (
        "is not a whole safetensors file, nor a file of torch.save. Give a run, or a "
        ".safetensors, .pth, .pt or .ckpt file."
    )
    raise DataError(f"{path}: {problem}")


def flatten(content: Any) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Every tensor by its dotted path, and the paths of the state dicts, such as "ema.module."."""
    tensors: dict[str, torch.Tensor] = {}
    entries = []
    for prefix, holder, is_submodule in _holders(content, "", set(), 0, False):
        own = {f"{prefix}{key}": value for key, value in holder.items() if _is_dense(value)}
        tensors |= {name: value.detach() for name, value in own.items()}
        if not is_submodule and (own or "_modules" in holder):
            entries.append(prefix)
    return tensors, entries


def averaged_entry(content: Any) -> str | None:
    """mmengine and Lightning put the moving average in "state_dict", and the model elsewhere."""
    keys = set(content) if isinstance(content, Mapping) else set()
    is_swapped = {"meta", "ema_state_dict"} <= keys or "current_model_state" in keys
    return "state_dict." if is_swapped and "state_dict" in keys else None


def class_names(content: Any) -> list[str] | None:
    """The outermost list of class names, such as mmengine's meta.dataset_meta.classes."""
    found = [
        (prefix.count("."), names)
        for prefix, holder, _ in _holders(content, "", set(), 0, False)
        for key, value in holder.items()
        if isinstance(key, str) and key.lower() in _CLASS_KEYS and (names := _as_names(value))
    ]
    return min(found, key=lambda each: each[0])[1] if found else None


def _as_names(value: Any) -> list[str] | None:
    value = _from_numpy(value)
    if isinstance(value, Mapping):
        if all(type(index) is int for index in value.values()):
            value = {index: name for name, index in value.items()}
        value = [value.get(index, value.get(str(index))) for index in range(len(value))]
    names = [_from_numpy(name) for name in value] if isinstance(value, list | tuple) else []
    # transformers calls them LABEL_0, LABEL_1... until they are given names.
    is_names = all(isinstance(name, str) and not re.fullmatch(r"LABEL_\d+", name) for name in names)
    return names if is_names else None


def _from_numpy(value: Any) -> Any:
    """NumPy's text, such as a LabelEncoder's classes, from what was pickled of it."""
    match (value.state or value.arguments) if isinstance(value, StandIn) else None:
        case (1, (int(),), StandIn(), _, list(objects)):
            return objects
        case (1, (int(count),), StandIn(arguments=(str(kind), *_)), _, bytes(data)) if (
            kind[:1] == "U"
        ):
            text = data.decode("utf-32-le", "replace")
            width = len(text) // max(count, 1) or 1
            return [text[at : at + width].rstrip("\0") for at in range(0, len(text), width)]
        case (StandIn(arguments=(str(kind), *_)), bytes(data)) if kind[:1] == "U":
            return data.decode("utf-32-le", "replace")
    return value


def _holders(
    value: Any, prefix: str, seen: set[int], depth: int, is_submodule: bool
) -> Iterator[tuple[str, Mapping[Any, Any], bool]]:
    """Each mapping in the file, once. A pickled module appears as its tensors and children."""
    if id(value) in seen or depth > _MAX_DEPTH or not isinstance(value, _CONTAINERS):
        return
    seen.add(id(value))
    value = value.state if isinstance(value, StandIn) else value
    value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    if not isinstance(value, Mapping) or "param_groups" in value:  # an optimizer's state
        return
    if is_module := isinstance(value.get("_modules"), Mapping):
        value = _members(value)
    yield prefix, value, is_submodule
    for key, item in value.items():
        if isinstance(key, str | int):
            yield from _holders(item, f"{prefix}{key}.", seen, depth + 1, is_module or is_submodule)


_CONTAINERS = (Mapping, list, tuple, StandIn)


def _members(module: Mapping[str, Any]) -> dict[str, Any]:
    """What `state_dict` would visit, and any class names."""
    members = {key: module[key] for key in _CLASS_KEYS if key in module} | {"_modules": None}
    for kind in ("_parameters", "_buffers", "_modules"):
        if isinstance(module.get(kind), Mapping):
            members |= module[kind]
    unsaved = module.get("_non_persistent_buffers_set")
    return {k: v for k, v in members.items() if not (isinstance(unsaved, set) and k in unsaved)}


def _is_dense(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    is_unusual = value.is_meta or value.is_quantized or value.is_nested
    return value.layout == torch.strided and not is_unusual
