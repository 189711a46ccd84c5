"""The version of the rules by which a run's dataset folders are read.

A run keeps its images, classes and split, whatever a later release makes of the folder. Users' code
calls the readers without the run, so they ask here for that of the process's current trainer.
"""

from pathlib import Path

from robusttrain.config.schema import Config
from robusttrain.rundir.experiment import changed_keys, is_experiment
from robusttrain.rundir.files import read_json

KEY, LATEST = "reading_rules", 2  # in run.json; runs of version 1 have no such key
_followed: list[Config] = []


def follow(config: Config | None) -> None:
    _followed[:] = [config] if config else []


def current() -> int:
    return of_config(_followed[0]) if _followed else LATEST


def of_config(config: Config) -> int:
    """Those of the run that is resumed; or that is continued or scored, on its own data."""
    others = [Path(x).expanduser() for x in (config.train.continue_from, config.eval.weights) if x]
    runs = [
        folder for path in others for folder in (path.parents[:2] if path.is_file() else [path])
    ]
    for folder in [Path(config.run.dir or "").expanduser(), *runs]:
        has_work = any(folder.glob("*.safetensors")) or any(folder.glob("checkpoints/step-*"))
        record = read_json(folder / "run.json") if has_work else {}
        if is_experiment(stored := record.get("experiment", {})):
            changed = changed_keys(stored, config) if folder in runs else {}
            return (
                LATEST if {"options.data", "options.val_data"} & {*changed} else record.get(KEY, 1)
            )
    return LATEST
