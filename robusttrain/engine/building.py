"""Call the subclass's `build_*` methods, and check that all ranks got the same result."""

import inspect
from collections.abc import Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from robusttrain.checkpoint.weights import require_storable
from robusttrain.data.identity import dataset_facts
from robusttrain.data.reading import Reader
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import differences, weight_differences
from robusttrain.distributed.sync_bn import SyncBN, batch_norm_layers
from robusttrain.engine import set_labels
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, DataError
from robusttrain.optim.cpu_convolutions import guard_narrow_maps
from robusttrain.optim.module_names import modules_named
from robusttrain.optim.precision import BY_SAFETY, Precision, only_emulates_bf16, resolve_precision
from robusttrain.watch import heartbeat, stacks

_SEED_SLOTS = {"train": 0, "val": 1, "model": 2, "sampler": 3}
_OTHER_SPLITS = 99


def _checked(trainer: BaseTrainer, comm: Communicator, dataset: Any, split: str) -> Any:
    is_stream = isinstance(dataset, IterableDataset)
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not (is_stream or is_indexed) or set_labels.is_named(dataset):
        fix = "a Dataset with __len__ and __getitem__, or an IterableDataset"
        if isinstance(dataset, DataLoader):
            fix = "its .dataset; the trainer makes the loader"
        asked, _, name = split.partition("/")
        kind = type(dataset).__name__ + f" for {name}" * bool(name)
        raise ConfigError(f"build_dataset('{asked}') returned {kind}. Return {fix}.")
    facts: dict[str, Any] = {f"the {split} set": type(dataset).__name__}
    if not is_stream and comm.world_size > 1:
        facts |= dataset_facts(dataset, split)
    if found := differences(comm, facts, f"the comparison of the {split} data"):
        raise DataError(
            f"The ranks do not have the same {split} data:{found}\nbuild_dataset must return the "
            "whole set, in one order, on every rank: the trainer shards it. Sort file listings, "
            "and check that every machine has the same files."
        )
    if not is_stream and len(dataset) == 0:
        if split == "train":
            raise DataError("The training set is empty. Check the path that build_dataset reads.")
        which, what = ("validation", "nothing is") if split == "val" else (split, "it is not")
        trainer.notify(f"The {which} set is empty, so {what} evaluated.", "warning")
        return None
    return dataset


def require_same_sets(comm: Communicator, labels: list[str]) -> None:
    if found := differences(comm, {"the sets": ", ".join(labels)}, "the comparison of the sets"):
        raise DataError(
            f"The ranks do not have the same data to score:{found}\nbuild_dataset must return "
            "the same sets, in one order, on every rank."
        )


def build_model(trainer: BaseTrainer) -> nn.Module:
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
    model.to(trainer.device)
    if trainer.config.train.channels_last:
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model


def prepare_for_training(trainer: BaseTrainer, model: nn.Module) -> None:
    if next(model.parameters(), None) is None:
        raise ConfigError("The model has no parameters, so there is nothing to train.")
    in_eval_mode = [name for name, module in model.named_modules() if not module.training]
    if model.training and in_eval_mode:
        trainer.notify(
            f"build_model left {len(in_eval_mode)} module(s) in eval mode, from {in_eval_mode[0]} "
            "on. They stay so in training; call .train() on them there if they should not."
        )
    else:
        model.train()


def require_equal_weights(comm: Communicator, model: nn.Module) -> None:
    if found := weight_differences(comm, model.state_dict()):
        raise ConfigError(
            f"The ranks do not start from the same weights:{found}\nbuild_model must give the same "
            "model on every rank. Use the generators that the trainer has seeded, do not branch on "
            "the rank, and check that every machine has the same weights file."
        )


def agree_on_precision(trainer: BaseTrainer, comm: Communicator, model: nn.Module) -> Precision:
    own = resolve_precision(trainer.config.train.precision, comm.device, model)
    if own == "bf16" and only_emulates_bf16(comm.device):
        problem = "train.precision is bf16, which this GPU lacks"
        if not trainer.resuming:
            raise ConfigError(f"{problem}. Set it to auto or fp16.")
        trainer.notify(f"{problem}. The run goes on with it emulated, slowly.", "fallback")
    choices = comm.all_gather_object(own, "the choice of precision")
    name = min(choices, key=BY_SAFETY.index)
    if name == "bf16" and comm.device.type == "cpu":
        guard_narrow_maps()
    return Precision(name, comm.device)


def build_reader(trainer: BaseTrainer, comm: Communicator, split: str) -> Reader | None:
    seed_for(trainer, split)
    return reader_of(trainer, comm, trainer.build_dataset(split), split)


def reader_of(trainer: BaseTrainer, comm: Communicator, dataset: Any, split: str) -> Reader | None:
    """`split` is "train" or a set's label, as in `set_labels`. None if such a set is empty."""
    if _checked(trainer, comm, dataset, split) is None:
        return None
    static = inspect.getattr_static(trainer, "collate")
    if inspect.isfunction(static) and "collate" not in vars(trainer):
        raise ConfigError(
            f"{type(trainer).__name__}.collate runs in the loader workers, so it must be static: "
            "put @staticmethod above `def collate(samples, split)`."
        )
    return Reader(dataset, trainer.collate, split, trainer.config.run.seed, trainer.rank)


def build_sync_bn(trainer: BaseTrainer, comm: Communicator, model: nn.Module) -> SyncBN | None:
    train, is_alone = trainer.config.train, comm.world_size == 1
    excluded = modules_named(model, train.sync_bn_exclude, "train.sync_bn_exclude")
    layers = batch_norm_layers(model, train.sync_bn and not is_alone, excluded)
    # torch's own SyncBatchNorm refuses the CPU, even on one rank.
    if not layers or (is_alone and comm.on_gpu):
        return None
    return SyncBN(layers, comm, stacks.place_of_function(trainer.compute_losses))


def seed_for(trainer: BaseTrainer, what: str) -> None:
    heartbeat.note_progress()
    slot = _SEED_SLOTS.get(what, _OTHER_SPLITS)
    seed_generators(mix(trainer.config.run.seed, Purpose.BUILD, slot), trainer.device)
