"""What the ranks agree on before each step: the global counts, and whether to stop or save."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from robusttrain.data.reading import StepBatches
from robusttrain.distributed.agreement import Agreement, AgreementReducer
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import require_same_freezing
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.losses import SAMPLES, checked_counts
from robusttrain.errors import StopRequested
from robusttrain.process.signals import console_stop_reason
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import Flag
from robusttrain.watch.heartbeat import Phase


@dataclass
class PreStep:
    _trainer: BaseTrainer
    _comm: Communicator
    _model: nn.Module
    _reducer: GradientReducer | None
    _wants_checkpoint: Callable[[], bool]

    def __post_init__(self) -> None:
        self._agreements = AgreementReducer(self._comm)

    def agree(self, fetched: StepBatches, wants_to_end: Callable[[], bool]) -> Agreement:
        heartbeat.current().enter(Phase.COMPUTING)
        own = Agreement(
            counts=self._counts(fetched),
            stop=self._comm.control.flags[Flag.STOP] or console_stop_reason(),
            exhausted=not fetched.batches,
            save=self._wants_checkpoint(),
            bad_samples=sum(not sample.recovered for sample in fetched.bad),
            refrozen=self._reducer is not None and self._reducer.freezing_has_changed(),
            ends=wants_to_end(),
        )
        agreement = self._agreements.agree(own)
        if agreement.stop:
            raise StopRequested(agreement.stop)
        if agreement.refrozen:
            require_same_freezing(self._comm, self._model)
        return agreement

    def _counts(self, fetched: StepBatches) -> dict[str, float]:
        counts: dict[str, float] = {}
        for batch in itertools.compress(fetched.batches, fetched.indices):
            for name, count in checked_counts(self._trainer.count_items(batch)).items():
                counts[name] = counts.get(name, 0.0) + count
        return counts | {SAMPLES: len(fetched.all_indices)}
