"""The config's sections, keys, defaults and bounds. docs/config.md explains each key.

Sections have slots, so that assigning to a mistyped key in Python raises.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


def bounded(default: Any, **bounds: float) -> Any:
    """A field with any of the bounds `min`, `max`, `above` and `below`."""
    return field(default=default, metadata=bounds)


@dataclass(slots=True)
class RunConfig:
    dir: str | None = None
    seed: int = bounded(0, min=0, below=2**63)
    devices: int | Literal["auto"] = bounded("auto", min=1, max=64)
    max_restarts: int = bounded(10, min=0)


@dataclass(slots=True)
class TrainConfig:
    steps: int | None = bounded(None, min=1)
    epochs: int | None = bounded(None, min=1)
    batch_size: int | None = bounded(None, min=1)
    batch_size_per_device: int | None = bounded(None, min=1)
    micro_batch_size: int | None = bounded(None, min=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    sync_bn: bool = True
    sync_bn_exclude: list[str] = field(default_factory=list)
    freeze: dict[str, int | None] = field(default_factory=dict, metadata={"min": 0})
    init_from: str | None = None
    channels_last: bool = False
    compile: bool = False
    deterministic: bool = False
    continue_from: str | None = None


@dataclass(slots=True)
class OptimConfig:
    name: Literal["adamw", "sgd"] = "adamw"
    lr: float = bounded(1e-3, min=0)
    lr_scaling: Literal["auto", "linear", "sqrt", "none"] = "auto"
    lr_multipliers: dict[str, float] = field(default_factory=dict, metadata={"min": 0})
    weight_decay: float = bounded(1e-4, min=0)
    momentum: float = bounded(0.9, min=0, below=1)
    nesterov: bool = False
    betas: tuple[float, float] = bounded((0.9, 0.999), min=0, below=1)
    schedule: Literal["cosine", "poly", "step", "constant"] = "cosine"
    warmup_steps: int | Literal["auto"] = bounded("auto", min=0)
    final_lr_ratio: float = bounded(0.0, min=0, max=1)
    poly_power: float = bounded(0.9, above=0)
    step_milestones: list[float] = field(
        default_factory=lambda: [0.67, 0.89], metadata={"above": 0, "below": 1}
    )
    step_gamma: float = bounded(0.1, above=0, max=1)
    clip_norm: float | None = bounded(None, above=0)
    ema_decay: float | None = bounded(None, above=0, below=1)


@dataclass(slots=True)
class DataConfig:
    workers: int | Literal["auto"] = bounded("auto", min=0, max=256)
    shuffle: bool = True
    overfit_samples: int | None = bounded(None, min=1)


@dataclass(slots=True)
class EvalConfig:
    every_steps: int | None = bounded(None, min=1)
    every_epochs: int | None = bounded(None, min=1)
    batch_size: int | None = bounded(None, min=1)
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"
    patience: int | None = bounded(None, min=1)
    weights: str | None = None
    split: str = "val"


@dataclass(slots=True)
class CheckpointConfig:
    every_steps: int | None = bounded(None, min=1)
    every_seconds: float = bounded(300.0, above=0)
    keep: int = bounded(3, min=1)


@dataclass(slots=True)
class LogConfig:
    every_steps: int = bounded(10, min=1)
    tensorboard: bool = True
    report: bool = True
    mlflow: str | None = None
    wandb: str | None = None


@dataclass(slots=True)
class GuardsConfig:
    hang_timeout: float = bounded(300.0, above=0)
    startup_timeout: float | None = bounded(None, above=0)
    eval_timeout: float | None = bounded(None, above=0)
    save_timeout: float | None = bounded(None, above=0)
    max_skipped_steps: int = bounded(5, min=0)
    spike_factor: float | None = bounded(25.0, above=1)
    max_spikes: int = bounded(5, min=0)
    divergence: bool = True
    on_out_of_memory: Literal["shrink", "stop"] = "shrink"
    max_bad_samples: int | None = bounded(None, min=0)
    memory_limit_gb: float | None = bounded(None, above=0)


@dataclass(frozen=True)
class Origin:
    """Where a value was written, and its text, so that `1.10` in a `str` field stays "1.10"."""

    place: str
    text: str | None = None


@dataclass(slots=True)
class Source:
    """Where a config and each of its values came from."""

    name: str = "config"
    folder: str | None = None
    origins: dict[str, Origin] = field(default_factory=dict)
    from_environment: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # with `extends`: where the trainer may be


@dataclass(slots=True)
class Config:
    trainer: str | None = None
    options: Any = field(default_factory=dict)
    run: RunConfig = field(default_factory=RunConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    guards: GuardsConfig = field(default_factory=GuardsConfig)
    source: Source = field(default_factory=Source, init=False, repr=False, compare=False)


DEFAULT_EPOCHS = 1
DEFAULT_BATCH_SIZE = 16
