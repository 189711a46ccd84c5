"""What the ranks record, and its merger into one view of the global batch. No torch."""

import contextlib
import enum
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

END = 10**9  # the step under which the final weights are recorded
BATCH_NORM = "BatchNorm"  # the label of any such layer that takes statistics
_TIMING = re.compile(r"(?i)(?<![a-z])(time|sec(ond)?s?|ms|fps|latency|speed|throughput)(?![a-z])")


class Item(enum.IntEnum):
    """The kinds of things that are compared, in the order in which a step produces them."""

    WEIGHT = enum.auto()
    BUFFER = enum.auto()
    VALIDATION_SAMPLE = enum.auto()
    METRIC = enum.auto()
    SAMPLE = enum.auto()
    BATCH = enum.auto()
    RANDOM_DRAW = enum.auto()
    LAYER = enum.auto()
    LOSS_TERM = enum.auto()
    TERM_GRADIENT = enum.auto()
    LOGGED_VALUE = enum.auto()
    GRADIENT = enum.auto()
    LEARNING_RATE = enum.auto()


class Key(NamedTuple):
    step: int
    item: Item
    name: str


@dataclass(frozen=True)
class Fingerprint:
    """A few numbers that are linear in a tensor, and keep distances between tensors roughly."""

    values: np.ndarray
    shape: tuple[Any, ...] = ()
    checksum: int = 0  # finds a change that is too small for `values`
    by_sample: bool = False  # `values` has a row for each sample, and `shape` is that of one
    label: str = ""

    @classmethod
    def of_number(cls, number: float) -> "Fingerprint":
        return cls(np.array([number], np.float64))


Fingerprints = dict[str, Fingerprint]


@dataclass
class SampleRecord:
    index: int
    label: str
    fields: Fingerprints
    pickled: bytes | None = None  # of a stream's sample


@dataclass
class BatchRecord:
    """What a loader knows of a micro-batch. The rank adds the rest."""

    split: str
    samples: list[SampleRecord]
    in_worker: bool
    draws: Fingerprints
    is_random: bool  # it used random numbers that could not be levelled
    epoch: int = 0
    inputs: Fingerprints = field(default_factory=dict)
    layers: Fingerprints = field(default_factory=dict)
    terms: dict[str, tuple[float, int, str | None, bool]] = field(default_factory=dict)
    slopes: Fingerprints = field(default_factory=dict)  # each term's gradient at the last layer

    @property
    def identity(self) -> tuple[int, ...]:
        return tuple(sample.index for sample in self.samples)


def append(file: Path, kind: str, step: int, identity: Any, value: Any) -> None:
    """A later entry with the same kind, step and identity replaces this one."""
    with file.open("ab") as stream:
        stream.write(pickle.dumps(((kind, step, identity), value)))


@dataclass
class TrialRecord:
    """Everything about one trial."""

    prints: dict[Key, Fingerprint] = field(default_factory=dict)
    attributes: dict[int, dict[tuple[int, str], str]] = field(default_factory=dict)  # by step
    batches: dict[tuple[str, int], list[tuple[int, BatchRecord]]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> list[int]:
        return sorted(step for split, step in self.batches if split == "train")

    @property
    def streams(self) -> list[str]:
        """Those of the datasets that are streams: "train", or a validation set's label."""
        sizes = {name: size for name, size in self.facts.items() if name.endswith("_size")}
        return [name.removesuffix("_size") for name, size in sizes.items() if size is None]

    def all_batches(self) -> Iterator[BatchRecord]:
        return (batch for found in self.batches.values() for _, batch in found)


def read_record(folder: Path, rows: list[dict[str, Any]]) -> TrialRecord:
    """`rows` are those of metrics.jsonl."""
    record = TrialRecord()
    counts: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for file in sorted(folder.glob("*.pickle"), key=lambda file: int(file.stem)):
        rank = int(file.stem)
        for (kind, step, identity), value in dict(_entries(file)).items():
            if kind == "batch":
                record.batches.setdefault((value.split, step), []).append((rank, value))
            elif kind == "counts":
                for name, count in value.items():
                    counts[step][name] += count
            elif kind == "attributes":
                texts = {(rank, name): text for name, text in value.items()}
                record.attributes.setdefault(step, {}).update(texts)
            elif kind == "fact":
                record.facts.setdefault(identity, value)
            else:
                record.prints |= {Key(step, identity, name): one for name, one in value.items()}
    for (split, step), found in record.batches.items():
        batches = [batch for _, batch in found]
        if split != "train" and split not in record.streams:  # frames come in the batch's order
            samples = sorted((s for one in batches for s in one.samples), key=lambda s: s.index)
            batches = [replace(batches[0], samples=samples)]
        merged = _merged(batches, counts[step], split)
        record.prints |= {Key(step, item, name): one for item, name, one in merged}
    for row in rows:
        for name, value in row.items():
            if name.startswith("val/") and not _TIMING.search(name):
                number = value if isinstance(value, int | float) else math.nan
                record.prints[Key(row["step"], Item.METRIC, name)] = Fingerprint.of_number(number)
    record.prints = dict(sorted(record.prints.items(), key=lambda entry: entry[0][:2]))
    return record


def _entries(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def _merged(
    batches: list[BatchRecord], counts: dict[str, float], split: str
) -> Iterator[tuple[Item, str, Fingerprint]]:
    """The micro-batches of all ranks, in order, as if they had been one batch."""
    samples = [sample for batch in batches for sample in batch.samples]
    is_training, which = split == "train", split.partition("/")[2].replace(":", " ")
    for position, sample in enumerate(samples):
        label = sample.label + f" of {which}" * bool(which)
        for name, one in sample.fields.items():
            item = Item.SAMPLE if is_training else Item.VALIDATION_SAMPLE
            yield item, f"{which} {position}:{name}".lstrip(), replace(one, label=label)
    if not is_training:
        return
    parts = {
        Item.BATCH: [batch.inputs for batch in batches],
        Item.RANDOM_DRAW: [batch.draws for batch in batches],
        Item.LAYER: [batch.layers for batch in batches],
    }
    for item, prints in parts.items():
        for name in dict.fromkeys(name for some in prints for name in some):
            yield item, name, _joined([some.get(name) for some in prints])
    counts = {**counts, "samples": len(samples)}
    for name in dict.fromkeys(name for batch in batches for name in batch.terms):
        having = [batch for batch in batches if name in batch.terms]
        reporters = sum(len(batch.samples) for batch in having)
        total, slopes = 0.0, []
        for batch in having:
            value, factor, per, _ = batch.terms[name]
            weight = factor / (max(counts.get(per, 1), 1) if per else reporters)
            total += value * weight
            slope = batch.slopes.get(name)
            slopes.append(slope and replace(slope, values=slope.values * weight))
        is_trained = any(batch.terms[name][3] for batch in having)  # not a constant, everywhere
        yield (
            Item.LOSS_TERM if is_trained else Item.LOGGED_VALUE,
            name,
            Fingerprint.of_number(total),
        )
        if len(having) == len(batches) and all(slopes):
            yield Item.TERM_GRADIENT, name, _joined(slopes)


def _joined(parts: list[Fingerprint | None]) -> Fingerprint:
    found = [part for part in parts if part]
    first, checksum = found[0], hash(tuple(part.checksum for part in found))
    if all(part and part.by_sample and part.shape == first.shape for part in parts):
        values = np.concatenate([part.values for part in found])
        return replace(first, values=values, checksum=checksum)
    values = np.concatenate([part.values.ravel() for part in found])
    return Fingerprint(values, tuple(part.shape for part in found), checksum, label=first.label)
