"""A detection data set, found and read in place."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.checkpoint.weights import class_path
from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.boxes.annotations import Annotations
from robusttrain.vision.datasets.boxes.demo import demo_folder
from robusttrain.vision.datasets.boxes.scan import LabelSource, ScanSettings, scan, scan_split
from robusttrain.vision.datasets.cache import cached_scan
from robusttrain.vision.datasets.named import (
    Notices,
    overlap_notices,
    validation_folders,
)

_SCAN_KIND = "detection-1"


class DetectionData:
    """COCO JSON, VOC XML, YOLO or labelme labels with their images; with no `data`, a demo set.

    `settings` are the recipes' data options: format, classes, train_split, val_split,
    val_fraction, split_seed, unlabelled, declared_size and exif_boxes. The scan is cached.
    `val_data` may map names to folders; `val` is then the first of them.
    """

    def __init__(
        self,
        data: str | Path | None,
        val_data: str | Path | Mapping[str, str | Path] | None = None,
        **settings: Any,
    ) -> None:
        self.is_demo = data is None
        self.path = demo_folder() if data is None else Path(data)
        self._settings = chosen = ScanSettings(**settings)
        first = LabelSource(self.path)
        vals = {label: LabelSource(one) for label, one in validation_folders(val_data).items()}
        self.val_names = [label.removeprefix("val/") for label in vals if label != "val"]
        files, key = first.files, [asdict(chosen), first.chosen, *self.val_names]
        for val in vals.values():
            files = replace(files, fingerprint=files.fingerprint + val.files.fingerprint)
            key += [val.files.root, val.chosen]
        # The scan holds absolute paths, so a link to the same folder needs its own entry.
        key.append(files.root)
        result = cached_scan(_SCAN_KIND, files, key, lambda: scan(first, vals, chosen))
        self.train = Annotations.from_arrays(result.arrays, "train")
        self._sets = {one: Annotations.from_arrays(result.arrays, one) for one in vals or ["val"]}
        self.val = next(iter(self._sets.values()))
        self._further_ids = dict(zip([*vals][1:], result.facts.get("further_ids", ()), strict=True))
        self._other_splits: dict[str, tuple[Annotations, Notices]] = {}
        self.classes: list[str] = result.facts["classes"]
        self.category_ids: list[int | str] = result.facts["category_ids"]
        self.notes: list[str] = result.facts["notes"]
        self.findings = [Finding(**fields) for fields in result.facts["findings"]]

    @classmethod
    def from_options(cls, options: Any) -> "DetectionData":
        """From a trainer's options: `data`, and whichever of the others it has."""
        names = ["val_data", *(each.name for each in fields(ScanSettings))]
        return cls(options.data, **{n: getattr(options, n) for n in names if hasattr(options, n)})

    def split(self, name: str) -> Annotations:
        """The annotations of "train", "val", "val/NAME" or "test". Only "val" may be empty."""
        if name == "train" and not self.train:
            raise DataError(
                f"{self.path}: no image is left for training. Set options.train_split, or lower "
                "options.val_fraction."
            )
        if name in ("train", "val"):
            return self.train if name == "train" else self.val
        if name not in self._sets and name not in self._other_splits:
            self._other_splits[name] = self._read_split(name)
        return self._sets[name] if name in self._sets else self._other_splits[name][0]

    def scored(self, label: str) -> Annotations:
        """Like `split`, but a set that this data has not given out is its validation set."""
        return self.split(label if label in self._sets or label in self._other_splits else "val")

    def ids_in(self, label: str) -> list[int | str]:
        """The classes' ids in that set's own labels."""
        return self._further_ids.get(label, self.category_ids)

    def split_notices(self, name: str) -> Notices | None:
        """What to say when a split such as "test" is scored. None for "train" and "val"."""
        return self._other_splits[name][1] if name in self._other_splits else None

    def _read_split(self, name: str) -> tuple[Annotations, Notices]:
        source, settings = LabelSource(self.path), self._settings
        key = [asdict(settings), source.chosen, source.files.root, name, self.classes]
        make = partial(scan_split, source, name, self.classes, settings)
        result = cached_scan(f"{_SCAN_KIND}-split", source.files, key, make)
        found = Annotations.from_arrays(result.arrays, name)
        self._further_ids[name] = result.facts["category_ids"]
        lines = [f"{one['message']} First: {one['files'][0]}" for one in result.facts["findings"]]
        notices = [(line, "data") for line in result.facts["notes"] + lines]
        used = {label: one.files for label, one in {"train": self.train, **self._sets}.items()}
        fix = "To keep it apart, give the data a train and a val split, and train again."
        return found, notices + overlap_notices(name, found.files, used, fix)

    def natural_size(self, limit: int) -> int:
        """The longer side of the typical image, up to `limit`, as a multiple of 32."""
        typical = np.median(np.concatenate([self.train.sizes, self.val.sizes]).max(1))
        return int(np.clip(np.ceil(typical / 32) * 32, 128, limit))

    def announce(self, notify: Callable[..., None], max_detections: int = 100) -> None:
        """Say how the data was read, and what was repaired or left out."""
        if self.is_demo:
            notify("No options.data: using a generated demo set, with no download.", kind="data")
        for note in self.notes:
            notify(note, kind="data")
        for finding in self.findings:
            notify(f"{finding.message} First: {finding.files[0]}", kind="data")
        most = max(int(np.diff(one.offsets).max(initial=0)) for one in self._sets.values())
        if most > max_detections:
            notify(
                f"A validation image has {most:,} boxes, but only {max_detections} are detected "
                "per image, which caps the score. Raise options.max_detections.",
                kind="data",
            )

    def describe(self, model: Any) -> dict[str, Any]:
        """The description in the weights file of a model trained on this data."""
        own = model.describe() if hasattr(model, "describe") else {}
        return {
            "task": "detection",
            "classes": self.classes,
            "category_ids": self.category_ids,
            "model_class": class_path(model),
            **own,
        }
