"""Rebuild a predictor from a weights file, importing only code that the caller chose."""

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robusttrain.checkpoint.weights import Weights, find_weights, read_weights
from robusttrain.config.loading import load_config
from robusttrain.config.locate import import_trainer
from robusttrain.doctor.gpu import find_obstacle, require_usable_gpus
from robusttrain.errors import ConfigError, DataError, RobustTrainError
from robusttrain.rundir.console import warn
from robusttrain.vision.deploy.predictor import Predictor, class_path

# A file picks one of these by its "task". No other name in it is ever imported.
_BUILT_IN = {
    "segmentation": ("robusttrain.vision.segmentation.predictor", "SegmentationPredictor"),
    "detection": ("robusttrain.vision.detection.predictor", "DetectionPredictor"),
}


def load_predictor(
    path: Path, device: str | torch.device, trainer: type | str | None
) -> tuple[Predictor, Weights]:
    target = _device(device)
    weights = read_weights(find_weights(path.expanduser()))
    description = weights.description or {}
    if not isinstance(description, Mapping):
        raise DataError(f"{weights.path}: its description is damaged. Copy the file again.")
    trainer_class = _import(trainer) if isinstance(trainer, str) else trainer
    kind = getattr(trainer_class, "Predictor", None) or _built_in(description)
    if kind is None and trainer_class is None:
        raise _needs_code(weights, "was not trained by a recipe")
    if not (isinstance(kind, type) and issubclass(kind, Predictor)):
        raise ConfigError(
            f"{getattr(trainer_class, '__name__', trainer)} does not say how to predict. Give it a "
            "nested `class Predictor(vision.Predictor)`, as in docs/deploying.md."
        )
    # Building a network draws random numbers, which are the caller's.
    with torch.random.fork_rng(devices=[]):
        model = _model(kind, weights, description, trainer_class)
    return kind(model, description, target), weights


def _model(
    kind: type[Predictor], weights: Weights, description: Mapping[str, Any], trainer_class: Any
) -> nn.Module:
    if trainer_class is None:
        return _from_description(kind, weights, description)
    if not kind.build_model.__module__.startswith("robusttrain.vision."):
        return _from_description(kind, weights, description)
    try:
        model = _from_trainer(trainer_class, weights)
    except (RobustTrainError, OSError) as error:  # it usually wants data that is not here
        try:
            model = _from_description(kind, weights, description)
        except DataError:
            raise ConfigError(
                f"{trainer_class.__name__}.build_model() cannot run here: {error}\nTo do without "
                "it, give its Predictor a build_model(description), as in docs/deploying.md."
            ) from None
        warn(f"Rebuilt the network from the weights file, since the trainer cannot: {error}")
        return model
    if mismatch := _load_into(model, weights):
        raise DataError(
            f"{weights.path}: does not fit the model of {trainer_class.__name__} ({mismatch}). "
            f"Use the code that trained it, {weights.trainer}."
        )
    return model


def _from_description(
    kind: type[Predictor], weights: Weights, description: Mapping[str, Any]
) -> nn.Module:
    try:
        model = kind.build_model(description)
    except DataError as error:
        raise _needs_code(weights, f"cannot be rebuilt ({str(error).rstrip('.')})") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _needs_code(weights, f"does not describe its network in full ({error!r})") from None
    if model is None or description.get("model_class", class_path(model)) != class_path(model):
        raise _needs_code(weights, f"holds a network of its own, {description.get('model_class')}")
    if mismatch := _load_into(model, weights):
        raise _needs_code(weights, f"does not fit the network that it describes ({mismatch})")
    return model


def _from_trainer(trainer_class: Any, weights: Weights) -> nn.Module:
    options = getattr(trainer_class, "Options", None)
    known = {field.name for field in dataclasses.fields(options)} if options else set()
    config = load_config()
    # Set after loading, so that a ${...} in the file stays text and reads no environment variable.
    config.options = {key: value for key, value in weights.options.items() if key in known}
    return without_downloads(trainer_class(config)).build_model()


def without_downloads(trainer: Any) -> Any:
    """The trainer as it is when a checkpoint is about to replace its weights."""
    trainer._runtime.resuming = True
    return trainer


def _load_into(model: nn.Module, weights: Weights) -> str | None:
    """Load the tensors, or say how they differ from the model's."""
    try:
        missing, extra = model.load_state_dict(weights.tensors, strict=False)
    except RuntimeError as error:
        return str(error).strip().splitlines()[-1].strip().rstrip(".")
    differences = [
        f"{len(names)} {what}, such as {names[0]}"
        for what, names in (("missing", missing), ("left over", extra))
        if names
    ]
    return "; ".join(differences) or None


def _built_in(description: Mapping[str, Any]) -> type[Predictor] | None:
    task = description.get("task")
    if not isinstance(task, str) or task not in _BUILT_IN or "model_class" not in description:
        return None
    module, name = _BUILT_IN[task]
    return getattr(import_module(module), name)


def _needs_code(weights: Weights, reason: str) -> DataError:
    name = str(weights.trainer)
    is_plain = all(letter.isalnum() or letter in "_.:" for letter in name)  # safe to paste
    name = name if is_plain and not name.startswith("__main__") else "module:Class"
    return DataError(
        f"{weights.path}: {reason}, so it needs its trainer's code, which is never imported "
        f"unasked. If you trust that code, run from its folder with --trainer {name} (in Python, "
        f"trainer={name!r})."
    )


def _import(name: str) -> type:
    module, _, class_name = name.rpartition(":")
    if not module or not class_name:
        raise ConfigError(f"--trainer is {name!r}. Write module:Class, such as trainer:MyTrainer.")
    config = load_config({"trainer": name})
    file = Path(module).expanduser()
    if file.suffix == ".py" and file.is_file():
        config.trainer, config.source.folder = (
            f"{file.stem}:{class_name}",
            str(file.parent.resolve()),
        )
    return import_trainer(config)


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        require_usable_gpus(warn)
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and (obstacle := find_obstacle(device.index)):
            raise ConfigError(f"{obstacle.finding}\n{obstacle.fix}\nOr use the device 'cpu'.")
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0].split(". ")[0]
        raise ConfigError(f"The device '{name}' cannot be used ({reason}). Try cpu.") from None
    return device
