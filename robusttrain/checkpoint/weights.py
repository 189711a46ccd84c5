"""Weights files. Ours are safetensors with the model's own keys, and metadata that describes it."""

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

from robusttrain.checkpoint import foreign, store
from robusttrain.checkpoint.pickles import COPY_AGAIN, SAVE_AGAIN, load_pickled
from robusttrain.config.locate import split_entry
from robusttrain.errors import ConfigError, DataError, TrainingFailed
from robusttrain.rundir.files import DISK_FULL, replacing
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import listed

FORMAT_VERSION = 1
_KEY = "robusttrain"
_FACTS = {"trainer": str, "options": dict, "description": dict, "step": int, "metrics": dict}


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, torch.Tensor]
    trainer: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    is_described: bool = False
    """Whether `description` is what a trainer's `describe` gave."""
    entries: list[str] | None = None
    """In a file that is not ours: the prefixes of the state dicts among `tensors`."""
    average: str | None = None
    """The prefix of the moving average, where the names would mislead."""
    note: str = ""


def class_path(model: object) -> str:
    """Stored as "model_class" in a weights file, and compared when the model is rebuilt."""
    return f"{type(model).__module__}.{type(model).__qualname__}"


def require_storable(state: Mapping[str, Any]) -> None:
    """Refuse, before training, a tensor that `write_weights` would fail on at the end."""
    kinds = {(v.dtype, v.layout): name for name, v in state.items() if isinstance(v, torch.Tensor)}
    for (dtype, layout), name in kinds.items():
        if layout != torch.strided or not _is_storable(dtype):
            raise ConfigError(
                f"The model's {name} is a {dtype if layout == torch.strided else layout} tensor, "
                "which a safetensors file cannot hold. Make it dense and of a usual dtype, or, if "
                "it never changes, register it as a buffer with persistent=False."
            )


def _is_storable(dtype: torch.dtype) -> bool:
    try:
        save({"probe": torch.empty(1, dtype=dtype)})
    except (KeyError, ValueError, RuntimeError, SafetensorError):
        return False
    return True


def write_weights(path: Path, state: Mapping[str, Any], **facts: Any) -> None:
    tensors = {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    metadata = {_KEY: json.dumps({"version": FORMAT_VERSION, **facts})}
    try:
        with replacing(path) as scratch:
            scratch.touch()
            mode = scratch.stat().st_mode
            save_file(tensors, scratch, metadata)
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
    except (OSError, SafetensorError) as error:
        # safetensors passes on only the text of an OSError.
        is_full = any(os.strerror(code) in str(error) for code in (*DISK_FULL, errno.EFBIG))
        raise TrainingFailed(
            f"{path} was not written: {error}. {'Free some space on' if is_full else 'Check'} that "
            "disk; the same command then goes on from the last checkpoint."
        ) from None


def find_weights(run_or_file: str | os.PathLike[str]) -> Path:
    """The given file, or a run's final weights, or its best weights if it has not finished."""
    path = Path(run_or_file).expanduser()
    if not path.is_dir():
        if not split_entry(path)[0].exists():
            raise DataError(f"{path}: does not exist. Give a run folder or a weights file.")
        return path
    folder = RunFolder(path)
    for file in (folder.final_weights, folder.best_weights):
        if file.exists():
            return path / file.name
    raise DataError(
        f"{path}: holds no best.safetensors or model.safetensors. Give a run that has been "
        "evaluated or has finished, or a weights file."
    )


def read_weights(path: str | os.PathLike[str]) -> Weights:
    """Any weights file or checkpoint. `FILE#ENTRY` chooses one of several networks in it."""
    file, entry = split_entry(path)
    if foreign.is_safetensors(file):
        weights = _read_safetensors(file)
    elif _is_our_checkpoint(content := load_pickled(file)):
        return _from_checkpoint(file, content, entry)
    else:
        tensors, entries = foreign.flatten(content)
        description = {"classes": names} if (names := foreign.class_names(content)) else {}
        average = foreign.averaged_entry(content)
        weights = Weights(file, tensors, description=description, entries=entries, average=average)
    if not weights.tensors and weights.entries is not None:
        raise DataError(f"{file}: holds no tensors. {SAVE_AGAIN}")
    return _only(weights, entry) if entry else weights


def _read_safetensors(path: Path) -> Weights:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            facts = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        version = int(facts.get("version", FORMAT_VERSION))
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path}: is not a whole safetensors file: it is truncated or damaged ({error}). "
            f"{COPY_AGAIN}"
        ) from None
    if version > FORMAT_VERSION:
        raise DataError(f"{path}: was written by a newer robusttrain. Upgrade to open it.")
    return _with_facts(path, tensors, facts) if facts else Weights(path, tensors, entries=[""])


def _with_facts(path: Path, tensors: dict[str, torch.Tensor], facts: Mapping[str, Any]) -> Weights:
    known = {key: facts[key] for key in _FACTS if facts.get(key) is not None}
    for key, value in known.items():
        if not isinstance(value, _FACTS[key]):
            raise DataError(f"{path}: its {key} is damaged. Copy the file again.")
    return Weights(path, tensors, is_described="description" in known, **known)


def _only(weights: Weights, entry: str) -> Weights:
    prefix = f"{entry.rstrip('.')}."
    tensors = {name: value for name, value in weights.tensors.items() if name.startswith(prefix)}
    if not tensors:
        known = [each.rstrip(".") for each in weights.entries or () if each]
        known = known or list(dict.fromkeys(name.partition(".")[0] for name in weights.tensors))
        raise DataError(f"{weights.path}: has no entry {entry}. Give one of: {listed(known, 8)}.")
    return replace(weights, tensors=tensors, entries=[*(weights.entries or ()), prefix])


def _is_our_checkpoint(content: Any) -> bool:
    kinds = {"version": int, "model": Mapping, "progress": Mapping, "average": Mapping | None}
    return isinstance(content, dict) and all(
        isinstance(content.get(key, ...), kind)  # type: ignore[arg-type]
        for key, kind in kinds.items()
    )


def _from_checkpoint(path: Path, stored: Mapping[str, Any], entry: str) -> Weights:
    if stored["version"] > store.FORMAT_VERSION:
        raise DataError(f"{path}: was written by a newer robusttrain. Upgrade to open it.")
    if entry not in ("", "model"):
        raise DataError(f"{path}: has no entry {entry}. Give #model, for the unaveraged weights.")
    averages = {} if entry else (stored["average"] or {}).get("averages", {})
    tensors = {k: v for k, v in {**stored["model"], **averages}.items() if torch.is_tensor(v)}
    # An older checkpoint has only its run's config.
    config = (stored.get("run") or {}).get("experiment", {})
    options = {k.removeprefix("options."): v for k, v in config.items() if k.startswith("options.")}
    facts = {"trainer": config.get("trainer"), "options": options, **stored.get("facts", {})}
    weights = _with_facts(path, tensors, {**facts, "step": stored["progress"].get("step")})
    note = f"They are the moving average, which the run scores; for the others, give {path}#model."
    return replace(weights, note=note) if averages else weights


def starting_weights(run_or_file: str) -> Weights:
    """For `train.init_from`. A run that stopped before any evaluation has only its checkpoints."""
    folder = RunFolder(Path(run_or_file).expanduser())
    steps = folder.saved_steps()
    if steps and not (folder.final_weights.exists() or folder.best_weights.exists()):
        return read_weights(folder.checkpoint(steps[-1]))
    return read_weights(find_weights(run_or_file))
