"""Which SyncBN layers a forward pass reached, and what to say when the ranks' lists differ.

The lists are compared on the host, once per micro-batch, so that no layer has to wait for its GPU.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NoReturn

from torch import Tensor

from robusttrain.distributed.communicator import Communicator
from robusttrain.errors import TrainingFailed
from robusttrain.watch import stacks
from robusttrain.watch.messages import SYNC_BN_FIX
from robusttrain.watch.stalls import SYNC_BN

_CHECK_SECONDS = 1.0
_DEEPEST_STACK = 64

# A call as other ranks see it: its layer, whether the backward pass needs it, and its stack's hash.
Summary = list[int]


@dataclass(slots=True)
class Call:
    layer: int
    has_backward: bool
    stack: list[tuple[CodeType, int]]
    handle: Tensor | None = None  # empty; its grad_fn is the layer's node in the graph

    @property
    def summary(self) -> Summary:
        return [self.layer, self.has_backward, hash(tuple(line for _, line in self.stack)) % 10**6]

    @property
    def place(self) -> str:
        frames = [stacks.Frame(code.co_filename, line, code.co_name) for code, line in self.stack]
        return stacks.places(frames)


class CallLog:
    def __init__(self, names: list[str], comm: Communicator, entry_place: str) -> None:
        self.names = names
        self.comm = comm
        self.entry_place = entry_place
        self.calls: list[Call] = []
        self.has_ended = False  # the forward pass is over, and this rank waits for the others
        self._root: FrameType | None = None
        self._passes = 0
        self._seen: object = None
        self._posted = 0
        if comm.world_size > 1:
            comm.monitor.repeat(self._look_for_deadlock, _CHECK_SECONDS)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """For one forward pass, and the comparison after it."""
        self.calls, self.has_ended = [], False
        self._passes += 1
        self._root = sys._getframe(2)
        try:
            yield
        finally:
            self._root, self.calls = None, []

    def note(self, layer: int, has_backward: bool) -> Call:
        call = Call(layer, has_backward, [])
        if self._root:  # activation checkpointing repeats calls in the backward pass
            frame: FrameType | None = sys._getframe(1)
            while frame and len(call.stack) < _DEEPEST_STACK:
                call.stack.append((frame.f_code, frame.f_lineno))
                frame = None if frame is self._root else frame.f_back
            self.calls.append(call)
        return call

    def end(self) -> int:
        """A number that is the same on ranks whose collectives have matched."""
        self.has_ended = True
        return hash(tuple((call.layer, call.has_backward) for call in self.calls))

    def report_mismatch(self) -> NoReturn:
        """On all ranks together."""
        own = [call.summary for call in self.calls], [call.place for call in self.calls]
        summaries, places = zip(
            *self.comm.all_gather_object(own, "the report of a mismatch"), strict=True
        )
        raise self._mismatch(dict(enumerate(summaries)), dict(enumerate(places)))

    def _look_for_deadlock(self) -> TrainingFailed | None:
        """A rank that calls an extra layer may block in it, and never reach the comparison.
        So a rank that has waited in the comparison for a while posts its list for the others."""
        number, calls, has_ended = self._passes, list(self.calls), self.has_ended
        before, self._seen = self._seen, (number, len(calls), has_ended)
        if not self._root or number != self._passes or before != self._seen:
            return None
        rank, store, key = self.comm.rank, self.comm.store, f"sync_bn/{number}"
        own = [call.summary for call in calls]
        if has_ended and self._posted != number:
            self._posted = number
            store.append(key, json.dumps([rank, own]) + "\n")
        posted = dict(map(json.loads, store.get(key).splitlines())) if store.check([key]) else {}
        if all(len(theirs) >= len(own) for theirs in posted.values()):
            return None
        return self._mismatch({**posted, rank: own}, {rank: [call.place for call in calls]})

    def _mismatch(
        self, lists: dict[int, list[Summary]], places: dict[int, list[str]]
    ) -> TrainingFailed:
        together = list(zip(*lists.values(), strict=False))
        parted = next(
            (at for at, calls in enumerate(together) if calls.count(calls[0]) < len(calls)),
            len(together),
        )
        rows = ""
        for rank, calls in sorted(lists.items()):
            rows += f"\n  rank {rank}  "
            if parted == len(calls):
                rows += f"never came: it finished its forward pass, {self.entry_place}"
                continue
            layer, has_backward, _ = call = calls[parted]
            went_on = any(call in other[parted + 1 :] for r, other in lists.items() if r != rank)
            went_on &= any(len(other) > len(calls) for other in lists.values())
            rows += "never came: it went on to" if went_on else "waits in"
            rows += f" {SYNC_BN} layer {self.names[layer]}"
            rows += "" if has_backward else " (its input needs no gradient)"
            rows += f", {(rank in places and places[rank][parted]) or self.entry_place}"
        return TrainingFailed(f"The ranks reached different BatchNorm layers.{rows}\n{SYNC_BN_FIX}")
