"""Choose the checkpoint or the weights that a run starts from, and load weights into a model."""

from pathlib import Path

import torch
from torch import nn

from robusttrain.checkpoint import weights as weights_files
from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.checkpoint.weights import Weights, find_weights, load_matching, read_weights
from robusttrain.config.schema import Config
from robusttrain.distributed.buffers import shape_buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import DataError
from robusttrain.wording import listed


def newest_checkpoint(comm: Communicator, store: CheckpointStore) -> Path | None:
    found = store.newest_intact() if comm.rank == 0 else None
    name = comm.broadcast_object(found and found.name, "the choice of a checkpoint")
    return store.folder.checkpoints / name if name else None


def weights_to_score(config: Config, comm: Communicator, store: CheckpointStore) -> Weights | None:
    folder = store.folder
    if config.eval.weights:
        return read_weights(find_weights(config.eval.weights))
    if not folder.final_weights.exists() and (checkpoint := newest_checkpoint(comm, store)):
        return weights_files.weights_in_checkpoint(checkpoint)
    if folder.final_weights.exists() or folder.best_weights.exists():
        return read_weights(find_weights(folder.name))
    start = config.train.init_from
    return weights_files.starting_weights(start) if start else None


def load_weights(trainer: BaseTrainer, model: nn.Module, weights: Weights, whole: bool) -> None:
    """With `whole`, all tensors and the class names must match."""
    stored, own = weights.tensors, dict(model.named_parameters())
    if whole and all(name in stored and stored[name].shape == p.shape for name, p in own.items()):
        shape_buffers(model, stored, trainer.device)
    missing = load_matching(model, weights)
    total = sum(isinstance(value, torch.Tensor) for value in model.state_dict().values())
    names = listed(missing, 6)
    if missing and (whole or len(missing) == total):
        raise DataError(
            f"{weights.path} does not fit this model: it has nothing of the right name and shape "
            f"for {names}. Use the options that those weights were trained with."
        )
    theirs, ours = weights.description.get("classes"), trainer.describe().get("classes")
    if whole and theirs and ours and list(theirs) != list(ours):
        raise DataError(
            f"{weights.path} was trained on the classes {theirs}, but this data has {list(ours)}, "
            "so the score would be wrong. Give the classes in the weights' order."
        )
    rest = f" Left as built, since their name or shape differs: {names}." if missing else ""
    step = f" (step {weights.step})" if weights.step else ""
    trainer.notify(
        f"Loaded {total - len(missing)} of {total} tensors from {weights.path}{step}.{rest}"
    )
