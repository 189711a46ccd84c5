"""When to evaluate, which weights are the best, and when to stop early."""

import math
import re

from robusttrain.config.schema import EvalConfig
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError

_DEFAULT_EVALUATIONS = 10
_LOWER_IS_BETTER = re.compile(
    r"loss|err|(?<![a-z])(r?mse|mae|mape|nll|ce|bce|l1|l2|[cw]er|fid|epe|ppl|perplexity)(?![a-z])"
)


def epochs_between_evaluations(config: EvalConfig, total_epochs: float | None) -> int | None:
    if config.every_steps or config.every_epochs:
        return config.every_epochs
    if config.patience or total_epochs is None:
        return 1
    return math.ceil(total_epochs / _DEFAULT_EVALUATIONS)


def monitored(config: EvalConfig, metrics: dict[str, float]) -> str:
    name = f"val/{config.monitor.removeprefix('val/')}" if config.monitor else next(iter(metrics))
    if name not in metrics:
        raise ConfigError(
            f"eval.monitor is '{config.monitor}', which the evaluation does not give. "
            f"Set it to one of: {', '.join(list(metrics)[:20])}."
        )
    return name


def is_new_best(config: EvalConfig, progress: Progress, metrics: dict[str, float]) -> bool:
    name = monitored(config, metrics)
    value, best = metrics[name], progress.best
    if best is None or not math.isfinite(value):
        return math.isfinite(value)
    by_name = config.mode == "auto" and _LOWER_IS_BETTER.search(name.lower())
    return value < best if config.mode == "min" or by_name else value > best
