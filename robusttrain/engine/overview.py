"""The few lines that say what was resolved."""

from typing import TYPE_CHECKING

import torch

from robusttrain.data.loader import Loader
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.step import TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.optim import defaults
from robusttrain.rundir import console

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer


def show(trainer: "Trainer", lines: dict[str, str]) -> None:
    if trainer.rank == 0 and not trainer._runtime.is_repeating_start:
        console.say("\n".join(f"  {name:<10} {text}" for name, text in lines.items()))


def devices(comm: Communicator) -> str:
    ranks = _count(comm.world_size, "rank")
    link = f" over {comm.backend}" if comm.world_size > 1 else ""
    if comm.device.type == "cuda":
        return f"{ranks}{link}, on {torch.cuda.get_device_name(comm.device)}"
    return f"{ranks}{link}, on the CPU with {_count(torch.get_num_threads(), 'thread')} each"


def training(
    stepper: TrainStep, feed: TrainData, val: Loader | None, scaling: str
) -> dict[str, str]:
    return {
        "samples": _samples(feed, val),
        "batch": _batch(feed),
        "length": _length(stepper, feed),
        "optimizer": _optimizer(stepper, scaling),
        "precision": stepper.precision.name + (", with a loss scaler" * bool(stepper.state.scaler)),
        "SyncBN": _sync_bn(stepper, feed),
        **({"kernels": _kernels(stepper)} if stepper.comm.device.type == "cuda" else {}),
    }


def describe_size(loader: Loader) -> str:
    return "a stream" if loader.reader.is_stream else f"{len(loader.reader.dataset):,}"


def _samples(feed: TrainData, val: Loader | None) -> str:
    validation = f"{describe_size(val)} for validation" if val else "no validation data"
    workers = _count(feed.loader.workers, "loader worker")
    return f"{describe_size(feed.loader)} for training, {validation}; {workers} per rank"


def _batch(feed: TrainData) -> str:
    plan = feed.plan
    text = f"{plan.global_size} in all"
    if plan.world_size > 1:
        is_even = len(set(plan.local_sizes)) == 1
        local_sizes = (
            str(plan.local_sizes[0]) if is_even else " + ".join(map(str, plan.local_sizes))
        )
        text += f", {local_sizes} per rank" if is_even else f" ({local_sizes}, weighted to match)"
    if plan.micro_batches > 1:
        text += f", in {plan.micro_batches} passes of at most {plan.largest_micro_batch}"
    return text


def _length(stepper: TrainStep, feed: TrainData) -> str:
    if not feed.total_steps:
        return f"{_count(stepper.trainer.config.train.epochs or 0, 'epoch')} of the stream"
    text = _count(feed.total_steps, "step")
    if feed.size and feed.steps_per_epoch:
        text += f", {feed.total_steps / feed.steps_per_epoch:.4g} epochs of {feed.steps_per_epoch}"
        if rest := feed.size % feed.plan.global_size:
            which = "different ones each time" if feed.sampler.shuffle else "always the last"
            text += f"; each leaves out {_count(rest, 'sample')} short of a batch ({which})"
    return text


def _optimizer(stepper: TrainStep, scaling: str) -> str:
    trainer, optimizer = stepper.trainer, stepper.state.optimizer
    config, group = trainer.config.optim, optimizer.param_groups[0]
    rate = float(group.get("initial_lr", group["lr"]))
    parts = [type(optimizer).__name__, f"learning rate {rate:.4g}{scaling}"]
    if not trainer._overrides("build_scheduler"):
        unknown = "constant (a schedule needs train.steps, since a stream has no length)"
        parts.append(config.schedule if trainer.total_steps else unknown)
        if warmup := defaults.warmup_steps(config, trainer.total_steps):
            parts[-1] += f" after {_count(warmup, 'warm-up step')}"
    parts += [f"clipping at {config.clip_norm:g}"] if config.clip_norm else []
    parts += [f"EMA {config.ema_decay:g}"] if config.ema_decay else []
    return ", ".join(parts)


def _sync_bn(stepper: TrainStep, feed: TrainData) -> str:
    if not any(
        isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in stepper.state.model.modules()
    ):
        return "not needed: the model has no BatchNorm"
    per_pass = "; statistics are per pass, not per batch" if feed.plan.micro_batches > 1 else ""
    if stepper.sync_bn:
        compiled = "; each one breaks the compiled graph" * stepper.trainer.config.train.compile
        return f"on, for {_count(len(stepper.sync_bn.layers), 'layer')}{per_pass}{compiled}"
    if stepper.comm.world_size == 1:
        return f"not needed on one rank{per_pass}"
    return f"off: each rank normalises its own samples, and rank 0's statistics are kept{per_pass}"


def _kernels(stepper: TrainStep) -> str:
    if stepper.trainer.config.train.deterministic:
        return "deterministic; any that is not will be named"
    return "the quickest; for a resume that is exact to the last bit, set train.deterministic=true"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
