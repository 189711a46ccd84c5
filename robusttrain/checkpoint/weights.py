"""Weights files: safetensors with the model's own keys, and metadata that describes the model."""

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

from robusttrain.checkpoint.store import load_checkpoint
from robusttrain.errors import ConfigError, DataError, TrainingFailed
from robusttrain.rundir.files import DISK_FULL, replacing
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import first_line

FORMAT_VERSION = 1
_KEY = "robusttrain"


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, torch.Tensor]
    trainer: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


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
        if not path.exists():
            raise DataError(f"{path}: does not exist. Give a run folder or a .safetensors file.")
        return path
    folder = RunFolder(path)
    for file in (folder.final_weights, folder.best_weights):
        if file.exists():
            return path / file.name
    raise DataError(
        f"{path}: holds no best.safetensors or model.safetensors. Give a run that has been "
        "evaluated or has finished, or a .safetensors file."
    )


def read_weights(path: str | os.PathLike[str]) -> Weights:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            facts = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        version = int(facts.get("version", FORMAT_VERSION))
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path}: is not a whole safetensors file ({error}). Give a run's model.safetensors or "
            "best.safetensors; if this is a copy of one, copy it again."
        ) from None
    if version > FORMAT_VERSION:
        raise DataError(f"{path}: was written by a newer robusttrain. Upgrade to open it.")
    known = ("trainer", "options", "description", "step", "metrics")
    return Weights(Path(path), tensors, **{key: facts[key] for key in known if key in facts})


def weights_in_checkpoint(path: Path) -> Weights:
    stored = load_checkpoint(path)
    tensors = {**stored["model"], **(stored["average"] or {}).get("averages", {})}
    return Weights(path, tensors, step=stored["progress"]["step"])


def starting_weights(run_or_file: str) -> Weights:
    """For `train.init_from`. A run that stopped before any evaluation has only its checkpoints."""
    folder = RunFolder(path := Path(run_or_file).expanduser())
    if path.suffix == ".pt" and path.is_file():
        try:
            return weights_in_checkpoint(path)
        except ConfigError:
            raise
        except Exception as error:  # what torch raises depends on what the file holds
            raise DataError(
                f"{path}: is not a checkpoint of a robusttrain run ({first_line(error)}). Give a "
                "file from a run's checkpoints folder, a run, or a .safetensors file."
            ) from None
    steps = folder.saved_steps()
    if steps and not (folder.final_weights.exists() or folder.best_weights.exists()):
        return weights_in_checkpoint(folder.checkpoint(steps[-1]))
    return read_weights(find_weights(run_or_file))


def load_matching(model: torch.nn.Module, weights: Weights) -> list[str]:
    """Load each tensor whose name and shape fit. Returns the model's names that were not loaded."""
    own = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    stored = weights.tensors
    fitting = {k: stored[k] for k in own if k in stored and stored[k].shape == own[k].shape}
    with torch.no_grad():
        for name, tensor in fitting.items():
            own[name].copy_(tensor)
    return [name for name in own if name not in fitting]
