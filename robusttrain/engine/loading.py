"""Choose the checkpoint or the weights that a run starts from, and load weights into a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robusttrain.checkpoint.matching import match_names
from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.checkpoint.weights import Weights, find_weights, read_weights, starting_weights
from robusttrain.config.loading import storable
from robusttrain.config.schema import Config
from robusttrain.distributed.buffers import shape_buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import stored_options
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.stored_classes import follow_classes
from robusttrain.errors import ConfigError, DataError
from robusttrain.wording import counted, listed

_COUNTER = "num_batches_tracked"  # older files have none, and a prediction needs none


def newest_checkpoint(comm: Communicator, store: CheckpointStore) -> Path | None:
    found = store.newest_intact() if comm.rank == 0 else None
    name = comm.broadcast_object(found and found.name, "the choice of a checkpoint")
    return store.folder.checkpoints / name if name else None


def weights_to_score(config: Config, comm: Communicator, store: CheckpointStore) -> Weights | None:
    folder = store.folder
    if config.eval.weights:
        return read_weights(find_weights(config.eval.weights))
    if not folder.final_weights.exists() and (checkpoint := newest_checkpoint(comm, store)):
        return read_weights(checkpoint)
    if folder.final_weights.exists() or folder.best_weights.exists():
        return read_weights(find_weights(folder.name))
    start = config.train.init_from
    return starting_weights(start) if start else None


def model_facts(trainer: BaseTrainer) -> dict[str, Any]:
    """What weights files and checkpoints store beside the tensors."""
    config, description = trainer.config, trainer.describe()
    try:
        description = json.loads(json.dumps(dict(description)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"describe() must return a mapping that JSON holds: {error}") from None
    options = storable(config)["options"]
    return {"trainer": config.trainer, "options": options, "description": description}


def load_weights(trainer: BaseTrainer, model: nn.Module, weights: Weights, whole: bool) -> None:
    """With `whole`, the file must have every tensor and every class of the model."""
    match, description = match_names(_tensors_of(model), weights), trainer.describe()
    stored, classes = follow_classes(model, description, match.tensors, weights, whole)
    if whole and all(_fits(value, stored.get(name)) for name, value in model.named_parameters()):
        known = _tensors_of(model) if weights.entries else stored  # ours may have grown buffers
        shape_buffers(model, {k: v for k, v in stored.items() if k in known}, trainer.device)
    own = _tensors_of(model)
    fitting = [name for name, value in own.items() if _fits(value, stored.get(name))]
    loaded = {id(own[name]) for name in fitting}  # a file may hold a tied tensor only once
    missing = [k for k, v in own.items() if id(v) not in loaded and not k.endswith(_COUNTER)]
    if missing and (whole or all(name.endswith(_COUNTER) for name in fitting)):
        raise _misfit(trainer, weights, own, stored, missing)
    with torch.no_grad():
        for name in fitting:
            own[name].detach().copy_(stored[name])

    step = f" (step {weights.step})" if weights.step else ""
    counted_names = [k for k, v in own.items() if id(v) in loaded or not k.endswith(_COUNTER)]
    count = f"{len(counted_names) - len(missing)} of {len(counted_names)} tensors"
    said = [f"Loaded {count} from {weights.path}{step}{match.where}.", weights.note, match.choice]
    if missing:
        said.append(f"Left as built, since their name or shape differs: {listed(missing, 6)}.")
    if is_poor := match.is_poor(counted_names, missing):
        said.append("That is a poor match: check that this is the file that you meant.")
    if unused := [name for name in stored if name not in own and not name.endswith(_COUNTER)]:
        said.append(f"The model has no place for {counted(len(unused), 'tensor')} of the file: ")
        said[-1] += f"{listed(unused, 4)}."
        said.append("If predictions need them, this is not the network that was trained." * whole)
    if whole and weights.trainer is None:
        said.append("The file does not record its preprocessing, so the config's is used.")
    is_doubtful = match.is_guess or is_poor or (whole and unused)
    trainer.notify(" ".join(filter(None, said)), "warning" if is_doubtful else "notice")
    if classes:
        trainer.notify(*classes)
    if whole and (changes := stored_options.other_preprocessing(trainer, weights, description)):
        trainer.notify(
            f"{weights.path} was trained with other preprocessing: {changes}. Use the code and "
            "the options that trained it, or expect worse results.",
            "warning",
        )


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}


def _fits(own: Tensor, stored: Tensor | None) -> bool:
    """Integers in place of a parameter are quantised, and mean nothing without their scale."""
    if stored is None or stored.shape != own.shape:
        return False
    is_real = isinstance(own, nn.Parameter) and own.is_floating_point()
    return stored.is_floating_point() or not is_real


def _misfit(
    trainer: BaseTrainer,
    weights: Weights,
    own: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
    missing: list[str],
) -> DataError:
    def shown(tensor: Tensor) -> str:
        return f"{list(tensor.shape)} in {str(tensor.dtype).removeprefix('torch.')}"

    if name := next((name for name in missing if name in stored), None):
        has = f"Its {name} is {shown(stored[name])}, and the model's is {shown(own[name])}."
    else:
        others = [name for name in stored if name not in own] if stored else list(weights.tensors)
        has = f"It has {listed(others, 3)}." if others else "It holds only a part of the model."
    settings = stored_options.trained_with(trainer, weights)
    return DataError(
        f"{weights.path} does not fit this model: it has nothing of the right name and shape for "
        f"{listed(missing, 6)}. {has} Use the model and the options that those weights were "
        f"trained with{f': {settings}' if settings else ''}."
    )
