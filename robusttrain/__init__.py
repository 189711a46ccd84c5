"""PyTorch DDP training that never hangs in silence and loses no work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robusttrain.errors import ConfigError, DataError, TrainingFailed, TrainingStopped

if TYPE_CHECKING:
    from robusttrain.config.loading import load_config
    from robusttrain.data.sequences import Sequences
    from robusttrain.engine.callback import Callback
    from robusttrain.engine.losses import Logged, Summed
    from robusttrain.trainer import Trainer

__version__ = "0.1.0"
__all__ = ["Callback", "Logged", "Sequences", "Summed", "Trainer", "load_config"]
__all__ += ["ConfigError", "DataError", "TrainingFailed", "TrainingStopped"]

# Loaded on first use, so that the launcher, `--help` and `status` never import torch.
_HOMES = {
    "load_config": "robusttrain.config.loading",
    "Callback": "robusttrain.engine.callback",
    "Logged": "robusttrain.engine.losses",
    "Sequences": "robusttrain.data.sequences",
    "Summed": "robusttrain.engine.losses",
    "Trainer": "robusttrain.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robusttrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
