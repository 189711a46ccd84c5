"""The one exchange before each step: counts, stop requests and exhausted streams."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from robusttrain.distributed.communicator import Communicator
from robusttrain.watch.outcome import StopReason

_NAME = "the agreement before the step"
_REASONS = [reason for reason in StopReason if reason]


@dataclass(slots=True)
class Agreement:
    counts: Mapping[str, float]
    stop: int = StopReason.NONE
    exhausted: bool = False
    save: bool = False
    bad_samples: int = 0
    refrozen: bool = False  # parameters were frozen or thawed since the last step
    ends: bool = False  # the user's code has called request_stop


class AgreementReducer:
    """Sums the ranks' values in one all-reduce, whose size does not depend on the world size."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.names: list[str] = []  # the same on all ranks, so the shapes always match

    def agree(self, own: Agreement) -> Agreement:
        if self.comm.world_size == 1:
            return own
        has_new_names = any(name not in self.names for name in own.counts)
        numbers = [has_new_names, own.exhausted, own.save, own.bad_samples, own.refrozen]
        numbers += [own.ends]
        numbers += [own.stop == reason for reason in _REASONS]
        counts = [own.counts.get(name, 0) for name in self.names]
        tensor = torch.tensor([*numbers, *counts], dtype=torch.float64, device="cpu")
        self.comm.all_reduce(tensor, _NAME)
        any_new_names, exhausted, save, bad_samples, refrozen, ends, *rest = tensor.tolist()
        if any_new_names:
            offered = self.comm.all_gather_object(list(own.counts), _NAME)
            self.names = sorted({*self.names, *(name for names in offered for name in names)})
            return self.agree(own)
        stops = [reason for reason, votes in zip(_REASONS, rest, strict=False) if votes]
        return Agreement(
            dict(zip(self.names, rest[len(_REASONS) :], strict=True)),
            max(stops, default=StopReason.NONE),
            bool(exhausted),
            bool(save),
            int(bad_samples),
            bool(refrozen),
            bool(ends),
        )
