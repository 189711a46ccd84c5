"""Call the subclass's `build_sampler`, and choose the order of the training samples."""

import dataclasses
import inspect

from robusttrain.data.objects import reachable
from robusttrain.data.reading import Reader
from robusttrain.data.references import is_trainer
from robusttrain.data.sampling import BatchPlan
from robusttrain.data.sequences import Sequences
from robusttrain.data.user_sampler import SamplerShape, UserSampler
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.building import seed_for
from robusttrain.engine.orders import Order, OrderContext, SamplerOrder, SequenceOrder
from robusttrain.engine.subclass_checks import uses_itself
from robusttrain.errors import ConfigError
from robusttrain.rundir.folder import RunFolder

Sampling = tuple[UserSampler, SamplerShape]


def build_sampler(trainer: BaseTrainer, reader: Reader, folder: RunFolder) -> Sampling | None:
    if not overrides(trainer, "build_sampler"):
        return None
    if reason := _why_unused(trainer, reader):
        trainer.notify(f"The trainer does not call build_sampler: {reason}", "warning")
        return None
    if not (sampler := _build(trainer, reader)):
        return None
    train = trainer.config.train
    if isinstance(reader.dataset, Sequences):
        raise ConfigError(
            "build_sampler returned a sampler, but the training set is Sequences, whose frames "
            "must come in order. Return None. To see a sequence more often, list its frames again "
            "under another id."
        )
    kind, stored = type(sampler.sampler).__qualname__, folder.record.get("sampler") or {}
    shape = sampler.known_shape()
    if not shape and trainer.resuming and kind in stored:
        shape = SamplerShape(**stored[kind])
    if not shape:
        shape = sampler.try_out(train.batch_size or 0)
        sampler = _build(trainer, reader) or sampler  # as it was before the trial
        folder.record["sampler"] = {kind: dataclasses.asdict(shape)}  # a resume needs no trial
        if trainer.rank == 0:
            folder.try_to_write(folder.marker, folder.record)
    if shape.batch_size and not train.batch_size:
        raise ConfigError(
            "A batch sampler's batches are the global ones, so train.batch_size_per_device cannot "
            "hold. Set train.batch_size, and give that size to the sampler."
        )
    return sampler, shape


def build_order(
    context: OrderContext, reader: Reader, sampling: Sampling | None, plan: BatchPlan
) -> tuple[Order | None, BatchPlan]:
    """No order for a stream. With a batch sampler, the plan is for its largest batch."""
    if reader.is_stream:
        return None, plan
    if sampling:
        plan = dataclasses.replace(plan, global_size=sampling[1].batch_size or plan.global_size)
        return SamplerOrder(context, *sampling, plan.global_size), plan
    if isinstance(reader.dataset, Sequences):
        return SequenceOrder(context, reader.dataset, plan), plan
    inside = reachable(reader.dataset, "", is_trainer)
    if context.comm.rank == 0 and any(isinstance(part, Sequences) for _, part in inside):
        message = (
            "The train set has Sequences inside another dataset, so their frames do not come in "
            "order. Put Sequences outermost: Sequences(ConcatDataset(parts), ids)."
        )
        context.events.announce("warning", context.progress.step, message)
    return Order(context, len(reader.dataset), plan.global_size), plan


def _build(trainer: BaseTrainer, reader: Reader) -> UserSampler | None:
    seed_for(trainer, "sampler")
    sampler = trainer.build_sampler(reader.dataset)
    return None if sampler is None else UserSampler(sampler, reader.dataset, reader.seed)


def _why_unused(trainer: BaseTrainer, reader: Reader) -> str:
    """A subclass may have had a method of this name for a purpose of its own."""
    if reader.is_stream:
        return "the training set is a stream, which has no indices. Sample inside its __iter__."
    try:
        inspect.signature(trainer.build_sampler).bind(reader.dataset)
    except TypeError:
        return "it has other arguments. To have it used, write build_sampler(self, dataset)."
    if uses_itself(type(trainer), "build_sampler"):
        return "another of your methods calls it. To have it used, remove that call."
    return ""
