"""Scan a folder into packed training and validation annotations, with notes and findings."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import alignment
from robusttrain.vision.datasets.boxes.alignment import LabelledImage
from robusttrain.vision.datasets.boxes.annotations import Annotations
from robusttrain.vision.datasets.boxes.findings import Findings
from robusttrain.vision.datasets.boxes.folder import DataFolder
from robusttrain.vision.datasets.boxes.formats import locate, read_labels
from robusttrain.vision.datasets.boxes.parsing import SPLITS, class_name
from robusttrain.vision.datasets.boxes.records import Labels, Record
from robusttrain.vision.datasets.boxes.repair import pack
from robusttrain.vision.datasets.cache import Scan
from robusttrain.vision.datasets.images import inspect_image
from robusttrain.vision.datasets.named import ELSEWHERE
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.split import hold_out
from robusttrain.vision.datasets.walk import list_files
from robusttrain.wording import listed

_MIN_BOXES = 20


@dataclass
class ScanSettings:
    """The recipe's options of these names. docs/detection.md explains each."""

    format: str = "auto"
    classes: list[str] | None = None
    train_split: str | None = None
    val_split: str | None = None
    val_fraction: float = 0.2
    split_seed: int = 0
    unlabelled: str = "auto"
    declared_size: str = "auto"
    exif_boxes: str = "auto"


class LabelSource:
    """A folder's files, and the label file or data.yaml in it, if the user named one."""

    def __init__(self, data: str | Path) -> None:
        root, self.chosen = locate(data)
        self.files = list_files(root)


@dataclass
class _Part:
    """The records that the training or the validation split is taken from."""

    root: Path
    labels: Labels
    records: list[Record] = field(default_factory=list)
    name: str = ""


def scan(data: LabelSource, val_data: dict[str, LabelSource], settings: ScanSettings) -> Scan:
    """`val_data` has the folder of each validation set, by its label. It may be empty."""
    findings = Findings()
    train = _read(data, settings, findings)
    labels = train.labels
    # YOLO's class numbers get the training set's names, unless a folder has its own.
    is_named = labels.format == "YOLO" and not all(map(str.isdecimal, labels.classes))
    named = replace(settings, classes=settings.classes or list(labels.classes) * is_named)
    vals = {label: _read(source, named, findings) for label, source in val_data.items()}
    vals = vals or {"val": _Part(train.root, labels)}
    for place, val in enumerate(vals.values()):
        _choose_splits(train, val, settings, Findings() if place else findings)
    classes = _choose_classes([train, *vals.values()], settings, findings)

    items = _open_images(train, settings, findings)
    if all(val.records for val in vals.values()):
        held = {label: _open_images(val, settings, findings) for label, val in vals.items()}
        trained = {train.root / str(item.record.image) for item in items}
        for label, val in vals.items():
            for name in (str(item.record.image) for item in held[label]):
                findings.add("in_both_splits", name, val.root / name in trained)
        names = " and ".join(val.name for val in vals.values())
        split_note = f"Split: {train.name} for training, {names} for validation."
    else:
        items, val_items, split_note = _hold_out(items, train.name, settings)
        held = {"val": val_items}
    packed = {"train": pack(items, classes, train.root, findings)}
    packed |= {label: pack(held[label], classes, val.root, findings) for label, val in vals.items()}
    _check_boxes(list(packed.values()), classes, train.root, findings)

    for name, split in packed.items():
        findings.add("split_without_boxes", name, len(split) > 0 and len(split.boxes) == 0)

    ids = [_ids(labels, val, held[label], classes) for label, val in vals.items()]
    counts = "; ".join(f"{k} {len(v):,} images, {len(v.boxes):,} boxes" for k, v in packed.items())
    facts = {
        "classes": classes,
        "category_ids": ids[0],
        "further_ids": ids[1:],
        "notes": [
            f"Read {train.root} as {labels.format}: {counts}.",
            split_note,
            f"Classes ({len(classes)}): {listed(classes, 12)}.",
        ],
        "findings": findings.as_json(),
    }
    return Scan(
        facts, {k: v for name, one in packed.items() for k, v in one.to_arrays(name).items()}
    )


def scan_split(data: LabelSource, name: str, classes: list[str], settings: ScanSettings) -> Scan:
    """One more split, such as "test", with the classes that training has. It changes no other."""
    part, findings = _read(data, settings, Findings()), Findings()
    splits = part.labels.splits
    if name not in splits:
        have = ", ".join(one for one in SPLITS if one in splits) or "none"
        raise DataError(
            f"{part.root} has no labelled {name} split (it has {have}). Add one: a folder, a COCO "
            f"file or a list named {name}, or `{name}:` in data.yaml. {ELSEWHERE}"
        )
    part.records = splits[name]
    items = _open_images(part, settings, findings)
    packed = pack(items, classes, part.root, findings)
    if not len(packed.boxes):
        raise DataError(
            f"{part.root}: none of the {len(packed):,} images of the {name} split has a box of "
            f"the classes {listed(classes, 12)}. Label them, or use `robusttrain predict`."
        )
    note = f"Read the {name} split: {len(packed):,} images, {len(packed.boxes):,} boxes."
    ids = _ids(part.labels, part, items, classes)
    facts = {"category_ids": ids, "notes": [note], "findings": findings.as_json()}
    return Scan(facts, packed.to_arrays(name))


def _ids(train: Labels, val: _Part, items: list[LabelledImage], classes: list[str]) -> list[Any]:
    """The classes' ids in the scored set's own label file."""
    in_file = val.labels.ids_by_source.get(items[0].record.source, {}) if items else {}
    known = train.classes | val.labels.classes | in_file
    return [known.get(name, name) for name in classes]


def _read(source: LabelSource, settings: ScanSettings, findings: Findings) -> _Part:
    folder = DataFolder(source.files, findings)
    for skipped in source.files.skipped:
        findings.add("skipped_path", skipped)
    names = [class_name(name) for name in settings.classes or ()]
    labels = read_labels(folder, source.chosen, settings.format, names, settings.unlabelled)
    read = sum(record.source != record.image for record in labels.records)
    if len(labels.refused) > read:
        raise DataError(
            f"{folder.root}: {len(labels.refused):,} of {len(labels.refused) + read:,} label "
            f"files cannot be read. The first is {findings.first('unreadable_labels')}"
        )
    if not labels.records:
        raise DataError(f"{folder.root}: its {labels.format} labels list no images. Export again.")
    return _Part(folder.root, labels)


def _choose_splits(train: _Part, val: _Part, settings: ScanSettings, findings: Findings) -> None:
    """Leaves `val` empty if the data has no validation split."""
    splits, apart = train.labels.splits, val.labels is not train.labels
    for key, part in (("train_split", train), ("val_split", val)):
        if (asked := getattr(settings, key)) and asked not in part.labels.splits:
            have = ", ".join(name for name in SPLITS if name in part.labels.splits) or "none"
            raise DataError(
                f"options.{key}: {part.root} has no labelled {asked} split (it has {have})."
            )
    named = settings.train_split or next((s for s in ("train", "trainval") if s in splits), None)
    held = settings.val_split or _validation_split(val.labels.splits, named)
    assigned = {record for members in splits.values() for record in members}
    loose = [record for record in train.labels.records if record not in assigned]
    if named is None and not apart and not settings.val_split and not loose:
        held = None  # there is only "val" or "test", so training must use it too
    if held or apart:
        val.name = str(val.root) if apart else f"its {held} split"
        val.records = val.labels.splits[held] if held else val.labels.records
    train.name = f"its {named} split" if named else "the rest" if held and not apart else "all"
    unnamed = loose if held and not apart else train.labels.records
    train.records = splits[named] if named else unnamed
    if not apart and not settings.train_split and named != "train":
        taken = {record.image for record in val.records}
        train.records = [record for record in train.records if record.image not in taken]
    in_a_split = {record.image for record in assigned} | {None}
    for record in loose if named else []:
        findings.add("no_split", str(record.image), record.image not in in_a_split)


def _validation_split(splits: dict[str, list[Record]], trained: str | None) -> str | None:
    if "val" in splits and trained != "val":
        return "val"
    # Test sets are often published without their boxes.
    is_labelled = any(record.boxes for record in splits.get("test", []))
    return "test" if is_labelled and trained != "test" else None


def _choose_classes(parts: list[_Part], settings: ScanSettings, findings: Findings) -> list[str]:
    found = list(dict.fromkeys(name for part in parts for name in part.labels.classes))
    if settings.classes:
        chosen = list(dict.fromkeys(class_name(name) for name in settings.classes))
        if not set(chosen) & set(found):
            raise DataError(
                f"options.classes: none of them is in {parts[0].root}, whose classes are "
                f"{', '.join(found[:30])}."
            )
        return chosen
    spellings = defaultdict(list)
    for name in found:
        spellings[re.sub(r"[\s_-]", "", name.casefold()) if len(name) > 1 else name].append(name)
    for alike in spellings.values():
        findings.add("similar_classes", " / ".join(alike), len(alike) > 1)
    return found


def _open_images(part: _Part, settings: ScanSettings, findings: Findings) -> list[LabelledImage]:
    present: dict[str, Record] = {}
    for record in part.records:
        if record.image is None:
            findings.add("missing_image", f"{record.source} ({record.wanted or record.id})")
        elif (other := present.setdefault(record.image, record)) is not record:
            raise DataError(
                f"{part.root}: {other.source} and {record.source} both label {record.image}. Set "
                "options.data to the file to train on, and options.val_data to the one to score on."
            )
    if part.records and not present:
        raise DataError(
            f"{part.root}: none of the {len(part.records):,} labelled images is there, such as "
            f"{part.records[0].wanted or part.records[0].id} of {part.records[0].source}. "
            "Set options.data to a folder that holds both the images and their labels."
        )

    items = []
    names = sorted(present)
    results = map_with_progress(lambda n: inspect_image(part.root / n), names, "Scanning images")
    for name, facts in zip(names, results, strict=True):
        if isinstance(facts, DataError):
            findings.add("unreadable", str(facts).removeprefix(f"{part.root}/"))
        else:
            items.append(LabelledImage(present[name], facts))
    if names and not items:
        raise DataError(f"{part.root}: no image can be read. {findings.first('unreadable')}")
    alignment.resolve_turns(items, settings.exif_boxes, part.root, findings)
    return alignment.resolve_scales(items, settings.declared_size, part.root, findings)


def _hold_out(
    items: list[LabelledImage], taken_from: str, settings: ScanSettings
) -> tuple[list[LabelledImage], list[LabelledImage], str]:
    if settings.val_fraction >= 1:
        return [], items, "Split: every image is for validation."
    # By name without the extension, so that the same images split alike in every format.
    names = [Path(str(item.record.image)).stem for item in items]
    copies = [item.facts.digest for item in items]
    held = hold_out(names, settings.val_fraction, settings.split_seed, copies)
    train, val = ([items[index] for index in np.flatnonzero(side)] for side in (~held, held))
    if not val:
        return train, val, "Split: no image is held out, so there is no validation."
    note = (
        f"Split: {len(val):,} of {len(items):,} images ({taken_from}) are held out with seed "
        f"{settings.split_seed}, as the data has no train and val pair (options.val_fraction)."
    )
    return train, val, note


def _check_boxes(
    splits: list[Annotations], classes: list[str], root: Path, findings: Findings
) -> None:
    labels = np.concatenate([split.labels for split in splits])
    outside = findings.count("outside_box")
    if outside > len(labels) and (outside >= _MIN_BOXES or not len(labels)):
        raise DataError(
            f"{root}: {outside:,} of {outside + len(labels):,} boxes lie outside their images, as "
            f"in {findings.first('outside_box')}. The labels belong to images of another size: "
            "restore those, or state that size in the labels."
        )
    if not classes:
        raise DataError(f"{root}: no image has a box, so there are no classes. Label some first.")
    for label in np.flatnonzero(np.bincount(labels, minlength=len(classes)) == 0):
        findings.add("unused_class", classes[label])
