"""Several optimizers over separate parameters, which the engine steps and saves as one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch.optim import Optimizer

from robusttrain.errors import ConfigError
from robusttrain.wording import counted


class Optimizers(Optimizer):
    """An optimizer with the groups of all. It is also read as the list or dict that it was given.

    It owns nothing, so `Optimizer.__init__` is not called.
    """

    def __init__(self, given: Sequence[Optimizer] | Mapping[Any, Optimizer]) -> None:
        self._given = given
        self.named = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
        first, *others = self.values()
        self.defaults = {
            key: value
            for key, value in first.defaults.items()
            if all(key in other.defaults for other in others)
        }

    def __getitem__(self, key: Any) -> Any:
        return self._given[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __getstate__(self) -> dict[str, Any]:
        return {"given": self._given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizers.__init__(self, state["given"])

    def keys(self) -> list[Any]:
        return list(self.named)

    def items(self) -> list[tuple[Any, Optimizer]]:
        return list(self.named.items())

    def values(self) -> list[Optimizer]:
        return list(self.named.values())

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for one in self.values() for group in one.param_groups]

    @property
    def state(self) -> Mapping[Any, Any]:  # type: ignore[override]
        return MappingProxyType({k: v for one in self.values() for k, v in one.state.items()})

    def step(self) -> None:  # type: ignore[override]
        for one in self.values():
            one.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for one in self.values():
            one.zero_grad(set_to_none)

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> Any:
        return self.values()[0].register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> Any:
        return self.values()[-1].register_step_post_hook(hook)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError(
            "There are several optimizers, so say which one gets the new group: "
            f"optimizer[{next(iter(self.named))!r}].add_param_group(...)."
        )

    def state_dict(self) -> dict[str, Any]:
        """In torch's format, with the parameters numbered through. "members" holds the rest."""
        joined: dict[str, Any] = {"state": {}, "param_groups": [], "members": []}
        first = 0
        for one in self.values():
            own = dict(one.state_dict())
            state, groups = own.pop("state"), own.pop("param_groups")
            joined["state"] |= {k + first: v for k, v in state.items() if isinstance(k, int)}
            joined["param_groups"] += _renumbered(groups, first)
            own["state"] = {k: v for k, v in state.items() if not isinstance(k, int)}
            joined["members"].append((len(groups), own))
            first += sum(len(group["params"]) for group in groups)
        return joined

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (count := len(state_dict.get("members", [None]))) != len(self):
            raise ValueError(f"it has {counted(count, 'optimizer')}, and the code {len(self)}")
        rest, first = state_dict["param_groups"], 0
        stored = state_dict.get("members") or [(len(rest), {"state": {}})]
        for one, (size, own) in zip(self.values(), stored, strict=True):
            groups, rest = _renumbered(rest[:size], -first), rest[size:]
            numbers = range(first, first + sum(len(group["params"]) for group in groups))
            state = {k - first: v for k, v in state_dict["state"].items() if k in numbers}
            one.load_state_dict({**own, "state": state | own["state"], "param_groups": groups})
            first = numbers.stop


def members(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.values() if isinstance(optimizer, Optimizers) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def containers_of(optimizer: Optimizer) -> dict[str, Any]:
    """The lists and dicts that the user's code may keep hold of, by a path that never changes."""
    found: dict[str, Any] = {}
    for number, one in enumerate(members(optimizer)):
        path = f"optimizer[{number}]"
        found |= {f"{path}.param_groups": one.param_groups, f"{path}.state": one.state}
        found |= {f"{path}.param_groups[{n}]": group for n, group in enumerate(one.param_groups)}
    return found


def load_in_place(optimizer: Optimizer, stored: dict[str, Any]) -> None:
    """torch makes new groups, so a hook that had kept one would then change it to no effect."""
    # A wrapper with its own way to load may share the new groups with the optimizer inside it.
    plain = [o for o in members(optimizer) if type(o).load_state_dict is Optimizer.load_state_dict]
    before = [(one, one.param_groups, one.state) for one in plain]
    optimizer.load_state_dict(stored)
    for one, groups, state in before:
        refill(state, one.state)
        for old, new in zip(groups, one.param_groups, strict=True):
            refill(old, new)
        vars(one).update(param_groups=groups, state=state)


def refill(target: dict[Any, Any], content: Mapping[Any, Any]) -> None:
    if target is not content:
        target.clear()
        target.update(content)


def learning_rates(optimizer: Optimizer) -> dict[str, Any]:
    """For the log: `lr` is the first group's, and `lr/NAME` that of each of several optimizers."""
    several = optimizer.items() if isinstance(optimizer, Optimizers) else []
    named = {"lr": optimizer, **{f"lr/{name}": one for name, one in several}}
    return {name: one.param_groups[0]["lr"] for name, one in named.items()}


def _renumbered(groups: list[dict[str, Any]], by: int) -> list[dict[str, Any]]:
    return [{**group, "params": [number + by for number in group["params"]]} for group in groups]
