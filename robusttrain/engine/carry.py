"""The state that each slot of the batch carries along its sequence, from one step to the next."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from robusttrain.data.reading import StepBatches
from robusttrain.data.sampling import NO_VISIT
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.totals import lists_in
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.state import values
from robusttrain.state.records import SET, RankRecords, StateRecord, Updates, stored_for
from robusttrain.wording import counted

_KEY = ("carried", "")
_BYTES_EACH_STEP = 2**20  # that a rank sends to the others
_STEPS_BEFORE_DOUBT = 3
NEVER_CARRIED = (
    "The {split} set is Sequences, but {method} never calls self.carry(states). State that is kept "
    "in the model or in the trainer does not follow its sequence. Read it with self.carried(), and "
    "hand it on with self.carry()."
)

_current: contextvars.ContextVar[tuple["SlotStates", Sequence[int]] | None]
_current = contextvars.ContextVar("carry", default=None)


def carried() -> list[Any]:
    slots, visits = _serving("carried()")
    return [values.decode(slots.states.get(visit), {}, slots.device) for visit in visits]


def carry(states: Any) -> None:
    slots, visits = _serving("carry(states)")
    is_tensor = isinstance(states, torch.Tensor) and states.dim() > 0
    if not (is_tensor or isinstance(states, list)) or len(states) != len(visits):
        found = f"a {type(states).__name__}"
        found += f" of length {len(states)}" if is_tensor or isinstance(states, list) else ""
        raise ConfigError(
            f"self.carry was given {found}. It takes one state for each of the batch's "
            f"{len(visits)} samples: a list, or a tensor whose first dimension is the batch. For "
            "several such tensors, give list(zip(first, second))."
        )
    try:
        encoded = [values.encode(state, lambda _: None) for state in states]
    except values.Unsavable as error:
        raise ConfigError(
            f"self.carry was given a {type(error.args[0]).__name__}, which a checkpoint cannot "
            "hold without pickled code. Use tensors, arrays, numbers, text, lists and dicts."
        ) from None
    slots.written |= dict(zip(visits, encoded, strict=True))
    slots.was_used = True


def _serving(call: str) -> tuple["SlotStates", Sequence[int]]:
    if not (found := _current.get()):
        raise ConfigError(
            f"self.{call} works only in compute_losses and eval_batch, and only on frames. For "
            "this split, return robusttrain.Sequences(dataset, ids) from build_dataset, with no "
            "other dataset around it."
        )
    return found


class SlotStates:
    """By visit, so that a new sequence finds nothing, whatever became of its slot's last step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.states: dict[int, Any] = {}  # copies, which the user's code cannot change
        self.written: dict[int, Any] = {}  # in the step under way
        self.was_used = False

    @contextlib.contextmanager
    def serving(self, visits: Sequence[int]) -> Iterator[None]:
        """For one forward pass. A filler has no visit, and gets None."""
        token = _current.set((self, visits or [NO_VISIT]))
        try:
            yield
        finally:
            _current.reset(token)

    def following(self, visits: Sequence[int]) -> dict[int, Any]:
        """The states of `visits` once this step counts."""
        merged, self.written = self.states | self.written, {}
        return {visit: merged[visit] for visit in visits if visit in merged}


class ScoredSlotStates(SlotStates):
    """For evaluation, where sequences run side by side and their results come interleaved."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._visits: list[int] = []
        self._has_one_entry_a_frame = True

    def end_step(self, fetched: StepBatches, totals: Mapping[str, Any]) -> None:
        self.states = self.following(fetched.open_visits)
        self._visits += itertools.chain.from_iterable(fetched.visits)
        self._has_one_entry_a_frame &= all(
            len(one) == len(self._visits) for one in lists_in(totals)
        )

    def sort_by_sequence(self, totals: Mapping[str, Any]) -> None:
        """All lists or none: one may say how to cut another."""
        order = sorted(range(len(self._visits)), key=self._visits.__getitem__)
        for entries in lists_in(totals) if self._has_one_entry_a_frame else ():
            entries[:] = [entries[place] for place in order]


class SharedSlotStates(SlotStates):
    """For training: each rank has a copy of the others' states, so that it can save alone."""

    def __init__(self, comm: Communicator, announce: Callable[[str, str], None]) -> None:
        super().__init__(comm.device)
        self._comm, self._announce = comm, announce
        self._records = RankRecords(comm)
        self._staged: list[Updates] = []
        self._steps, self._has_warned_of_size = 0, False

    def prepare_commit(self, visits: Sequence[int], is_taken: bool) -> None:
        """On all ranks. After a skipped step, each slot goes on from its earlier state."""
        if not is_taken:
            self.written = {}
        following = self.following(visits)
        spoilt = [] if is_taken else [v for v, state in following.items() if _has_nan(state)]
        own = StateRecord(SET, [pair for pair in following.items() if pair[0] not in spoilt])
        self._staged, notes = self._records.exchange(
            {_KEY: own}, _BYTES_EACH_STEP, (len(spoilt), self.was_used)
        )
        self._steps += is_taken
        if count := sum(count for count, _ in notes):
            self._announce("warning", f"NaN in {counted(count, 'carried state')}: reset to None.")
        if is_taken and self._steps == _STEPS_BEFORE_DOUBT and not any(used for _, used in notes):
            self._announce("doubt", NEVER_CARRIED.format(split="training", method="compute_losses"))

    def commit(self) -> None:
        self._records.accept(self._staged)
        self.states = dict(self._records.own[_KEY][0].value)
        if not self._has_warned_of_size and self._records.incomplete():
            self._has_warned_of_size = True
            self._announce(
                "state",
                f"The carried states of a rank take more than {_BYTES_EACH_STEP >> 20} MiB, so "
                "they are not copied to the other ranks at each step. If a rank dies, the run goes "
                "back to its last checkpoint. To lose less, lower checkpoint.every_seconds.",
            )

    def gather(self) -> None:
        self._records.gather()

    def require_whole(self) -> None:
        if self._records.incomplete():
            raise TrainingFailed(
                "another rank has the only copy of its carried states. The run goes back to its "
                "last checkpoint."
            )

    def stored(self) -> list[Any]:
        return self._records.stored()

    def load(self, stored: list[Any], visits_by_rank: Sequence[Sequence[int]]) -> None:
        """The ranks that stored them may have been more, or fewer."""
        entries = (stored_for(stored, rank).get(_KEY) for rank in range(len(stored)))
        states = {visit: state for entry in entries if entry for visit, state in entry[0].value}
        self._staged = [
            {_KEY: StateRecord(SET, [(v, states[v]) for v in visits if v in states])}
            for visits in visits_by_rank
        ]
        self.commit()


def _has_nan(state: Any) -> bool:
    """Infinity may be meant, as the score of an empty place in a memory."""
    return any(bool((array != array).any()) for array in values.arrays_in(state))
