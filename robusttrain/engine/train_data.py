"""The training data of one rank, step by step and epoch by epoch."""

import dataclasses
import time
from typing import Any

from robusttrain.config.schema import Config
from robusttrain.data.identity import digest
from robusttrain.data.loader import Loader
from robusttrain.data.quarantine import BadSampleLog
from robusttrain.data.reading import StepBatches
from robusttrain.data.sampling import BatchPlan, stream_requests
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.orders import Order, RunHook
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, DataError, TrainingFailed
from robusttrain.rundir.events import EventLog
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import name_ranks

_MIN_BAD_SAMPLE_BUDGET = 10
_COSTLY_SECONDS, _COSTLY_SHARE = 10.0, 0.1  # of the time since training began


@dataclasses.dataclass
class TrainData:
    config: Config
    comm: Communicator
    progress: Progress
    events: EventLog
    loader: Loader
    plan: BatchPlan
    order: Order | None  # None for a stream
    needs_equal_micro_batches: bool

    def __post_init__(self) -> None:
        config, self.reader = self.config, self.loader.reader
        self.bad_samples = BadSampleLog(self.events, "train")
        self.size = None if self.reader.is_stream else len(self.reader.dataset)
        self.steps_per_epoch = self.order.steps_per_epoch if self.order else None
        self.slot_states = self.order.slot_states if self.order else None
        self.bad_sample_budget = config.guards.max_bad_samples
        if self.bad_sample_budget is None:
            self.bad_sample_budget = max(_MIN_BAD_SAMPLE_BUDGET, (self.size or 0) // 100)
        self._has_started = False
        self._began = time.monotonic()
        self._update_seconds = 0.0
        self._was_updated = self._has_warned_of_cost = False
        self._left_over = 0
        self._first_batches: list[tuple[str, str]] = []

    @property
    def total_steps(self) -> int | None:
        return self.order.total_steps if self.order else self.config.train.steps

    @property
    def steps_in_epoch(self) -> int | None:
        """In the current one. A sampler's epochs may differ, as may a continued run's first."""
        return self.order.steps_in_epoch if self.order else None

    @property
    def total_epochs(self) -> float | None:
        return self.steps_per_epoch and (self.total_steps or 0) / self.steps_per_epoch

    def is_finished(self) -> bool:
        if self.total_steps is not None:
            return self.progress.step >= self.total_steps
        return self.progress.epoch >= (self.config.train.epochs or 0)

    def start_epoch(self, run_hook: RunHook) -> None:
        self._require_same_length()
        has_new_order = self.order is not None and self.order.begin_epoch(run_hook)
        heartbeat.current().enter(Phase.FETCHING)
        self.loader.refresh_quarantine()
        if has_new_order or not self._has_started:
            self.seek()

    def update_workers(self) -> None:
        """If the dataset has changed, the workers use it from the current step on."""
        if self.progress.stopped_early or self.is_finished():
            return
        heartbeat.current().enter(Phase.FETCHING)
        self._require_same_length()
        started = time.monotonic()
        if self.loader.update():
            self._was_updated = True
            if self.reader.is_stream and self._has_started:
                self.seek()
        self._count_update_time(started)

    def seek(self) -> None:
        """Make the loader go on from the current step."""
        self._has_started, self._left_over = True, 0
        progress, rank = self.progress, self.comm.rank
        if self.order:
            self.loader.feed(map(self.reader.note_keys, self.order.requests(self.plan)))
            return
        readers = max(self.loader.workers, 1)
        self.loader.feed(stream_requests(self.plan, rank, progress.epoch, readers))
        for _ in range(progress.batch):
            self._next_of_stream()

    def fetch(self) -> StepBatches:
        heartbeat.current().enter(Phase.FETCHING)
        progress = self.progress
        if not self.reader.is_stream:
            started = time.monotonic()
            fetched = self.loader.next()
            assert fetched is not None
            if self._was_updated:  # nothing was prefetched
                self._was_updated = False
                self._count_update_time(started)
            if fetched.bad:
                self.bad_samples.report(progress.step, fetched.bad)
            if fetched.notices:
                self.bad_samples.notify(progress.step, fetched.notices)
            return fetched
        fetched = self._next_of_stream()
        if progress.step < max(self.loader.workers, 1) and progress.epoch == 0:
            self._warn_if_unsharded(progress.step, fetched)
        return fetched

    def peek_batch(self) -> Any:
        """The next step's first micro-batch, if it is already loaded."""
        fetched = self.loader.peek()
        return fetched.batches[0] if fetched and fetched.batches else None

    def prepare_commit(self, is_taken: bool) -> None:
        """On all ranks, so that each can then save the step alone."""
        if self.order:
            self.order.prepare_commit(is_taken)

    def commit(self) -> None:
        if self.order:
            self.order.commit()

    def prepare_save(self, is_alone: bool) -> None:
        if self.slot_states:
            self.slot_states.require_whole() if is_alone else self.slot_states.gather()

    def state_dict(self) -> dict[str, Any]:
        return self.order.state_dict() if self.order else {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if self.order:
            self.order.load_state_dict(stored)

    @property
    def current_plan(self) -> BatchPlan:
        """For the step under way: a batch sampler's batches differ in size."""
        size = self.order.current_batch_size if self.order else self.plan.global_size
        return dataclasses.replace(self.plan, global_size=size)

    def enforce_budget(self, count: int) -> None:
        """`count` is this step's unreadable samples on all ranks, so that all stop together."""
        progress = self.progress
        if count and progress.bad_samples + count > (self.bad_sample_budget or 0):
            examples = [event["message"] for event in self.events.read("bad_sample")[-3:]]
            raise TrainingFailed(
                f"{progress.bad_samples + count} training samples could not be read in epoch "
                f"{progress.epoch}, more than guards.max_bad_samples ({self.bad_sample_budget}) "
                "allows. The latest:\n  " + "\n  ".join(examples) + "\nFix or remove them "
                "(`robusttrain check CONFIG` lists them all), or raise that limit."
            )

    def report_stream_end(self, unused: StepBatches) -> None:
        """One rank's stream has run out. Say how many samples the others had left."""
        progress = self.progress
        self._has_started = False
        rest, is_exact = self.loader.count_rest()
        own = self._left_over + len(unused.all_indices) + rest, is_exact
        counts = self.comm.all_gather_object(own, "the count of what the streams have left")
        left = ", ".join(
            f"rank {rank}: {'' if is_exact else 'at least '}{count}"
            for rank, (count, is_exact) in enumerate(counts)
        )
        if progress.batch == 0:
            raise DataError(
                f"In epoch {progress.epoch}, a rank's training stream ended before its first batch "
                f"of {self.plan.local_sizes[0]} (samples found: {left}). Give every rank a shard, "
                "lower train.batch_size, and make __iter__ start again at each call."
            )
        if self.comm.rank == 0 and any(count for count, _ in counts):
            message = (
                f"Epoch {progress.epoch} ends after {progress.batch} steps, where a stream ran "
                f"out. Samples left over, and not trained on in this epoch: {left}."
            )
            report = self.events.announce if progress.epoch == 0 else self.events.record
            report("stream", progress.step, message, left_over=[count for count, _ in counts])

    def shrink_micro_batch(self) -> bool:
        """Halve it, or as nearly as SyncBN allows. False if it cannot be smaller."""
        current = self.current_plan
        largest = current.largest_micro_batch
        for size in range((largest + 1) // 2, largest):
            plan = dataclasses.replace(current, micro_size=size)
            if plan.has_equal_micro_batches or not self.needs_equal_micro_batches:
                self.plan = dataclasses.replace(self.plan, micro_size=plan.largest_micro_batch)
                return True
        return False

    def _require_same_length(self) -> None:
        if self.size is not None and len(self.reader.dataset) != self.size:
            raise ConfigError(
                f"The training set went from {self.size} samples to {len(self.reader.dataset)}. "
                "Its length must stay the same: map the indices onto the part that is in use."
            )

    def _count_update_time(self, started: float) -> None:
        now = time.monotonic()
        self._update_seconds += now - started
        share = self._update_seconds / max(now - self._began, _COSTLY_SECONDS)
        is_costly = self._update_seconds > _COSTLY_SECONDS and share > _COSTLY_SHARE
        if is_costly and self.comm.rank == 0 and not self._has_warned_of_cost:
            self._has_warned_of_cost = True
            message = (
                f"Keeping the loader workers' copy of the training set up to date has taken "
                f"{share:.0%} of the time. It is compared after your hooks, and each change drops "
                "the prefetched batches and replays a stream. Make the changes in the dataset's "
                "set_epoch or set_progress, memory-map large arrays, or set data.workers=0."
            )
            self.events.announce("warning", self.progress.step, message)

    def _next_of_stream(self) -> StepBatches:
        """The next full batch from any of this rank's readers, or no batch if all have ended."""
        for _ in range(max(self.loader.workers, 1)):
            fetched = self.loader.next()
            if fetched and fetched.batches:
                return fetched
            self._left_over += fetched.left_over if fetched else 0
        return StepBatches()

    def _warn_if_unsharded(self, step: int, fetched: StepBatches) -> None:
        """Compares first samples, which all readers seed alike. Later ones are augmented apart."""
        own = fetched.first_sample, digest(fetched.batches)
        self._first_batches.append(own)
        message = ""
        if step == 0:
            firsts = self.comm.all_gather_object(own, "the comparison of the first batches")
            first_samples = [first_sample for first_sample, _ in firsts]
            twins = [
                rank
                for rank, one in enumerate(first_samples)
                if one and first_samples.count(one) > 1
            ]
            if twins and self.comm.rank == 0:
                sameness = _sameness([firsts[rank][1] for rank in twins])
                message = (
                    f"The stream gave {name_ranks(twins)} {sameness}. Shard it by self.rank and "
                    "self.world_size."
                )
        elif step == 1 and own[0] and own[0] == self._first_batches[0][0]:
            sameness = _sameness([batch for _, batch in self._first_batches])
            message = (
                f"The stream gave two loader workers of rank {self.comm.rank} {sameness}. Shard "
                "it by torch.utils.data.get_worker_info(), or set data.workers=1."
            )
        if message:
            self.events.announce("warning", step, message)


def _sameness(batches: list[str]) -> str:
    if len(set(batches)) < len(batches):
        return "the same first batch, so they train on the same samples"
    return "the same first sample: unless it makes its samples up, they train on the same ones"
