"""Which metric is monitored, and whether lower or higher is better."""

import re

from robusttrain.config.schema import EvalConfig
from robusttrain.errors import ConfigError

# Whole words only: `terrain` and `cherry` are classes, not errors.
_LOWER_IS_BETTER = re.compile(
    r"((log|val)?loss(es)?|err(or)?s?|[nr]?mse|n?rmsd?e?|r?msle|n?mae|s?mape|mase|nll|b?ce|l[12]"
    r"|[cwtpde]er|[fk]id|fvd|a?epe|ppl|bp[bcd]|a?hd|hausdorff|as?sd|m?asd|msd|dist(ance)?|chamfer"
    r"|emd|lpips|niqe|brisque|[em]ce|brier|crps|kld?|divergence|fpr|fnr|nme|n?mpjpe|(min)?[af]de"
    r"|(abs|sq)rel|silog|cost|regret|latency|xent|crossentropy)\d*|perplexity"
)
_HIGHER_IS_BETTER = re.compile(
    r"(m?iou|m?a[pr]|acc(uracy)?|m?dice|dsc|nsd|jaccard|f[12]|fscore|precision|recall|au(ro|pr)?c"
    r"|sensitivity|specificity|psnr|m?s?ssim|snr|top|bleu|rouge|kappa|mcc|pq|pck|ndcg|mrr|reward"
    r"|r2)\d*"
)


def monitored(config: EvalConfig, metrics: dict[str, float]) -> str:
    name = f"val/{config.monitor.removeprefix('val/')}" if config.monitor else next(iter(metrics))
    if name not in metrics:
        raise ConfigError(
            f"eval.monitor is '{config.monitor}', which the evaluation does not give. "
            f"Set it to one of: {', '.join(list(metrics)[:20])}."
        )
    return name


def is_lower_better(config: EvalConfig, name: str) -> bool:
    return (known_mode(name) if config.mode == "auto" else config.mode) == "min"


def known_mode(name: str) -> str | None:
    for part in name.split("/"):  # the first match decides: in `iou/error`, `error` is a class
        words = re.findall(r"[a-z]+\d*", re.sub(r"(?=Loss|Err|Dist)", " ", part).lower())
        modes = [_mode_of(word) for word in words]
        if any(re.search("loss|err", w) and mode for w, mode in zip(words, modes, strict=True)):
            return "min"  # as in `dice_loss`
        if mode := next(filter(None, modes), None):
            return mode
    return None


def _mode_of(word: str) -> str | None:
    return (
        "min"
        if _LOWER_IS_BETTER.fullmatch(word)
        else "max"
        if _HIGHER_IS_BETTER.fullmatch(word)
        else None
    )


def describe(config: EvalConfig, name: str) -> str:
    way = "lowest" if is_lower_better(config, name) else "highest"
    if config.mode != "auto":
        return f"the {way} {name}, as eval.mode says"
    if known_mode(name):
        return f"the {way} {name}, by its name"
    return f"the {way} {name}, which is a guess; if lower is better, set eval.mode=min"
