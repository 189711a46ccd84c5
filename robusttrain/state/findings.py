"""Name the state that cannot be saved, or that makes the ranks differ, with its fix."""

import io
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from robusttrain.state.attributes import Unsaved, name_of
from robusttrain.state.roster import PREFIX
from robusttrain.state.tracker import Key
from robusttrain.wording import listed

Findings = dict[str, str]  # a name, and the message that it gets once in a run

_SAVE_IT = "Return its state from on_save_state, and put it back in on_load_state."
_STEP_IT = " If it trains a part of the model, return it from build_optimizer with the first."
_REPORTERS: tuple[str, ...] = (
    "matplotlib",
    "PIL",
    "tqdm",
    "rich",
    "wandb",
    "mlflow",
    "tensorboard",
)
_REPORTERS += ("torch.cuda", "torch.profiler", "torch.utils.hooks", "torch.utils.tensorboard")


def kept_on_the_side(
    objects: Mapping[str, Any], is_watched: Callable[[Any], bool], saved_by_user: set[str]
) -> Findings:
    """Objects whose state is out of reach: a second optimizer, a scaler, an iterator."""
    findings = {}
    for path, value in objects.items():
        words = set(path.replace("[", ".").split("."))
        is_users = path.startswith(("self.", "model.", "+self.", PREFIX, f"+{PREFIX}"))
        if is_users and not words & saved_by_user:
            name, kind = path.replace("+", ""), type(value).__name__
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                findings[name] = (
                    f"{name} is an iterator, whose place cannot be saved: after a restart it "
                    "begins again. Choose its items by self.step, or move them into the dataset."
                )
            elif hasattr(type(value), "load_state_dict") and not is_watched(value):
                what = "a second optimizer" if isinstance(value, Optimizer) else f"a {kind}"
                findings[name] = (
                    f"{name} is {what}, which checkpoints do not hold: after a restart it begins "
                    f"again. {_SAVE_IT}{_STEP_IT * isinstance(value, Optimizer)}"
                )
    return findings


def not_saved(unsaved: Unsaved, where: str) -> Findings:
    part, name = unsaved.part, name_of(unsaved.key)
    home = type(part).__module__
    is_standard = home.partition(".")[0] in sys.stdlib_module_names and home != "__main__"
    is_state = callable(part) or isinstance(part, Collection | Iterator | types.SimpleNamespace)
    if isinstance(part, io.IOBase) or home.startswith(_REPORTERS) or (is_standard and not is_state):
        return {}  # a file, a time or a figure, which no step reads
    if unsaved.key[0].startswith("+"):
        owner = name_of(unsaved.key).rsplit(".", 1)[0]
        what = f"{owner} was made during training, and has changed since"
        name = ".".join(owner.split(".")[:2])
    else:
        what = f"{name} is given a new {type(part).__name__} in {where}"
    return {
        name: f"{what}. A checkpoint cannot hold that, so a restart loses it. If later steps use "
        "it, make the object in build_model or on_epoch_start, and only change or choose it here."
    }


def structure_changed(where: str) -> Findings:
    return {
        "structure": f"{where} changes the model's layers or hooks, or the optimizer's groups. A "
        "restart cannot repeat that. Make the change in on_epoch_start, which it calls again."
    }


def trained_apart(keys: Iterable[Key], value: Callable[[Key], Any]) -> Findings:
    findings = {}
    for key in keys:
        if isinstance(value(key), nn.Parameter):
            name = ".".join(name_of(key).split(".")[:2])
            findings[name] = (
                f"Each rank trains its own {name}: it is not a part of the model, so its gradients "
                "are not summed, and the result depends on the number of ranks. Make it a part of "
                "what build_model returns, with its loss as a term, or set run.devices=1."
            )
    return findings


def too_large(keys: list[Key]) -> Findings:
    return {
        "large": f"Each rank has its own {names(keys)}, too large to copy to the others at every "
        "step. If a rank is lost, the run goes back to its last checkpoint: see "
        "checkpoint.every_seconds. If later steps do not read it, do not keep it."
    }


def written_in_steps(keys: list[Key]) -> Findings:
    return {
        "written": f"Steps write into {names(keys)}, which is too large to copy before each. After "
        "a fault in mid-step, the run goes back to its last checkpoint: see "
        "checkpoint.every_seconds. To have it copied anyway, return it from on_save_state."
    }


def left_out(keys: list[Key]) -> str:
    return (
        f"The checkpoint leaves out {names(keys)}, as an activation of an earlier step. If the "
        "next step reads it, this resume is not exact: keep it with .detach(), and it is saved."
    )


def made_differently(keys: list[Key]) -> str:
    return (
        f"A hook has made {names(keys)} again, but from other numbers, so this resume is "
        "not exact. Keep those numbers in an attribute, which the function then reads."
    )


def other_world_size(keys: list[Key], before: int, now: int) -> str:
    if before == 1:
        fate = f"Each of the {now} ranks starts from the one copy of {names(keys)}"
    else:
        fate = f"Each had its own {names(keys)}; rank r now gets that of rank r mod {before}"
    return (
        f"This run was saved on {before} rank{'s' * (before > 1)}, and goes on with {now}. {fate}. "
        f"If that state depends on a rank's batches, stop, and set run.devices={before}."
    )


def not_restored(keys: list[Key]) -> str:
    return (
        f"The checkpoint's {names(keys)} could not be restored, since the code no longer makes "
        "that object at this point. The run goes on with it as the code has built it."
    )


def names(keys: Iterable[Key]) -> str:
    return listed(list(dict.fromkeys(map(name_of, keys))), 4)
