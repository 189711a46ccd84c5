"""Say how to go on from a run, in a new folder, with `train.continue_from`. No torch."""

import os
from pathlib import Path
from typing import Any

from robusttrain.config.loading import run_dir_of
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError
from robusttrain.rundir import commands
from robusttrain.rundir.files import checkpoint_steps, read_json, read_lines

# With one of these changed, the old optimizer or the old weights are not what the user wants.
_NEED_A_NEW_START = ("optim.name", "train.init_from", "data.overfit_samples")


def advice(config: Config, run: str, changed: list[str], has_new_data: bool = False) -> str:
    """For a `fit` that cannot resume `run`, since the keys `changed`, or the data, have changed."""
    new: dict[str, Any] = {"run.dir": commands.free_name(run)}
    step = max(checkpoint_steps(Path(run, "checkpoints")), default=0)
    has_other_source = "train.continue_from" in changed and config.train.continue_from
    if has_other_source or not step or any(k in changed for k in _NEED_A_NEW_START):
        return f"For a new run, {commands.fit_again(config, new)}"
    settings = {**_longer(config, run, step, has_new_data), "train.continue_from": run, **new}
    plan = f"To go on from step {step} in a new folder, with the optimizer's state"
    return f"{plan}, {commands.fit_again(config, settings)}"


def require_another_folder(config: Config) -> None:
    run, source = run_dir_of(config), config.train.continue_from
    before = read_json(Path(run, "run.json")).get("experiment")
    if not source or (isinstance(before, dict) and before.get("train.continue_from") == source):
        return  # the run may since have been moved to the place of the one that it came from
    own, other = Path(run).resolve(), Path(source).expanduser().resolve()
    if own.is_relative_to(other) or (other.is_file() and own == other.parent.parent):
        free = commands.free_name(source if other.is_dir() else run)
        raise ConfigError(
            f"train.continue_from is '{source}', and run.dir is '{run}'. The old run is never "
            "changed, so the new one needs a folder of its own. To give it one, "
            + commands.fit_again(config, {"run.dir": free})
        )


def _longer(config: Config, run: str, step: int, has_new_data: bool) -> dict[str, int]:
    """Twice the length that the run has reached, if the config's would leave nothing to train."""
    train = config.train
    if train.steps:
        return {"train.steps": 2 * step} if train.steps <= step else {}
    rows = [row for row in read_lines(Path(run, "metrics.jsonl")) if "epoch" in row]
    ends_epoch = has_new_data or os.path.exists(os.path.join(run, "model.safetensors"))
    epochs = (rows[-1]["epoch"] if rows else 0) + ends_epoch
    return {"train.epochs": 2 * epochs} if (train.epochs or 0) <= epochs else {}
