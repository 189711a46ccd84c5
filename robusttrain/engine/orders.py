"""The order of the training samples: shuffled, drawn from the user's sampler, or in sequences."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from robusttrain.checkpoint.snapshot import Snapshotter, revive
from robusttrain.config.schema import Config
from robusttrain.data.identity import digest
from robusttrain.data.sampling import BatchPlan, Choice, Draw, Request, Sampler, Start
from robusttrain.data.seeding import Purpose, mix
from robusttrain.data.sequences import Sequences, Slot, SlotCursor, sequence_count
from robusttrain.data.user_sampler import DrawnEpoch, SamplerShape, UserSampler
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.carry import SharedSlotStates
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.events import EventLog
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import name_ranks
from robusttrain.wording import counted

_MOST_SETTLING_STEPS = 20
# Runs the user's code on all ranks, and records what it changes.
RunHook = Callable[[str, Callable[[], None]], None]


@dataclasses.dataclass(frozen=True)
class OrderContext:
    config: Config
    comm: Communicator
    progress: Progress
    events: EventLog
    start: Start
    has_sync_bn: bool
    set_total_steps: Callable[[int], None]
    trainer_attributes: Mapping[str, Any]


class Order:
    """The usual one, which follows from the seed and the position. It has nothing to save."""

    slot_states: SharedSlotStates | None = None
    settling_steps = 0

    def __init__(self, context: OrderContext, size: int, batch_size: int) -> None:
        self._context, self._progress, self._start = context, context.progress, context.start
        self._size, self._batch_size = size, batch_size
        self.steps_per_epoch = size // batch_size
        train = context.config.train
        by_epochs = context.start.steps_until(train.epochs or 0, size, batch_size)
        self.total_steps = train.steps or by_epochs

    @property
    def steps_in_epoch(self) -> int | None:
        return self._start.steps_in(self._progress.epoch, self._size, self._batch_size)

    @property
    def current_batch_size(self) -> int:
        return self._batch_size

    def describe(self) -> str:
        if not (rest := self._size % self._batch_size):
            return ""
        is_shuffled = self._context.config.data.shuffle
        which = "different ones each time" if is_shuffled else "always the last"
        return f"each leaves out {counted(rest, 'sample')} short of a batch ({which})"

    def begin_epoch(self, run_hook: RunHook) -> bool:
        """Whether there are requests that `requests` could not give before."""
        return False

    def requests(self, plan: BatchPlan) -> Iterator[Request]:
        """From the current step on."""
        config, steps = self._context.config, range(self._progress.step, self.total_steps)
        sampler = Sampler(self._size, config.run.seed, config.data.shuffle, steps.stop, self._start)
        return sampler.requests(plan, self._context.comm.rank, steps)

    def prepare_commit(self, is_taken: bool) -> None:
        """On all ranks, once the step is computed."""

    def commit(self) -> None:
        """Inside the step's commit."""

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        place = self._start.place_of(progress.epoch, progress.batch, self._batch_size)
        return {"place": self._size if progress.batch == self.steps_in_epoch else place}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Once the progress is restored. A continued run may get another kind of order's."""

    def _request(self, draws: list[Draw], plan: BatchPlan, step: int, epoch: int) -> Request:
        context = self._context
        choice = Choice.of_rank(draws, plan, context.comm.rank, context.has_sync_bn)
        return choice.request(epoch, step, step / self.total_steps)

    def _announce(self, kind: str, message: str) -> None:
        if self._context.comm.rank == 0:
            self._context.events.announce(kind, self._progress.step, message)


class SamplerOrder(Order):
    """Each epoch is drawn whole at its start, and checkpoints hold it.

    So a resume is exact even if the sampler has changed since, and as a rule it draws nothing.
    """

    def __init__(
        self, context: OrderContext, sampler: UserSampler, shape: SamplerShape, batch_size: int
    ) -> None:
        shape = sampler.fitted(shape, batch_size)
        super().__init__(context, shape.length * (shape.batch_size or 1), batch_size)
        start, epochs = context.start, context.config.train.epochs
        if epochs and shape.batch_size and start.keeps_batch:  # count short batches as whole ones
            start = dataclasses.replace(start, place=max(start.place, start.batch * batch_size))
            self.total_steps = start.steps_until(epochs, self._size, batch_size)
        self._names = [n for n, one in context.trainer_attributes.items() if one is sampler.sampler]
        self._sampler, self._shape, self._planned_steps = sampler, shape, self.total_steps
        self._drawn: DrawnEpoch | None = None
        self._epoch, self._first_step = -1, 0  # of `_drawn`
        self._bounds = np.zeros(1, np.int64)  # of the batches that this run takes from it
        self._first_batch = 0  # the `progress.batch` at which they begin
        self._has_warned = False
        self._require_a_step(0, self.steps_per_epoch, shape.length)
        sampler.catch_up(context.start.epoch, shape)

    @property
    def steps_in_epoch(self) -> int | None:
        is_drawn = self._epoch == self._progress.epoch
        return self._first_batch + len(self._bounds) - 1 if is_drawn else None

    @property
    def current_batch_size(self) -> int:
        number = self._progress.batch - self._first_batch
        return int(self._bounds[number + 1] - self._bounds[number])

    def describe(self) -> str:
        what = "batches" if self._shape.batch_size else "samples"
        text = f"{what} from {type(self._sampler.sampler).__name__}"
        if self._shape.is_endless:
            text += f", which does not end: {self._shape.length:,} count as an epoch"
        elif not self._shape.batch_size and (rest := self._size % self._batch_size):
            text += f"; each epoch leaves out its last {counted(rest, 'sample')}, short of a batch"
        return text

    def begin_epoch(self, run_hook: RunHook) -> bool:
        epoch, found = self._progress.epoch, list[DrawnEpoch]()
        if self._epoch == epoch:
            return False
        heartbeat.current().enter(Phase.REPORTING)
        self._warn_if_replaced()
        run_hook("build_sampler", lambda: found.append(self._draw(epoch)))
        # Only now, so that no checkpoint has the order without the sampler's state after it.
        self._take(epoch, found[0], self._progress.step - self._progress.batch)
        return True

    def requests(self, plan: BatchPlan) -> Iterator[Request]:
        assert self._drawn
        keys, epoch, seed = self._drawn.keys, self._epoch, self._context.config.run.seed
        bounds = self._bounds[self._progress.batch - self._first_batch :]
        steps = range(self._progress.step, self.total_steps)
        for step, start, stop in zip(steps, bounds, bounds[1:], strict=False):
            # By place, so that a sample that is drawn twice is augmented in two ways.
            seeds = (mix(seed, Purpose.DRAWN_SAMPLE, epoch, place) for place in range(start, stop))
            own = keys[start:stop].tolist() if isinstance(keys, np.ndarray) else keys[start:stop]
            yield self._request(list(map(Draw.of_key, own, seeds)), plan, step, epoch)

    def state_dict(self) -> dict[str, Any]:
        progress, drawn = self._progress, self._drawn
        if not drawn:
            return super().state_dict()
        place = 0
        if progress.batch == self.steps_in_epoch:
            place = max(self._size, len(drawn.keys))
        elif self._epoch == progress.epoch:
            place = int(self._bounds[progress.batch - self._first_batch])
        arrays = drawn.keys, drawn.bounds  # a checkpoint would copy an array twice, a tensor once
        parts = [torch.from_numpy(one) if isinstance(one, np.ndarray) else one for one in arrays]
        order = {"epoch": self._epoch, "first_step": self._first_step, "drawn": parts}
        return {"place": place, "order": order | {"batch_size": self._shape.batch_size}}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        order = stored.get("order")
        is_current = order and order["epoch"] >= self._start.epoch
        if order and is_current and order["batch_size"] == self._shape.batch_size:
            parts = (p.numpy() if isinstance(p, torch.Tensor) else p for p in order["drawn"])
            # It was when the order was drawn, unless that was for another run's schedule.
            self._has_warned = not self._start.step or self._progress.step > self._start.step
            self._take(order["epoch"], DrawnEpoch(*parts), order["first_step"])
            self._has_warned = self.total_steps != self._planned_steps
            self._catch_up()

    def _catch_up(self) -> None:
        """Before the sampler's attributes are restored, since the first draws did not see them."""
        again, drawn = self._sampler.catch_up(self._epoch + 1, self._shape), self._drawn
        if not (again and drawn and isinstance(drawn.keys, np.ndarray)):
            return  # other keys may hold a switch that a hook has turned, as YOLOX's do
        if len(again.keys) == len(drawn.keys) and again.checksum() != drawn.checksum():
            self._announce(
                "warning",
                f"The sampler's iterator cannot be saved, so its epochs were drawn again. Epoch "
                f"{self._epoch} came out differently, as when a hook has changed the sampler. It "
                "goes on as it was saved, but later ones may differ from a run that never stopped. "
                "To avoid that, let __iter__ give one epoch, from a new iterator.",
            )

    def _warn_if_replaced(self) -> None:
        now, own = self._context.trainer_attributes, self._sampler.sampler
        if replaced := [name for name in self._names if now.get(name) is not own]:
            self._names = []
            self._announce(
                "warning",
                f"self.{replaced[0]} has been replaced, but the trainer goes on with the sampler "
                "that build_sampler returned. Change that one in place, as in "
                f"self.{replaced[0]}.weights = weights.",
            )

    def _draw(self, epoch: int) -> DrawnEpoch:
        drawn = self._sampler.draw(epoch, self._shape)
        if isinstance(drawn.keys, list):  # as a checkpoint would give them back
            stored = Snapshotter().take({"the sampler's keys": drawn.keys}, copy=False)
            (keys,) = revive(stored, torch.device("cpu")).values()
            drawn = DrawnEpoch(keys, drawn.bounds)
        sums = self._context.comm.all_gather_object(drawn.checksum(), "the comparison of the order")
        if others := [rank for rank, one in enumerate(sums) if one != sums[0]]:
            raise ConfigError(
                f"In epoch {epoch}, the sampler gave {name_ranks(others)} another order than rank "
                "0. It must give the whole order, alike on every rank: the trainer seeds it and "
                "shards it. Do not let it use the rank, the world size, the time, a set of strings "
                "or a generator that __iter__ makes with no seed. If it learns from the losses, "
                "give it those of all ranks."
            )
        return drawn

    def _take(self, epoch: int, drawn: DrawnEpoch, first_step: int) -> None:
        start, bounds = self._start, drawn.bounds
        place, self._first_batch = (start.place, start.batch) if epoch == start.epoch else (0, 0)
        whole = len(drawn.keys) // self._batch_size if bounds is None else len(bounds) - 1
        self._require_a_step(epoch, whole, len(drawn.keys))
        if bounds is None:
            bounds = np.arange(place, max(len(drawn.keys), place) + 1, self._batch_size)
        self._bounds = bounds[min(int(np.searchsorted(bounds, place)), len(bounds) - 1) :]
        self._drawn, self._epoch, self._first_step = drawn, epoch, first_step
        if epochs := self._context.config.train.epochs:
            end = first_step + self._first_batch + len(self._bounds) - 1
            self.total_steps = end + (epochs - epoch - 1) * whole
            self._context.set_total_steps(self.total_steps)
        if self.total_steps != self._planned_steps and not self._has_warned:
            self._has_warned = True
            cause = f"epochs differ in length: epoch {epoch} has {counted(whole, 'step')}, not "
            cause += str(self.steps_per_epoch)
            if whole == self.steps_per_epoch:
                cause = f"batches come to {self.total_steps} steps"
            self._announce(
                "warning",
                f"The sampler's {cause}. The learning rate's schedule was made for "
                f"{self._planned_steps} steps, so it may not end with the run. To make it, set "
                "train.steps in place of train.epochs.",
            )

    def _require_a_step(self, epoch: int, steps: int, samples: int) -> None:
        if not steps:
            fix = f"Lower train.batch_size from {self._batch_size}, or let it yield more."
            raise DataError(
                f"In epoch {epoch}, the sampler gave {counted(samples, 'sample')}, which is not "
                f"one batch. {fix if samples else 'Its __iter__ must start again at each call.'}"
            )


class SequenceOrder(Order):
    """Each slot follows one sequence. An epoch is as many frames as the dataset has."""

    slot_states: SharedSlotStates

    def __init__(self, context: OrderContext, sequences: Sequences, plan: BatchPlan) -> None:
        super().__init__(context, len(sequences), plan.global_size)
        config, self._plan, self._count = context.config, plan, sequence_count(sequences)
        self._layout = digest([sequences.frames_by_sequence, sequences.sequence_bounds])
        self._cursor = SlotCursor(sequences, config.run.seed, config.data.shuffle)
        self._cursor.place([], context.start.epoch * self._count, plan.global_size)
        # All slots begin at a first frame, whose loss may be far below the others'.
        self.settling_steps = min(self._size // self._count, _MOST_SETTLING_STEPS)
        self.slot_states = SharedSlotStates(context.comm, self._announce)

    def describe(self) -> str:
        text = f"each slot of the batch follows one of {counted(self._count, 'sequence')}"
        if self._count == self._size:
            return f"{text}, which have ONE frame each: give the frames of a sequence one id"
        return text + ", so some are in it twice" * (self._count < self._batch_size)

    def requests(self, plan: BatchPlan) -> Iterator[Request]:
        steps = range(self._progress.step, self.total_steps)
        for step, draws in zip(steps, self._cursor.ahead(), strict=False):
            epoch, _ = self._start.position_of(step, self._size, self._batch_size)
            yield self._request(draws, plan, step, epoch)

    def prepare_commit(self, is_taken: bool) -> None:
        self.slot_states.prepare_commit(self._visits(self._context.comm.rank), is_taken)

    def commit(self) -> None:
        self.slot_states.commit()
        self._cursor.advance()

    def state_dict(self) -> dict[str, Any]:
        cursor = self._cursor
        slots = {"layout": self._layout, "slots": cursor.slots, "next_visit": cursor.next_visit}
        return super().state_dict() | slots | {"carried": self.slot_states.stored()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored.get("layout") == self._layout:
            slots = [Slot(*slot) for slot in stored["slots"]]
            self._cursor.place(slots, stored["next_visit"], self._batch_size)
            ranks = range(self._plan.world_size)
            self.slot_states.load(stored["carried"], list(map(self._visits, ranks)))
        elif stored:
            self._cursor.place([], stored.get("next_visit", 0), self._batch_size)
            self._announce(
                "changed",
                "The frames are grouped into other sequences than in the checkpoint, so each slot "
                "begins a new sequence, with no carried state.",
            )

    def _visits(self, rank: int) -> list[int]:
        return [self._cursor.slots[slot].visit for slot in self._plan.slots_of(rank)]
