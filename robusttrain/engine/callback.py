"""The class that users subclass for hooks which several trainers share."""

from collections.abc import Mapping
from typing import Any

from robusttrain.engine import subclass_checks


class Callback:
    """Return instances from `Trainer.build_callbacks`.

    The hooks are the trainer's, and get the trainer first. Each runs on every rank, after the
    trainer's own. Attributes that change are saved in checkpoints, as the trainer's are.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        subclass_checks.check_names(cls, Callback)

    def on_train_start(self, trainer: Any) -> None:
        """Before the first step. A resume calls it again; its effects count once."""

    def on_epoch_start(self, trainer: Any, epoch: int) -> None:
        """Before an epoch's first step. A resume may call it again; its effects count once."""

    def on_before_optimizer_step(self, trainer: Any) -> None:
        """It may change the gradients, which are the global batch's. Not for a skipped step."""

    def on_step_end(self, trainer: Any) -> None:
        """After each step, skipped ones included."""

    def on_eval_start(self, trainer: Any) -> None:
        """Before each evaluation."""

    def on_eval_end(self, trainer: Any, metrics: dict[str, float]) -> None:
        """After each evaluation, with its `val/` metrics."""

    def on_train_end(self, trainer: Any) -> None:
        """When the run has finished. The model is then written as the final weights."""

    def on_save_state(self, trainer: Any) -> Mapping[str, Any]:
        """Extra state for checkpoints: tensors and plain values. Each rank gets its own back."""
        return {}

    def on_load_state(self, trainer: Any, state: dict[str, Any]) -> None:
        """Restore what `on_save_state` returned."""


def defines(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)
