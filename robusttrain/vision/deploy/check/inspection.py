"""Inspect a trainer's data: collect the datasets' own audits, and load some samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from robusttrain.data.collating import call_collate
from robusttrain.engine import set_labels
from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.datasets.audit import NOT_READY, Audit, Finding
from robusttrain.vision.deploy.check import samples
from robusttrain.vision.deploy.check.duplicates import image_findings
from robusttrain.wording import listed

_SAMPLES_WHEN_AUDITED, _SAMPLES_OTHERWISE = 64, 2000
_IMBALANCE = 50


@dataclass
class Split:
    dataset: Any
    size: int | None
    audit: Audit | None
    survey: samples.Survey

    @property
    def class_counts(self) -> dict[str, int]:
        if self.audit:
            return {str(name): int(count) for name, count in self.audit.class_counts.items()}
        return samples.label_counts(self.survey, self.dataset)

    @property
    def unit(self) -> str:
        return self.audit.unit if self.audit else self.survey.label_unit

    @property
    def is_counted_in_full(self) -> bool:
        return self.audit is not None or self.survey.tried == self.size

    def as_json(self) -> dict[str, Any]:
        return {
            "samples": self.size,
            "loaded": self.survey.tried,
            "unit": self.unit,
            "class_counts": self.class_counts,
            "counted_in_full": self.is_counted_in_full,
            "sample": {key: str(part) for key, part in self.survey.parts.items()},
        }


def inspect_data(trainer: Any, most_samples: int | None) -> tuple[dict[str, Any], Any]:
    """The result as JSON, and the training set. Raises an error for what would stop `fit`."""
    splits = {}
    for name in ("train", "val"):
        samples.seed_sample(trainer.config.run.seed, 0)
        built = trainer.build_dataset(name)
        if name == "train" and set_labels.is_named(built):
            raise ConfigError('build_dataset("train") returned several sets. Join them into one.')
        for label, dataset in set_labels.labelled(built, name).items():
            if samples.length(dataset) != 0:
                splits[label] = _survey(label, dataset, most_samples, trainer.config.run.seed)
        if "train" not in splits:
            raise DataError('build_dataset("train") gave no samples. Check where it looks.')
    audits = [split.audit for split in splits.values() if split.audit]
    found = [finding for audit in audits for finding in audit.findings]
    for name, split in splits.items():
        found += _sample_findings(name, split, trainer)
    found += _class_findings(splits)
    found += _split_findings(splits)
    unique = {(f.kind, f.message, tuple(map(str, f.files))): _as_json(f) for f in found}
    result = {
        "ready": not any(finding.kind == NOT_READY for finding in found),
        "notes": list(dict.fromkeys(note for audit in audits for note in audit.notes)),
        "splits": {name: split.as_json() for name, split in splits.items()},
        "findings": sorted(unique.values(), key=lambda finding: finding["level"] != "warning"),
    }
    return result, splits["train"].dataset


def _as_json(finding: Finding) -> dict[str, Any]:
    count = int(finding.count or len(finding.files) or 1)
    return {**vars(finding), "count": count, "files": [str(file) for file in finding.files]}


def _survey(name: str, dataset: Any, most: int | None, seed: int) -> Split:
    size = samples.length(dataset)
    is_map_style = size is not None and hasattr(dataset, "__getitem__")
    if not (is_map_style or isinstance(dataset, IterableDataset)):
        raise ConfigError(
            f'build_dataset("{name}") returned a {type(dataset).__name__}. Return a Dataset with '
            "__len__ and __getitem__, or an IterableDataset; the trainer makes the loader."
        )
    audit = dataset.audit() if hasattr(dataset, "audit") else None
    if audit is not None and not isinstance(audit, Audit):
        kind = type(dataset).__name__
        raise ConfigError(f"{kind}.audit() must return a robusttrain.vision.Audit.")
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(0)
    survey = samples.Survey()
    most = most or (_SAMPLES_WHEN_AUDITED if audit and audit.images else _SAMPLES_OTHERWISE)
    for index, sample in samples.load(dataset, most, seed):
        samples.add_sample(survey, samples.sample_name(dataset, index), sample)
    if name == "train" and len(survey.errors) == survey.tried:
        first = next((f"{where}: {error}" for where, error in survey.errors.items()), "it is empty")
        raise DataError(f"No training sample could be loaded ({survey.tried} tried): {first}")
    return Split(dataset, size, audit, survey)


def _sample_findings(name: str, split: Split, trainer: Any) -> Iterator[Finding]:
    survey = split.survey
    if survey.errors:
        yield Finding(
            "sample_error",
            f"Of the {survey.tried:,} {name} samples tried, some raise an error. `fit` tolerates "
            "up to guards.max_bad_samples of them.",
            [f"{where}: {error}" for where, error in survey.errors.items()],
        )
    if survey.not_finite:
        message = f"Samples in {name} hold NaN or infinity, which can cost their whole step."
        yield Finding("not_finite", f"{message} Fix or remove them.", survey.not_finite)
    batch = survey.first_samples[: _batch_size(trainer.config, name)]
    try:
        if batch:
            call_collate(trainer.collate, batch, name.partition("/")[0])
    except Exception as error:
        raise DataError(
            f"Samples of {name} cannot be put into a batch ({type(error).__name__}: {error}). "
            "Bring them to one shape, or give the trainer a static collate(samples, split)."
        ) from None


def _batch_size(config: Any, split: str) -> int | None:
    own = config.eval.batch_size if split != "train" else None
    train = config.train
    return own or train.micro_batch_size or train.batch_size or train.batch_size_per_device


def _class_findings(splits: dict[str, Split]) -> Iterator[Finding]:
    train = splits["train"]
    counts = train.class_counts
    present = {name: count for name, count in counts.items() if count}
    if present and max(present.values()) >= _IMBALANCE * min(present.values()):
        rare, *_, common = sorted(present, key=present.__getitem__)
        yield Finding(
            "imbalance",
            f"'{common}' has {present[common] / present[rare]:,.0f} times the {train.unit} of "
            f"'{rare}'. Watch the per-class scores, and label more of those that lag.",
            level="note",
        )
    if not (vals := _validation_sets(splits)):
        return
    val_counts = sum((Counter(val.class_counts) for val in vals.values()), Counter[str]())
    untrained = [name for name, count in val_counts.items() if count and name not in present]
    unscored = [name for name in present if not val_counts.get(name)]
    if untrained and train.is_counted_in_full:
        message = f"Only in val, so never learnt: {_quoted(untrained)}. Move some into train."
        yield Finding("class_not_in_train", message, count=len(untrained))
    if unscored and all(val.is_counted_in_full for val in vals.values()):
        message = f"Only in train, so never scored: {_quoted(unscored)}. Move some into val."
        yield Finding("class_not_in_val", message, count=len(unscored), level="note")


def _validation_sets(splits: dict[str, Split]) -> dict[str, Split]:
    return {label: split for label, split in splits.items() if label != "train"}


def _quoted(names: list[str]) -> str:
    return listed([f"'{name}'" for name in names], 12)


def _split_findings(splits: dict[str, Split]) -> Iterator[Finding]:
    train, vals = splits["train"], _validation_sets(splits)
    if not vals:
        message = "There is no validation data, so there will be no scores and no best weights."
        yield Finding("no_validation", message, level="note")
    if train.audit and train.audit.images:
        images = [image for val in vals.values() if val.audit for image in val.audit.images]
        yield from image_findings(train.audit.images, images)
    else:
        known = train.survey.digests
        if shared := [
            f"{label} {name} = train {known[key]}"
            for label, val in vals.items()
            for key, name in val.survey.digests.items()
            if key in known
        ]:
            message = "Validation inputs are also in train, which flatters the validation score."
            yield Finding("shared_sample", f"{message} Keep each in one split only.", shared)
