"""Score each sample of each set exactly once, whatever the number of ranks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from robusttrain.data.identity import digest
from robusttrain.data.loader import Loader
from robusttrain.data.quarantine import BadSampleLog
from robusttrain.data.reading import StepBatches
from robusttrain.data.sampling import BatchPlan, Request, stream_requests, validation_requests
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.data.sequences import Sequences, sequence_requests
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import set_labels
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.carry import NEVER_CARRIED, ScoredSlotStates
from robusttrain.engine.device_errors import device_error, is_out_of_memory, release_memory
from robusttrain.engine.metric_objects import MetricObjects
from robusttrain.engine.own_collectives import OwnCollectives
from robusttrain.engine.passes import micro_batch
from robusttrain.engine.totals import add_into, on_host
from robusttrain.engine.transfer import Transfer
from robusttrain.errors import ConfigError, DataError, PeerLost, StopRequested
from robusttrain.optim.precision import Precision
from robusttrain.rundir.events import EventLog
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import Flag
from robusttrain.watch.heartbeat import Phase

_NAME = "the exchange of evaluation results"


@dataclass
class Evaluator:
    trainer: BaseTrainer
    comm: Communicator
    events: EventLog
    loaders: list[Loader]  # one for each set
    precision: Precision
    batch_size: int
    set_eval_input: Callable[[Any, int], None]
    most_batches: int | None = None  # for each rank and set, in a dry run

    def __post_init__(self) -> None:
        self.micro_size = self.batch_size
        self.transfer = Transfer(self.comm.device)
        self.labels = [loader.reader.split for loader in self.loaders]
        self._bad_samples = {label: BadSampleLog(self.events, label) for label in self.labels}
        self._first_batch, self._has_doubted = "", False
        self._metric_objects = MetricObjects(self.trainer, self.comm)
        self._own_collectives = OwnCollectives(self.comm, self._announce)

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """The metrics, on every rank. Call `end` once `on_eval_end` has run."""
        metrics: dict[str, float] = {}
        objects = self._metric_objects
        heartbeat.current().enter(Phase.EVALUATING)
        self.end()
        with _in_eval_mode(model), torch.no_grad(), objects.scoring():
            objects.begin()
            for loader in self.loaders:
                if metrics:
                    objects.set_aside()
                with set_labels.scoring(loader.reader.split, loader.reader.dataset):
                    metrics |= self._evaluate_set(model, loader)
                objects.follow_first_rank()
        return metrics

    def end(self) -> None:
        """On all ranks. Until now, torchmetrics' objects have held the states of all ranks."""
        self._metric_objects.release()

    def _evaluate_set(self, model: nn.Module, loader: Loader) -> dict[str, float]:
        comm, beat, label = self.comm, heartbeat.current(), loader.reader.split
        beat.enter(Phase.EVALUATING)
        with self._own_collectives.answered():
            totals, scored, unreadable = self._score_within_memory(model, loader)
        own = comm.control.flags[Flag.STOP], scored, unreadable, self._first_batch
        stops, counts, losses, first_batches = zip(*comm.all_gather_object(own, _NAME), strict=True)
        if any(stops):
            raise StopRequested(max(stops))
        if not any(counts):
            split, _, name = label.partition("/")
            fix = f"leave {name} out of" if name else "return None from"
            raise DataError(
                f"No {_in_words(label)} sample could be scored ({sum(losses)} cannot be read). Fix "
                f'the data, or {fix} build_dataset("{split}").'
            )
        parts = comm.gather_object(on_host(totals), _NAME)
        self._metric_objects.merge()
        beat.enter(Phase.SCORING)
        metrics = self._summarize(parts, sum(losses), first_batches) if comm.rank == 0 else {}
        return comm.broadcast_object(metrics, _NAME)

    def _announce(self, kind: str, message: str) -> None:
        self.events.announce(kind, self.trainer.step, message)

    def _score_within_memory(
        self, model: nn.Module, loader: Loader
    ) -> tuple[dict[str, Any], int, int]:
        while True:
            try:
                with self._metric_objects.scoring():
                    return self._score(model, loader)
            except Exception as error:
                has_failed = device_error(error, self.comm.device)
                if has_failed or not is_out_of_memory(error) or self.micro_size == 1:
                    raise
            finally:
                loader.close()  # forking new workers is cheap, and idle ones hold memory
            release_memory()
            self.micro_size = (self.micro_size + 1) // 2
            message = f"Rank {self.comm.rank} ran out of memory in evaluation. Scoring "
            message += f"{self.micro_size} samples at a time."
            self.events.announce("out_of_memory", self.trainer.step, message)

    def _score(self, model: nn.Module, loader: Loader) -> tuple[dict[str, Any], int, int]:
        trainer, flags = self.trainer, self.comm.control.flags
        totals: dict[str, Any] = {}
        scored, unreadable, self._first_batch = 0, 0, ""
        has_frames = isinstance(loader.reader.dataset, Sequences)
        slots = ScoredSlotStates(self.comm.device) if has_frames else None
        for fetched in itertools.islice(self._batches(loader), self.most_batches):
            if flags[Flag.ABORT]:
                raise PeerLost(f"Rank {self.comm.rank} lost contact with the others.")
            if flags[Flag.STOP]:
                break
            self._bad_samples[loader.reader.split].report(trainer.step, fetched.bad)
            unreadable += sum(not bad.recovered for bad in fetched.bad)
            for number, batch in enumerate(fetched.batches):
                indices = fetched.indices[number]
                if not scored and loader.reader.is_stream:
                    self._first_batch = digest(batch)
                self.set_eval_input(batch, len(indices))
                seed = mix(trainer.config.run.seed, Purpose.EVALUATION, indices[0])
                seed_generators(seed, self.comm.device)
                with self.precision.autocast(), micro_batch(fetched, number, slots):
                    result = trainer.eval_batch(model, self.transfer.take(batch))
                add_into(totals, result)
                self._own_collectives.returns_totals = bool(totals)
                scored += len(indices)
                heartbeat.note_progress()
            if slots:
                slots.end_step(fetched, totals)
        if slots:
            slots.sort_by_sequence(totals)
        if slots and scored and not (slots.was_used or self._has_doubted or self.comm.rank):
            self._has_doubted = True
            self._announce("doubt", NEVER_CARRIED.format(split="scored", method="eval_batch"))
        return totals, scored, unreadable

    def _batches(self, loader: Loader) -> Iterator[StepBatches]:
        comm = self.comm
        loader.refresh_quarantine()
        if loader.reader.is_stream:
            readers, empty = max(loader.workers, 1), 0
            loader.feed(stream_requests(BatchPlan(self.micro_size, 1), 0, 0, readers))
            while empty < readers and (fetched := loader.next()):
                empty = 0 if fetched.batches else empty + 1
                yield fetched
            return
        if isinstance(frames := loader.reader.dataset, Sequences):
            sizes, seed = (self.batch_size, self.micro_size), loader.reader.seed
            loader.feed(sequence_requests(frames, seed, *sizes, comm.rank, comm.world_size))
            yield from iter(loader.next, None)
            return
        whole = validation_requests(
            len(loader.reader.dataset), self.batch_size, comm.rank, comm.world_size
        )
        size = self.micro_size
        loader.feed(
            Request(0, [indices[start : start + size] for start in range(0, len(indices), size)])
            for request in whole
            for indices in request.micro_batches
        )
        yield from iter(loader.next, None)

    def _summarize(
        self, parts: list[dict[str, Any]], unreadable: int, first_batches: tuple[str, ...]
    ) -> dict[str, float]:
        totals, label = parts[0], set_labels.current()
        for part in parts[1:]:
            add_into(totals, part)
        if any(first and first_batches.count(first) > 1 for first in first_batches):
            self.trainer.notify(
                f"The {_in_words(label)} stream gave several ranks the same first batch, so "
                "samples are scored more than once. Shard it by self.rank and self.world_size.",
                "warning",
            )
        summary = self.trainer.summarize(totals)
        try:
            values = {_metric_name(label, str(k)): float(v) for k, v in summary.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"summarize returned {summary!r:.200}. It must return {{name: number}}."
            ) from None
        if not values:
            raise ConfigError(
                "The evaluation gave no metric. Write summarize(totals), to turn what eval_batch "
                "returns into {name: number}."
            )
        if not math.isfinite(next(iter(values.values()))):
            name, value = next(iter(values.items()))
            self.trainer.notify(f"At step {self.trainer.step}, {name} is {value}.", "warning")
        return {**values, f"{label}/unreadable": unreadable} if unreadable else values


def _metric_name(label: str, key: str) -> str:
    for prefix in (label, label.partition("/")[0], "val"):
        if key.startswith(f"{prefix}/"):
            return label + key.removeprefix(prefix)
    return f"{label}/{key}"


def _in_words(label: str) -> str:
    return "validation" if label == "val" else label


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:  # the user may keep some modules in eval mode
            module.training = training
