"""The training data of one rank, step by step and epoch by epoch."""

import dataclasses

from robusttrain.config.schema import Config
from robusttrain.data.identity import digest
from robusttrain.data.loader import Loader
from robusttrain.data.reading import BadSample, StepBatches
from robusttrain.data.sampling import BatchPlan, Sampler, stream_requests
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, DataError, TrainingFailed
from robusttrain.rundir.events import EventLog
from robusttrain.watch.messages import name_ranks, name_sample

_LEAST_BAD_SAMPLE_BUDGET = 10


class BadSampleLog:
    """Announces each unreadable sample once."""

    def __init__(self, events: EventLog, split: str) -> None:
        self.events = events
        self.split = split
        self.told = {e["sample"] for e in events.read("bad_sample") if e["split"] == split}

    def report(self, step: int, samples: list[BadSample]) -> None:
        for bad in samples:
            name = f"Rank {self.events.rank}: {self.split} {name_sample(bad.index, bad.file)}"
            if bad.recovered:
                message = f"{name} was read only at the second try: {bad.error}"
                self.events.announce("warning", step, message, sample=bad.index)
            elif bad.index not in self.told:
                self.told.add(bad.index)
                fate = "left out" if bad.replacement is None else f"replaced by {bad.replacement}"
                message = f"{name} cannot be read, and is {fate}: {bad.error}"
                details = {"split": self.split, "sample": bad.index, "file": bad.file}
                self.events.announce("bad_sample", step, message, **details)


class TrainData:
    def __init__(
        self,
        loader: Loader,
        plan: BatchPlan,
        comm: Communicator,
        config: Config,
        needs_equal_micro_batches: bool,
    ) -> None:
        self.loader = loader
        self.plan = plan
        self.comm = comm
        self.needs_equal_micro_batches = needs_equal_micro_batches
        self.reader, self.events = loader.reader, loader.context.events
        self.bad_samples = BadSampleLog(self.events, "train")
        self.size = None if self.reader.is_stream else len(self.reader.dataset)
        self.steps_per_epoch = self.size and self.size // plan.global_size
        train = config.train
        by_epochs = self.steps_per_epoch and self.steps_per_epoch * (train.epochs or 0)
        self.total_steps = train.steps or by_epochs
        self.sampler = Sampler(
            self.size or 0, config.run.seed, config.data.shuffle, self.total_steps or 1
        )
        self.bad_sample_budget = config.guards.max_bad_samples
        if self.bad_sample_budget is None:
            self.bad_sample_budget = max(_LEAST_BAD_SAMPLE_BUDGET, (self.size or 0) // 100)
        self.dataset_may_change = False  # whether a hook may alter it between epochs
        self._is_fed = False
        self._left_over = 0
        self._first_batches: list[tuple[str, str]] = []

    def start_epoch(self, progress: Progress) -> None:
        if self.size is not None and len(self.reader.dataset) != self.size:
            raise ConfigError(
                f"The training set went from {self.size} samples to {len(self.reader.dataset)}. "
                "Its length must stay the same: map the indices onto the part that is in use."
            )
        self.loader.quarantine.refresh()
        if not self._is_fed or self.dataset_may_change or self.reader.is_stream:
            self.seek(progress)

    def seek(self, progress: Progress) -> None:
        self._is_fed, self._left_over = True, 0
        rank, resend = self.comm.rank, self.dataset_may_change
        if self.steps_per_epoch and self.total_steps:
            epoch_end = (progress.epoch + 1) * self.steps_per_epoch
            end = min(epoch_end, self.total_steps) if resend else self.total_steps
            self.loader.feed(
                self.sampler.requests(self.plan, rank, range(progress.step, end)), resend
            )
            return
        readers = max(self.loader.workers, 1)
        self.loader.feed(stream_requests(self.plan, rank, progress.epoch, readers), resend)
        for _ in range(progress.batch):
            self._next_of_stream()

    def next(self, progress: Progress) -> StepBatches:
        if not self.reader.is_stream:
            fetched = self.loader.next()
            assert fetched is not None
            if fetched.bad:
                self.bad_samples.report(progress.step, fetched.bad)
            return fetched
        fetched = self._next_of_stream()
        if progress.step < max(self.loader.workers, 1) and progress.epoch == 0:
            self._warn_if_unsharded(progress.step, fetched)
        return fetched

    def count_bad_samples(self, progress: Progress, count: int) -> None:
        """`count` is over all ranks, so that all stop together."""
        if count and progress.bad_samples + count > (self.bad_sample_budget or 0):
            examples = [event["message"] for event in self.events.read("bad_sample")[-3:]]
            raise TrainingFailed(
                f"{progress.bad_samples + count} training samples could not be read in epoch "
                f"{progress.epoch}, more than guards.max_bad_samples ({self.bad_sample_budget}) "
                "allows. The latest:\n  " + "\n  ".join(examples) + "\nMend or remove them "
                "(`robusttrain check CONFIG` lists them all), or raise that limit."
            )

    def end_stream_epoch(self, progress: Progress, unused: StepBatches) -> None:
        """One rank's stream has run out. Say what the others had left."""
        rest, is_exact = self.loader.count_rest()
        own = self._left_over + sum(map(len, unused.indices)) + rest, is_exact
        counts = self.comm.all_gather_object(own, "the count of what the streams have left")
        left = ", ".join(
            f"rank {rank}: {'' if is_exact else 'at least '}{count}"
            for rank, (count, is_exact) in enumerate(counts)
        )
        if progress.batch == 0:
            raise DataError(
                f"In epoch {progress.epoch}, a rank's training stream ended before its first batch "
                f"of {self.plan.local_sizes[0]} (samples found: {left}). Give every rank a shard, lower "
                "train.batch_size, and make __iter__ start afresh each time that it is called."
            )
        if self.comm.rank == 0 and any(count for count, _ in counts):
            message = (
                f"Epoch {progress.epoch} ends after {progress.batch} steps, where a stream ran "
                f"out. Samples left over, and not trained on in this epoch: {left}."
            )
            report = self.events.announce if progress.epoch == 0 else self.events.record
            report("stream", progress.step, message, left_over=[count for count, _ in counts])

    def smaller_plan(self) -> BatchPlan | None:
        largest = self.plan.largest_micro_batch
        for size in range((largest + 1) // 2, largest):
            plan = dataclasses.replace(self.plan, micro_size=size)
            if plan.has_equal_micro_batches or not self.needs_equal_micro_batches:
                return plan
        return None

    def _next_of_stream(self) -> StepBatches:
        """The next full batch from any of this rank's readers, or an empty delivery."""
        for _ in range(max(self.loader.workers, 1)):
            fetched = self.loader.next()
            if fetched and fetched.batches:
                return fetched
            self._left_over += fetched.left_over if fetched else 0
        return StepBatches()

    def _warn_if_unsharded(self, step: int, fetched: StepBatches) -> None:
        """Augmentation makes copies of a batch differ, but not in their first sample."""
        own = fetched.opening, digest(fetched.batches)
        self._first_batches.append(own)
        message = ""
        if step == 0:
            firsts = self.comm.all_gather_object(own, "the comparison of the first batches")
            openings = [opening for opening, _ in firsts]
            twins = [rank for rank, one in enumerate(openings) if one and openings.count(one) > 1]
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
