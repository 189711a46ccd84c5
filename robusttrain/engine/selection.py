"""When to evaluate, which weights are the best, and when to stop early."""

import math
import re

from robusttrain.config.schema import EvalConfig
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError

_DEFAULT_EVALUATIONS = 10
# Whole words only: `terrain` and `cherry` are classes, not errors.
_LOWER_IS_BETTER = re.compile(
    r"((log|val)?loss(es)?|err(or)?s?|r?mse|mae|mape|nll|b?ce|l[12]|[cw]er|fid|epe|ppl)\d*"
    r"|perplexity"
)
_HIGHER_IS_BETTER = re.compile(r"m?iou|m?a[pr]\d*|acc(uracy)?|dice|f1|precision|recall|auc")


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


def is_lower_better(config: EvalConfig, name: str) -> bool:
    if config.mode != "auto":
        return config.mode == "min"
    for part in name.split("/"):  # the first part that tells: in `iou/error`, a class follows
        words = re.findall(r"[a-z]+\d*", re.sub(r"(?=Loss|Err)", " ", part).lower())
        if any(map(_LOWER_IS_BETTER.fullmatch, words)):
            return True
        if any(map(_HIGHER_IS_BETTER.fullmatch, words)):
            return False
    return False


def is_new_best(config: EvalConfig, progress: Progress, metrics: dict[str, float]) -> bool:
    name = monitored(config, metrics)
    value, best = metrics[name], progress.best
    if best is None or not math.isfinite(value):
        return math.isfinite(value)
    return value < best if is_lower_better(config, name) else value > best
