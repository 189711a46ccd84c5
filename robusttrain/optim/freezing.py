"""Keep modules frozen until an epoch."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from robusttrain.optim.module_names import modules_named


class Freezer:
    """A frozen module's parameters get no gradient, and its norms keep their statistics."""

    def __init__(self, model: nn.Module, until: dict[str, int | None]) -> None:
        self.parameters: dict[nn.Parameter, float] = {}
        self.norms: dict[nn.Module, float] = {}
        for name, epoch in until.items():
            thaw = float("inf") if epoch is None else epoch
            for path in modules_named(model, [name], "train.freeze"):
                module = model.get_submodule(path)
                for parameter in module.parameters():
                    if parameter.requires_grad:
                        self.parameters[parameter] = max(thaw, self.parameters.get(parameter, 0))
                for norm in module.modules():
                    if isinstance(norm, _NormBase) and norm.training:
                        self.norms[norm] = max(thaw, self.norms.get(norm, 0))

    def apply(self, epoch: int) -> None:
        for parameter, thaw in self.parameters.items():
            parameter.requires_grad_(epoch >= thaw)
        for norm, thaw in self.norms.items():
            norm.train(epoch >= thaw)
