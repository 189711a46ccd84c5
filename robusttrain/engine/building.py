"""Call the subclass's `build_*` methods, and check that every rank got the same from them."""

import inspect
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from robusttrain.checkpoint.weights import Weights, load_matching, require_storable
from robusttrain.data.identity import dataset_facts
from robusttrain.data.loader import Loader, LoaderContext, fitting_workers
from robusttrain.data.reading import Reader
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import differences, weight_differences
from robusttrain.errors import ConfigError, DataError
from robusttrain.optim.precision import BY_SAFETY, Precision, only_emulates_bf16, resolve_precision
from robusttrain.watch import heartbeat

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer

_SEED_SLOTS = {"train": 0, "val": 1, "model": 2}


def build_dataset(trainer: "Trainer", comm: Communicator, split: str) -> Any:
    seed_for(trainer, split)
    dataset = trainer.build_dataset(split)
    is_stream = isinstance(dataset, IterableDataset)
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not (is_stream or is_indexed or (dataset is None and split == "val")):
        fix = (
            "its .dataset; the trainer makes the loader" if isinstance(dataset, DataLoader) else ""
        )
        raise ConfigError(
            f"build_dataset('{split}') returned {type(dataset).__name__}. Return "
            f"{fix or 'a Dataset with __len__ and __getitem__, or an IterableDataset'}."
        )
    facts: dict[str, Any] = {f"the {split} set": type(dataset).__name__}
    if dataset is not None and not is_stream and comm.world_size > 1:
        facts |= dataset_facts(dataset, split)
    if found := differences(comm, facts, f"the comparison of the {split} data"):
        raise DataError(
            f"The ranks do not have the same {split} data:{found}\nbuild_dataset must return the "
            "whole set, in one order, on every rank: the trainer shards it. Sort file listings, "
            "and check that every machine has the same files."
        )
    if dataset is not None and not is_stream and len(dataset) == 0:
        if split == "train":
            raise DataError("The training set is empty. Check the path that build_dataset reads.")
        trainer.notify("The validation set is empty, so nothing is evaluated.", "warning")
        return None
    return dataset


def build_model(trainer: "Trainer", comm: Communicator) -> nn.Module:
    seed_for(trainer, "model")
    model = trainer.build_model()
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise ConfigError(
            f"build_model returned {type(model).__name__}. Return the plain nn.Module: the trainer "
            "moves it and wraps it."
        )
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ConfigError("The model has lazy layers. Call it once in build_model, to shape them.")
    require_storable(model.state_dict())
    model.to(comm.device)
    if trainer.config.train.channels_last:
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    trainer._runtime.model = model
    return model


def require_equal_weights(comm: Communicator, model: nn.Module) -> None:
    if found := weight_differences(comm, model.state_dict()):
        raise ConfigError(
            f"The ranks do not start from the same weights:{found}\nbuild_model must give the same "
            "model on every rank. Use the generators that the trainer has seeded, do not branch on "
            "the rank, and check that every machine has the same weights file."
        )


def load_weights(trainer: "Trainer", model: nn.Module, weights: Weights, whole: bool) -> None:
    """With `whole`, every tensor must fit, and so must the classes."""
    missing = load_matching(model, weights)
    total = sum(isinstance(value, torch.Tensor) for value in model.state_dict().values())
    listed = ", ".join(missing[:6]) + (f" and {len(missing) - 6} more" if len(missing) > 6 else "")
    if missing and (whole or len(missing) == total):
        raise DataError(
            f"{weights.path} does not fit this model: it has nothing of the right name and shape "
            f"for {listed}. Use the options that those weights were trained with."
        )
    theirs, ours = weights.description.get("classes"), trainer.describe().get("classes")
    if whole and theirs and ours and list(theirs) != list(ours):
        raise DataError(
            f"{weights.path} was trained on the classes {theirs}, but this data has {list(ours)}, "
            "so the score would be wrong. Give the classes in the weights' order."
        )
    rest = f" Left as built, since their name or shape differs: {listed}." if missing else ""
    step = f" (step {weights.step})" if weights.step else ""
    trainer.notify(
        f"Loaded {total - len(missing)} of {total} tensors from {weights.path}{step}.{rest}"
    )


def agree_on_precision(trainer: "Trainer", comm: Communicator, model: nn.Module) -> Precision:
    own = resolve_precision(trainer.config.train.precision, comm.device, model)
    if own == "bf16" and only_emulates_bf16(comm.device):
        problem = "train.precision is bf16, which this GPU lacks"
        if not trainer._runtime.resuming:
            raise ConfigError(f"{problem}. Set it to auto or fp16.")
        trainer.notify(f"{problem}. The run goes on with it emulated, slowly.", "fallback")
    return Precision(
        min(comm.all_gather_object(own, "the choice of precision"), key=BY_SAFETY.index),
        comm.device,
    )


def build_loader(trainer: "Trainer", dataset: Any, split: str, context: LoaderContext) -> Loader:
    static = inspect.getattr_static(trainer, "collate")
    if inspect.isfunction(static) and "collate" not in vars(trainer):
        raise ConfigError(
            f"{type(trainer).__name__}.collate runs in the loader workers, so it must be static: "
            "put @staticmethod above `def collate(samples, split)`."
        )
    reader = Reader(dataset, trainer.collate, split, trainer.config.run.seed, trainer.rank)
    workers = trainer.config.data.workers
    if workers == "auto":
        workers = fitting_workers(context.rank_info.local_size, context.pinned, reader.is_stream)
    return Loader(reader, workers, context)


def seed_for(trainer: "Trainer", what: str) -> None:
    heartbeat.note_progress()
    seed_generators(mix(trainer.config.run.seed, Purpose.BUILD, _SEED_SLOTS[what]), trainer.device)
