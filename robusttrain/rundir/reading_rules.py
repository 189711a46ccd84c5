"""The version of the rules by which a run's dataset folders are read.

A run keeps its images, classes and split, whatever a later release makes of the folder. Users' code
calls the readers without the run, so they ask here for that of the process's current trainer.
"""

from pathlib import Path

from robusttrain.config.schema import Config
from robusttrain.rundir.files import read_json

KEY, LATEST = "reading_rules", 2  # in run.json; runs of version 1 have no such key
_followed: list[Config] = []


def follow(config: Config | None) -> None:
    _followed[:] = [config] if config else []


def current() -> int:
    return of_config(_followed[0]) if _followed else LATEST


def of_config(config: Config) -> int:
    """Those of the run whose work is resumed, continued or scored."""
    for place in filter(None, (config.run.dir, config.train.continue_from, config.eval.weights)):
        path = Path(place).expanduser()
        folders = [path] if not path.suffix or path.is_dir() else path.parents[:2]
        for folder in folders:
            has_work = any(folder.glob("*.safetensors")) or any(folder.glob("checkpoints/step-*"))
            if has_work and "experiment" in (record := read_json(folder / "run.json")):
                return record.get(KEY, 1)
    return LATEST
