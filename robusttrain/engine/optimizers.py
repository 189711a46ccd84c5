"""Build the trainer's optimizer, or its several ones, and check what they train."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError
from robusttrain.optim.defaults import lr_scaling
from robusttrain.optim.several import Optimizers, members, parameters_of
from robusttrain.wording import listed


def build_optimizer(trainer: BaseTrainer, model: nn.Module, ranks: int) -> tuple[Optimizer, str]:
    """With its learning rate scaled for the `ranks` of the first start, and a note that says so."""
    optimizer = _as_one(trainer.build_optimizer(model))
    names = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for parameter in parameters_of(optimizer)):
        raise ConfigError(
            "The optimizer has parameters that are not the model's, so they would be neither "
            "synchronised nor saved. Make their module a part of what build_model returns."
        )
    if isinstance(optimizer, Optimizers):
        _require_separate(optimizer, names)
    scalings = []
    for one in members(optimizer):
        rule, factor = lr_scaling(trainer.config.optim, one, ranks)
        if trainer.config.train.batch_size_per_device and factor != 1:
            scalings.append(f"{factor:.3g}: {rule}")
            for group in one.param_groups:
                group["lr"] = group["lr"] * factor
    note = f" (scaled by {' and by '.join(dict.fromkeys(scalings))}, for {ranks} ranks)"
    return optimizer, note if scalings else ""


def _as_one(built: Any) -> Optimizer:
    if isinstance(built, Optimizer):
        return built
    kind = type(built).__name__
    if isinstance(built, list | tuple | Mapping) and built:
        parts = built.values() if isinstance(built, Mapping) else built
        if not (others := [part for part in parts if not isinstance(part, Optimizer)]):
            return Optimizers(built)
        kind = f"a {kind} that holds a {type(others[0]).__name__}"
    raise ConfigError(
        f"build_optimizer returned {kind}. Return one torch optimizer, or a list or a dict of "
        "them. Schedulers come from build_scheduler."
    )


def _require_separate(optimizers: Optimizers, names: Mapping[Any, str]) -> None:
    owners: dict[nn.Parameter, Any] = {}
    for key, one in optimizers.items():
        if shared := [parameter for parameter in parameters_of(one) if parameter in owners]:
            raise ConfigError(
                f"build_optimizer gives {listed([names[p] for p in shared], 4)} to both optimizer "
                f"{owners[shared[0]]!r} and optimizer {key!r}, which would each update it in every "
                "step. Give each parameter to one optimizer."
            )
        owners |= dict.fromkeys(parameters_of(one), key)
