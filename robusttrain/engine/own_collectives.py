"""The user's own collectives in evaluation, where ranks have unequal numbers of batches.

A padding batch would be counted by the other ranks' all-reduce, and by every metric. So none is
run. A criterion's all-reduce is answered locally, and any other collective is made among the ranks
that still have a batch.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from robusttrain.distributed.communicator import Communicator
from robusttrain.errors import ConfigError
from robusttrain.watch import stacks

_NAME = "the exchange of evaluation results"
# Methods of the process group: they are reached however a function was imported.
_GATHERS = ("allgather", "all_gather_single", "_allgather_base")
_OTHERS = ("allreduce_coalesced", "reduce", "gather", "gather_single", "scatter", "alltoall")
_METHODS = ("allreduce", "broadcast", "barrier", *_GATHERS, *_OTHERS)
_CRITERIA = ("compute_losses", "_call_impl")  # the second runs each module's forward


class OwnCollectives:
    def __init__(self, comm: Communicator, announce: Callable[[str, str], None]) -> None:
        self._comm, self._announce = comm, announce
        self._announced: set[str] = set()
        self.returns_totals = True  # False if eval_batch returns nothing, and keeps its own

    @contextlib.contextmanager
    def answered(self) -> Iterator[None]:
        """Around one rank's batches. At the end, it serves the ranks that have more of them."""
        if self._comm.world_size == 1:
            yield
            return
        with contextlib.ExitStack() as stack:
            for name in _METHODS:
                if real := vars(dist.ProcessGroup).get(name):
                    stack.callback(setattr, dist.ProcessGroup, name, real)
                    setattr(dist.ProcessGroup, name, self._replacement(name))
            yield
        while self._agree(is_scoring=False)[0]:
            self._comm.all_gather_object(None, _NAME)

    def _replacement(self, name: str) -> Callable[..., Any]:
        real, comm = getattr(dist.ProcessGroup, name), self._comm
        ours = comm.control_group, comm.gradient_group, comm.sync_bn_group

        def method(group: Any, *arguments: Any, **named: Any) -> Any:
            if any(group is one for one in ours) or group.size() != comm.world_size:
                return real(group, *arguments, **named)
            if name == "allreduce" and len(arguments) == 2 and _is_in_criterion():
                return self._reduce_alone(*arguments)
            scoring, all_return_totals = self._agree(is_scoring=True)
            if len(scoring) == comm.world_size:
                return real(group, *arguments, **named)
            return self._among(scoring, all_return_totals, name, arguments)

        return method

    def _agree(self, is_scoring: bool) -> tuple[list[int], bool]:
        """The ranks that wait in a collective. The others have scored all their batches."""
        states = self._comm.all_gather_object((is_scoring, self.returns_totals), _NAME)
        scoring = [rank for rank, state in enumerate(states) if state[0]]
        return scoring, all(state[1] for state in states)

    def _reduce_alone(self, tensors: list[torch.Tensor], options: Any) -> "_Finished":
        size = self._comm.world_size
        tensors[0].copy_(_reduced([tensors[0]] * size, options.reduceOp))
        self._say_once(
            0,
            "notice",
            "In evaluation, each rank answers the all_reduce {place} alone, as if all ranks had "
            "its batch. A count that is then divided by the number of ranks gives the losses of "
            f"one device. A sum that is not divided is {size} times the batch's own.",
        )
        return _Finished(tensors)

    def _among(
        self, scoring: list[int], all_return_totals: bool, name: str, arguments: Any
    ) -> "_Finished":
        """This rank's own value stands in for each rank that has no batch left."""
        tensors = _flat(arguments[name in _GATHERS]) if arguments and name != "barrier" else []
        own = tensors[0].detach().to("cpu", copy=True) if tensors else None
        sent = self._comm.all_gather_object(own, _NAME)
        values: list[Any] = [one if rank in scoring else own for rank, one in enumerate(sent)]
        if name == "allreduce":
            # Returned sums are added over the ranks again, so each must count once for every rank.
            parts = values if all_return_totals else [values[rank] for rank in scoring]
            tensors[0].copy_(_reduced(parts, arguments[1].reduceOp))
        elif name == "allgather":
            for output, value in zip(tensors := _flat(arguments[0]), values, strict=True):
                output.copy_(value)
        elif name in _GATHERS:
            (tensors := [arguments[0]])[0].copy_(torch.stack(values).view_as(arguments[0]))
        elif name == "broadcast" and arguments[1].rootRank in scoring:
            tensors[0].copy_(values[arguments[1].rootRank])
        elif name != "barrier":
            raise ConfigError(
                f"The {name} {_place()} needs every rank, but some have no validation batch left. "
                "Remove it: the trainer adds up and joins what eval_batch returns, over all ranks."
            )
        if name in _GATHERS or (name == "allreduce" and all_return_totals):
            self._say_once(
                scoring[0],
                "warning",
                "Some ranks have no validation batch left for the collective {place}, so each "
                "other rank's own value stands in for theirs. Ratios of all-reduced sums that "
                "eval_batch returns are exact. Whatever it gathers or keeps counts the last "
                "batches more than once. To be exact, remove the collective: the trainer adds up "
                "and joins what eval_batch returns, over all ranks.",
            )
        return _Finished(tensors)

    def _say_once(self, speaker: int, kind: str, message: str) -> None:
        if self._comm.rank == speaker and kind not in self._announced:
            self._announced.add(kind)
            self._announce(kind, message.format(place=_place()))


class _Finished:
    """Stands for the `Work` of a collective."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.tensors)
        return future


def _reduced(values: list[torch.Tensor], operation: Any) -> torch.Tensor:
    kinds = dist.ReduceOp
    pairwise = (
        (kinds.SUM, torch.add),
        (kinds.AVG, torch.add),
        (kinds.PRODUCT, torch.mul),
        (kinds.MIN, torch.minimum),
        (kinds.MAX, torch.maximum),
        (kinds.BAND, torch.bitwise_and),
        (kinds.BOR, torch.bitwise_or),
        (kinds.BXOR, torch.bitwise_xor),
    )
    for kind, combine in pairwise:
        if operation == kind:
            total: torch.Tensor = functools.reduce(combine, values)
            return total / len(values) if kind == kinds.AVG else total
    raise ConfigError(f"In evaluation, the all_reduce {_place()} must use a plain ReduceOp.")


def _flat(tensors: Any) -> list[torch.Tensor]:
    if isinstance(tensors, list):
        return [tensor for part in tensors for tensor in _flat(part)]
    return [tensors] if isinstance(tensors, torch.Tensor) else []


def _is_in_criterion() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name in _CRITERIA for frame, _ in frames)


def _place() -> str:
    return stacks.place(stacks.from_summary(traceback.extract_stack()))
