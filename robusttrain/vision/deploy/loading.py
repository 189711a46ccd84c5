"""Rebuild a network from a weights file, importing only code that the caller chose."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robusttrain.checkpoint.weights import Weights, class_path
from robusttrain.config.loading import load_config
from robusttrain.config.schema import Config
from robusttrain.doctor.gpu import find_obstacle, require_usable_gpus
from robusttrain.engine import stored_options
from robusttrain.engine.base_trainer import attach
from robusttrain.engine.loading import load_weights, model_facts
from robusttrain.engine.runtime import Runtime
from robusttrain.errors import ConfigError, DataError, RobustTrainError
from robusttrain.launch.job import import_trainer
from robusttrain.rundir.console import warn
from robusttrain.wording import first_line

BuildModel = Callable[[Mapping[str, Any]], nn.Module | None]
AnyConfig = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_model(
    build: BuildModel, weights: Weights, description: Mapping[str, Any], trainer_class: Any
) -> nn.Module:
    """The network with its weights. `build` is a predictor's `build_model`."""
    if trainer_class is None or not build.__module__.startswith("robusttrain.vision."):
        return _from_description(build, weights, description)
    try:
        model = _from_trainer(trainer_class, weights)
    except (RobustTrainError, OSError) as error:  # it usually wants data that is not here
        try:
            model = _from_description(build, weights, description)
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
    build: BuildModel, weights: Weights, description: Mapping[str, Any]
) -> nn.Module:
    try:
        model = build(description)
    except DataError as error:
        raise needs_code(weights, f"cannot be rebuilt ({str(error).rstrip('.')})") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise needs_code(weights, f"does not describe its network in full ({error!r})") from None
    if model is None or description.get("model_class", class_path(model)) != class_path(model):
        raise needs_code(weights, f"holds a network of its own, {description.get('model_class')}")
    if mismatch := _load_into(model, weights):
        raise needs_code(weights, f"does not fit the network that it describes ({mismatch})")
    return model


def _from_trainer(trainer_class: Any, weights: Weights) -> nn.Module:
    options = getattr(trainer_class, "Options", None)
    known = {field.name for field in dataclasses.fields(options)} if options else set()
    config = load_config()
    # Set after loading, so that a ${...} in the file stays text and reads no environment variable.
    config.options = {key: value for key, value in weights.options.items() if key in known}
    return without_downloads(trainer_class(config)).build_model()


def configured_trainer(weights: Weights, config: AnyConfig | None, trainer_class: Any) -> Any:
    """The trainer that says what the file does not: the network, the classes, the preprocessing."""
    if config is None:
        if not hasattr(trainer_class, "Predictor"):
            raise DataError(
                f"{weights.path}: does not describe its network, classes and preprocessing. Add "
                "--config CONFIG, with the key=value overrides that `fit` would need for this "
                "model (in Python, config=...)."
            )
        warn(
            f"{weights.path} does not describe itself, so the default options of "
            f"{trainer_class.__name__} are used. For others, add --config CONFIG."
        )
    config = config if isinstance(config, Config) else load_config(config)
    return (trainer_class or import_trainer(config))(config)


def from_config(trainer: Any, weights: Weights) -> tuple[nn.Module, dict[str, Any]]:
    """The network with its weights, and its description, as `eval` would have them."""
    is_recipe = type(trainer).build_dataset.__module__.startswith("robusttrain.recipes.")
    if is_recipe and not any(getattr(trainer.options, key, "") for key in ("data", "val_data")):
        warn(
            "options.data is not set, so the classes and the image size are the generated demo's. "
            f"Unless {weights.path} was trained on that, add options.data=FOLDER."
        )
    runtime = Runtime(resuming=True)
    attach(trainer, runtime)
    with stored_options.applied(trainer, runtime, weights):
        for split in ("train", "val"):  # the model may take its shape from them
            with contextlib.suppress(NotImplementedError, DataError, OSError):
                trainer.build_dataset(split)
        runtime.model = model = trainer.build_model()
        load_weights(trainer, model, weights, whole=True)
        return model, model_facts(trainer)["description"]


def without_downloads(trainer: Any) -> Any:
    """Mark the trainer as resuming, so that `build_model` downloads no pretrained weights."""
    attach(trainer, Runtime(resuming=True))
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


def needs_code(weights: Weights, reason: str) -> DataError:
    name = str(weights.trainer)
    is_plain = all(letter.isalnum() or letter in "_.:" for letter in name)  # safe to paste
    name = name if is_plain and not name.startswith("__main__") else "module:Class"
    return DataError(
        f"{weights.path}: {reason}, so it needs its trainer's code, which is never imported "
        f"unasked. If you trust that code, run from its folder with --trainer {name} (in Python, "
        f"trainer={name!r})."
    )


def import_trainer_class(name: str) -> type:
    module, _, class_name = name.rpartition(":")
    if not module or not class_name:
        raise ConfigError(f"--trainer is {name!r}. Write module:Class, such as trainer:MyTrainer.")
    config = load_config({"trainer": name})
    file = Path(module).expanduser()
    if file.suffix == ".py" and file.is_file():
        config.trainer = f"{file.stem}:{class_name}"
        config.source.folder = str(file.parent.resolve())
    return import_trainer(config)


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        require_usable_gpus(warn)
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and (obstacle := find_obstacle(device.index)):
            raise ConfigError(f"{obstacle.finding}\n{obstacle.fix}\nOr use the device 'cpu'.")
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).split(". ")[0]
        raise ConfigError(f"The device '{name}' cannot be used ({reason}). Try cpu.") from None
    return device
