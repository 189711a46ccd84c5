"""Describe a trainer so that a new process can rebuild it. No torch until then."""

import copy
import inspect
import multiprocessing.spawn
import operator
import os
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

from robusttrain.config.binding import refuse
from robusttrain.config.loading import plain
from robusttrain.config.locate import import_named
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError
from robusttrain.process.fork_server import script_of
from robusttrain.process.rank_info import RankInfo
from robusttrain.watch.control_dir import ControlDir

_INSIDE_A_RANK = "ROBUSTTRAIN_LOADING_SCRIPT"


@dataclass
class Job:
    """A command, a config, and the trainer's class unless the config names it."""

    command: str
    config: Config
    pickled_class: bytes | None = None  # for a class that cannot be imported
    script: dict[str, Any] = field(default_factory=dict)  # for one defined in the running script


@dataclass(frozen=True)
class Assignment:
    """What the supervisor sends to a rank when it starts."""

    job: Job
    rank_info: RankInfo
    control: ControlDir
    environment: dict[str, str]
    is_restart: bool


def refuse_launch_during_import() -> None:
    if os.environ.get(_INSIDE_A_RANK):
        raise ConfigError(
            "Each rank imports your script, which then calls fit() or evaluate() again. Put that "
            'call under `if __name__ == "__main__":`.'
        )


def job_for(trainer_class: type, config: Config, command: str) -> Job:
    import cloudpickle

    config = copy.copy(config)
    config.options = plain(config.options)
    try:
        inspect.signature(trainer_class).bind(config)
    except TypeError:
        raise ConfigError(
            f"Each rank rebuilds the trainer as {trainer_class.__name__}(config), so __init__ can "
            "take nothing else. Move its other arguments into Options."
        ) from None
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", "")
    is_top_level = "<" not in trainer_class.__qualname__
    if trainer_class.__module__ == "__main__" and is_top_level and os.path.isfile(file or ""):
        script = script_of(main) | {"class": trainer_class.__qualname__}
        return Job(command, config, script=script)
    try:
        return Job(command, config, cloudpickle.dumps(trainer_class))
    except Exception as error:
        raise ConfigError(
            f"{trainer_class.__name__} cannot be sent to other processes ({error}). Define it in "
            "a .py file and import it, or set run.devices=1."
        ) from None


def import_trainer(config: Config) -> Any:
    """Import the class that `config.trainer` names, and with it torch."""
    found = import_named(config)  # first, as the user's module may set variables that torch reads
    from robusttrain.engine.base_trainer import BaseTrainer

    if not (isinstance(found, type) and issubclass(found, BaseTrainer)):
        name = str(config.trainer).rpartition(":")[2]
        problem = f"names {name}, which is not a Trainer. Derive it from robusttrain.Trainer."
        refuse(config.source, "trainer", problem)
    return found


def rebuild_trainer(job: Job) -> Any:
    if job.script:
        os.environ[_INSIDE_A_RANK] = "1"
        multiprocessing.spawn.prepare(job.script)
        del os.environ[_INSIDE_A_RANK]
        try:
            trainer_class = operator.attrgetter(job.script["class"])(sys.modules["__main__"])
        except AttributeError:
            raise ConfigError(
                f"The ranks cannot find {job.script['class']} in your script. Define it at the top "
                'level, outside `if __name__ == "__main__":`.'
            ) from None
    elif job.pickled_class:
        trainer_class = pickle.loads(job.pickled_class)
    else:
        trainer_class = import_trainer(job.config)
    return trainer_class(job.config)
