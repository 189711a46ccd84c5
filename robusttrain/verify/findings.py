"""Turn the differences between two trials into a finding: the first thing, its cause, the fix."""

import math
from dataclasses import dataclass, field

import numpy as np

from robusttrain.verify.comparison import DATA, OUTCOMES, Gaps, changed_attributes
from robusttrain.verify.records import BATCH_NORM, END, Item, Key
from robusttrain.verify.runner import TrialResult
from robusttrain.wording import listed

REPEAT, RANKS, WORKERS, RESTART = "repeat", "ranks", "workers", "restart"
_TERMS = (Item.LOSS_TERM, Item.TERM_GRADIENT)
_SHOWN_ATTRIBUTES = 3
_KINDS = {Item.VALIDATION_SAMPLE: "sample", Item.TERM_GRADIENT: "loss term"}

_UNSEEDED = (
    "A source of randomness that the trainer does not seed: os.urandom, the time, a generator "
    "made without a seed, or the order of a set or of a folder's listing."
)
_SEED_IT = (
    "Draw from the global generators of torch, NumPy or `random`, and sort sets and listings."
)
_SAVE_IT = (
    "Keep it in an attribute of the trainer, return it from on_save_state and restore it in "
    "on_load_state, or compute it from self.step."
)


@dataclass
class Discrepancy:
    kind: str
    name: str
    step: int | None
    message: str
    cause: str
    fix: str
    size: float | None = None  # relative; None if the two cannot be subtracted
    differing_terms: list[str] = field(default_factory=list)
    agreeing_terms: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


@dataclass
class Pair:
    """Two trials that should agree. `words` tell them apart, as in "on 2 ranks" and "on one"."""

    check: str
    first: TrialResult
    second: TrialResult
    words: tuple[str, str]
    unsteady: frozenset[str] = frozenset()  # attributes that differ in any two runs, as times do

    def attributes(self, step: int) -> dict[str, tuple[str, str]]:
        found = changed_attributes(self.first.record, self.second.record, step)
        return {name: texts for name, texts in found.items() if name not in self.unsteady}

    def both(self, first: object, second: object) -> str:
        return f"{first} {self.words[0]}, and {second} {self.words[1]}"


def explain(pair: Pair, real: Gaps) -> Discrepancy:
    key = _first(real)
    name, step = _name(pair, key), None if key.step == END else key.step
    kind = _KINDS.get(key.item, key.item.name.lower().replace("_", " "))
    when = "In the final weights" if step is None else f"At step {step}"
    message = f"{when}, {_subject(key, name)} {_size(pair, key, real[key])}."
    attributes = pair.attributes(key.step)
    finding = Discrepancy(kind, name, step, message, *_cause(pair, key, attributes))
    finding.size = real[key] if math.isfinite(real[key]) else None
    finding.attributes = [f"{path} is {pair.both(*texts)}" for path, texts in attributes.items()]
    del finding.attributes[_SHOWN_ATTRIBUTES:]
    if pair.check == RESTART and attributes and key.item not in (Item.WEIGHT, Item.BUFFER):
        finding.kind, finding.name = "attribute", next(iter(attributes))
        finding.message = f"{when}, {finding.attributes.pop(0)}. So{message.partition(',')[2]}"
    terms = dict.fromkeys(k.name for k in pair.first.record.prints if k.item is Item.LOSS_TERM)
    finding.differing_terms = list(dict.fromkeys(k.name for k in real if k.item in _TERMS))
    finding.agreeing_terms = [term for term in terms if term not in finding.differing_terms]
    return finding


def _first(real: Gaps) -> Key:
    """The earliest difference in the step of the first outcome that differs."""
    outcome = next((key for key in real if key.item in OUTCOMES), next(iter(real)))
    in_step = [key for key in real if key.step == outcome.step and key.item != Item.LOGGED_VALUE]
    if outcome.item is not Item.METRIC:
        in_step = [key for key in in_step if key.item is not Item.VALIDATION_SAMPLE] or in_step
    return in_step[0]


def _name(pair: Pair, key: Key) -> str:
    one = pair.first.record.prints.get(key) or pair.second.record.prints[key]
    if key.item not in DATA:
        return key.name
    part = key.name.partition(":")[2]
    return (
        "validation " * (key.item is Item.VALIDATION_SAMPLE)
        + one.label
        + f", item {part}" * bool(part)
    )


def _subject(key: Key, name: str) -> str:
    return {
        Item.BATCH: f"the collated {name}",
        Item.RANDOM_DRAW: f"the result of {name}",
        Item.LAYER: f"the output of {name}",
        Item.LOSS_TERM: f"the loss term `{name}`",
        Item.TERM_GRADIENT: f"the gradient of the loss term `{name}`",
        Item.GRADIENT: f"the gradient of {name}",
        Item.LEARNING_RATE: f"the learning rate of {name}",
        Item.WEIGHT: f"the weight {name}",
        Item.BUFFER: f"the buffer {name}",
        Item.METRIC: f"the metric {name}",
    }.get(key.item, name) + "," * ("," in name)


def _size(pair: Pair, key: Key, gap: float) -> str:
    one, other = (result.record.prints.get(key) for result in (pair.first, pair.second))
    if one is None or other is None:
        return f"exists only {pair.words[one is None]}"
    if one.shape != other.shape:
        return "has another shape or content"
    if not math.isfinite(gap):
        return "is not finite in one of the two"
    amount = f"differs by {gap:.2%}" if gap >= 1e-4 else f"differs by {gap:.0e} of its size"
    if one.values.size == 1:
        return f"{amount}: it is {pair.both(*(f'{x.values.item():.7g}' for x in (one, other)))}"
    if key.item in (Item.GRADIENT, Item.TERM_GRADIENT) and (length := np.linalg.norm(other.values)):
        factor = float(np.linalg.norm(one.values) / length)
        if np.linalg.norm(one.values - factor * other.values) < 0.01 * gap * length:
            return f"is {factor:.3g} times as large {pair.words[0]} as {pair.words[1]}"
    return amount


def _cause(pair: Pair, key: Key, attributes: dict[str, tuple[str, str]]) -> tuple[str, str]:
    in_data = key.item in (*DATA, Item.BATCH)
    if pair.check == REPEAT:
        built = key.item in (Item.WEIGHT, Item.BUFFER) and key.step == 0
        place = "the dataset or in collate" if in_data else "build_model" if built else ""
        return _UNSEEDED + f" Look in {place}." * bool(place), _SEED_IT
    if pair.check == WORKERS:
        return (
            "The dataset depends on the process that reads it. It may use get_worker_info() or the "
            "process id, or change itself as it is read: each worker then changes its own copy.",
            "Make __getitem__ a function of the index and the epoch. Copy what it would change in "
            "place, and leave seeding to the trainer.",
        )
    if pair.check == RESTART and in_data:
        return (
            "The dataset holds state that a restart loses: it changes as it is read, or a hook "
            "changes something that is not saved.",
            "Make __getitem__ a function of the index, and of what set_epoch gives it.",
        )
    if pair.check == RESTART:
        where = "" if attributes else " It may be in a closure, an iterator, a library or a file."
        return f"The run changes something that no checkpoint holds.{where}", _SAVE_IT
    return _cause_across_ranks(pair, key, attributes)


def _cause_across_ranks(
    pair: Pair, key: Key, attributes: dict[str, tuple[str, str]]
) -> tuple[str, str]:
    record, train = pair.first.record, pair.first.trial.config.train
    label = one.label if (one := record.prints.get(key)) else ""
    statistics = key.item is Item.BUFFER and key.name.endswith(("running_mean", "running_var"))
    if key.item in DATA:
        return (
            "The dataset depends on the rank or on their number, or it changes as it is read.",
            "Return the whole set from build_dataset, and make __getitem__ a function of the index "
            "and the epoch. The trainer shards it and seeds each sample.",
        )
    if key.item is Item.BATCH:
        return (
            "collate makes a sample depend on the others in its rank's batch, as when it pads to "
            "the largest, and the model or the loss sees that.",
            "Pad to a fixed size, or mask the padding in the model and in the loss.",
        )
    if label == BATCH_NORM or statistics:
        if not key.name.startswith("model."):
            return (
                "This BatchNorm is outside the model, so it takes its statistics over each rank's "
                "own samples.",
                "Put it in eval mode, or make it a part of what build_model returns.",
            )
        if train.sync_bn and train.micro_batch_size:
            return (
                "BatchNorm takes its statistics over one micro-batch of each rank, so over more "
                "samples when there are more ranks.",
                "Remove train.micro_batch_size, freeze the BatchNorm layers, or use GroupNorm.",
            )
        if not train.sync_bn or train.sync_bn_exclude:
            return (
                "This BatchNorm takes its statistics over each rank's own samples.",
                "Set train.sync_bn=true, and leave the layer out of train.sync_bn_exclude.",
            )
    if (aside := record.facts.get("trained_aside")) and key.item is not Item.METRIC:
        return (
            f"{aside} is trained by an optimizer of its own, so each rank trains its copy on its "
            "own samples.",
            "Make it a part of what build_model returns, and return its loss as one more term.",
        )
    if key.item is Item.METRIC:
        return (
            "The metric depends on how the validation set is split: it is a mean of batch means, "
            "or it is kept on each rank, and summarize sees only rank 0's part.",
            "Return sums and counts from eval_batch, and divide them in summarize.",
        )
    if key.item is Item.BUFFER:
        return (
            "It is computed from each rank's own samples, and then rank 0's copy is used.",
            "All-reduce the statistic before it goes into the buffer.",
        )
    if key.item in (Item.WEIGHT, Item.LEARNING_RATE):
        return (
            "Building the model or the optimizer, or a hook, uses the rank or world_size.",
            "Remove that. With train.batch_size, the global batch is the same on any number of "
            "ranks; with train.batch_size_per_device, optim.lr_scaling scales the rate.",
        )
    if attributes and key.step and not pair.attributes(0).keys() >= attributes.keys():
        return (
            f"Each rank keeps state from its own samples: {listed(list(attributes), 3)}.",
            "All-gather or all-reduce what goes into it.",
        )
    if key.item is Item.LAYER:
        return (
            "This layer, or the code just before it, mixes the samples of a batch, or uses the "
            "rank or world_size. Each rank has only its own samples.",
            "Treat each sample alone, or share the batch's statistics with "
            "torch.distributed.nn.functional.all_reduce.",
        )
    if key.item is Item.GRADIENT:
        return (
            "The losses agree, and their gradients do not. A collective drops the gradient, as "
            "torch.distributed.all_gather does, or a backward hook uses its rank's own gradient.",
            "Use the collectives of torch.distributed.nn.functional, and optim.clip_norm to clip.",
        )
    return _cause_in_term(pair, key)


def _cause_in_term(pair: Pair, key: Key) -> tuple[str, str]:
    ranks = pair.first.trial.ranks
    one, other = (result.record.prints.get(key) for result in (pair.first, pair.second))
    lengths = [float(np.linalg.norm(x.values)) if x else 0.0 for x in (one, other)]
    if min(lengths) and math.isclose(max(lengths) / min(lengths), ranks, rel_tol=1e-3):
        return (
            "The term is scaled by world_size, or it is a sum over each rank's samples that the "
            "trainer takes for a mean.",
            "Remove the factor: the trainer weights each rank's term. Return a sum as "
            'Summed(total, per="samples").',
        )
    return (
        "The term is not a mean over samples, so the ranks' parts do not add up to the whole. It "
        "is pooled over each rank's batch (Dice, a contrastive loss), is divided by the rank's own "
        "count of pixels or boxes, or uses the rank.",
        "Compute it for each sample and take the mean. For a count, return "
        'Summed(total, per="pixels") and give that count from count_items. If it needs the whole '
        "batch, use torch.distributed.nn.functional.all_gather.",
    )
