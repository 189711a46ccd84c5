"""The summary that a run prints at its start."""

import torch
from torch import nn
from torch.optim import Optimizer

from robusttrain import __version__
from robusttrain.config.schema import EvalConfig
from robusttrain.data.reading import Reader
from robusttrain.data.sampling import BatchPlan
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.engine import direction
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.state import Components
from robusttrain.engine.train_data import TrainData
from robusttrain.optim import defaults
from robusttrain.optim.precision import Precision
from robusttrain.optim.several import members
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import counted


def title(trainer: BaseTrainer, folder: RunFolder) -> str:
    place = "in a dry run" if folder.is_dry_run else f"in {folder.name}"
    return f"robusttrain {__version__}: {type(trainer).__name__} {place}"


def devices(comm: Communicator) -> str:
    ranks = counted(comm.world_size, "rank")
    link = f" over {comm.backend}" if comm.world_size > 1 else ""
    if comm.device.type == "cuda":
        return f"{ranks}{link}, on {torch.cuda.get_device_name(comm.device)}"
    return f"{ranks}{link}, on the CPU with {counted(torch.get_num_threads(), 'thread')} each"


def training(
    trainer: BaseTrainer,
    data: TrainData,
    val: list[Reader],
    components: Components,
    precision: Precision,
    sync_bn: SyncBN | None,
    scaling: str,
) -> dict[str, str]:
    validation = describe_sets(val) if val else "no validation data"
    workers = counted(data.loader.workers, "loader worker")
    return {
        "samples": f"{describe_size(data.reader)} for training, {validation}; {workers} per rank",
        "batch": _batch(data.plan),
        "length": _length(trainer, data),
        "optimizer": _optimizer(trainer, components.optimizer, scaling),
        **({"best": _best(trainer.config.eval, val)} if val else {}),
        "precision": precision.name + ", with a loss scaler" * bool(components.scaler),
        "SyncBN": _sync_bn(trainer, components.model, sync_bn, data.plan),
        **({"kernels": _kernels(trainer)} if trainer.device.type == "cuda" else {}),
    }


def describe_size(reader: Reader) -> str:
    return "a stream" if reader.is_stream else f"{len(reader.dataset):,}"


def describe_sets(readers: list[Reader]) -> str:
    split = readers[0].split.partition("/")[0]
    names = [reader.split.partition("/")[2] for reader in readers]
    sizes = [describe_size(r) + f" ({n})" * bool(n) for r, n in zip(readers, names, strict=True)]
    return f"{' + '.join(sizes)} for {'validation' if split == 'val' else split}"


def _batch(plan: BatchPlan) -> str:
    text = f"{plan.global_size} in all"
    if plan.world_size > 1:
        is_even = len(set(plan.local_sizes)) == 1
        sizes = str(plan.local_sizes[0]) if is_even else " + ".join(map(str, plan.local_sizes))
        text += f", {sizes} per rank" if is_even else f" ({sizes}, weighted to match)"
    if plan.micro_batches > 1:
        text += f", in {plan.micro_batches} passes of at most {plan.largest_micro_batch}"
    return text


def _length(trainer: BaseTrainer, data: TrainData) -> str:
    if not data.total_steps:
        return f"{counted(trainer.config.train.epochs or 0, 'epoch')} of the stream"
    text = counted(data.total_steps, "step")
    if data.order and data.steps_per_epoch:
        text += f", {data.total_steps / data.steps_per_epoch:.4g} epochs of {data.steps_per_epoch}"
        text += f"; {order}" if (order := data.order.describe()) else ""
    return text


def _optimizer(trainer: BaseTrainer, optimizer: Optimizer, scaling: str) -> str:
    config, each = trainer.config.optim, members(optimizer)
    groups = [one.param_groups[0] for one in each]
    rates = " + ".join(f"{float(group.get('initial_lr', group['lr'])):.4g}" for group in groups)
    parts = [" + ".join(type(one).__name__ for one in each), f"learning rate {rates}{scaling}"]
    if not overrides(trainer, "build_scheduler"):
        unknown = "constant (a schedule needs train.steps, since a stream has no length)"
        parts.append(config.schedule if trainer.total_steps else unknown)
        if warmup := defaults.warmup_steps(config, trainer.total_steps):
            parts[-1] += f" after {counted(warmup, 'warm-up step')}"
    parts += [f"clipping at {config.clip_norm:g}"] if config.clip_norm else []
    parts += [f"EMA {config.ema_decay:g}"] if config.ema_decay else []
    return ", ".join(parts)


def _best(config: EvalConfig, val: list[Reader]) -> str:
    if config.monitor:
        labels = [reader.split for reader in val]
        return direction.describe(config, direction.asked_for(config.monitor, labels))
    return "by the first metric; the first evaluation says which way it is taken"


def _sync_bn(trainer: BaseTrainer, model: nn.Module, sync: SyncBN | None, plan: BatchPlan) -> str:
    if not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules()):
        return "not needed: the model has no BatchNorm"
    per_pass = "; statistics are per pass, not per batch" if plan.micro_batches > 1 else ""
    if sync:
        compiled = "; each one breaks the compiled graph" * trainer.config.train.compile
        return f"on, for {counted(len(sync.layers), 'layer')}{per_pass}{compiled}"
    if trainer.world_size == 1:
        return f"not needed on one rank{per_pass}"
    return f"off: each rank normalises its own samples, and rank 0's statistics are kept{per_pass}"


def _kernels(trainer: BaseTrainer) -> str:
    if trainer.config.train.deterministic:
        return "deterministic; any that is not will be named"
    return "the quickest; for a resume that is exact to the last bit, set train.deterministic=true"
