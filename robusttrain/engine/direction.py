"""Which metric is monitored, and whether lower or higher is better."""

import itertools
import re
from collections.abc import Sequence

from robusttrain.config.schema import EvalConfig
from robusttrain.errors import ConfigError

# Whole words only: `terrain` and `cherry` are classes, not errors.
_COMMON_WORDS = {
    "min": r"(log|val)?loss(es)?|err(or)?s?|r?mse|mae|mape|nll|b?ce|l[12]|[cw]er|fid|epe|ppl"
    r"|perplexity",
    "max": r"m?iou|m?a[pr]|acc(uracy)?|dice|f1|precision|recall|auc|(a|m|pix)acc",
}
# These count only in a name that has none of the above: `acc_dist` is an accuracy.
_RARER_WORDS = {
    "max": r"mdice|dsc|nsd|jaccard|f2|fscore|au(ro|pr)c|sensitivity|specificity|tpr|p?snr|(ms)?ssim"
    r"|top|bleu|rouge|kappa|mcc|pq|pck|ndcg|mrr|reward|r2|correlation",
    "min": r"[am]?hd|hausdorff|m?as?sd|msd|dist(ance)?s?|chamfer|emd|n(r?mse|mae)|rmsd|r?msle|smape"
    r"|mase|[dte]er|kid|fvd|aepe|bp[bcd]|lpips|niqe|brisque|ece|brier|crps|kld?|divergence|f[pn]r"
    r"|nme|mpjpe|(min)?[af]de(?!20)|(abs|sq)rel|silog|cost|regret|latency|xent|crossentropy",
}


class MetricName(str):
    """A metric's full name, which knows its set: a set called `errors` says nothing of its way."""

    label = "val"


def asked_for(monitor: str, labels: Sequence[str] = ("val",)) -> MetricName:
    """`labels` are those of the validation sets. A name without a set is the first one's."""
    bare = monitor.removeprefix("val/")
    label = next((one for one in labels if f"val/{bare}".startswith(f"{one}/")), None)
    name = MetricName(f"val/{bare}" if label else f"{labels[0]}/{bare}")
    name.label = label or labels[0]
    return name


def monitored(config: EvalConfig, metrics: dict[str, float], labels: Sequence[str]) -> MetricName:
    name = asked_for(config.monitor or next(iter(metrics)), labels)
    if name not in metrics:
        by_set = ([key for key in metrics if key.startswith(f"{one}/")] for one in labels)
        names = [key for keys in by_set for key in keys[: max(20 // len(labels), 1)]]
        raise ConfigError(
            f"eval.monitor is '{config.monitor}', which the evaluation does not give. "
            f"Set it to one of: {', '.join(names)}."
        )
    return name


def is_lower_better(config: EvalConfig, name: str) -> bool:
    return (known_mode(name) if config.mode == "auto" else config.mode) == "min"


def known_mode(name: str) -> str | None:
    if isinstance(name, MetricName):
        name = name.removeprefix(name.label)
    # The first part that matches decides: in `iou/error`, `error` is a class.
    for table, part in itertools.product((_COMMON_WORDS, _RARER_WORDS), name.split("/")):
        words = re.findall(r"[a-z]+\d*", re.sub(r"(?=Loss|Err|Dist)", " ", part).lower())
        for mode, pattern in table.items():
            if any(re.fullmatch(rf"({pattern})\d*", word) for word in words):
                return mode
    return None


def describe(config: EvalConfig, name: str) -> str:
    way = "lowest" if is_lower_better(config, name) else "highest"
    if config.mode != "auto":
        return f"the {way} {name}, as eval.mode says"
    if known_mode(name):
        return f"the {way} {name}, by its name"
    return f"the {way} {name}, which is a guess; if lower is better, set eval.mode=min"
