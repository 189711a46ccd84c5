"""A detection data set, found and read in place."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.checkpoint.weights import class_path
from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.boxes.annotations import Annotations
from robusttrain.vision.datasets.boxes.demo import demo_folder
from robusttrain.vision.datasets.boxes.scan import LabelSource, ScanSettings, scan
from robusttrain.vision.datasets.cache import cached_scan

_SCAN_KIND = "detection-1"


class DetectionData:
    """COCO JSON, VOC XML, YOLO or labelme labels with their images; with no `data`, a demo set.

    `settings` are the recipes' data options: format, classes, train_split, val_split,
    val_fraction, split_seed, unlabelled, declared_size and exif_boxes. The scan is cached.
    """

    def __init__(
        self, data: str | Path | None, val_data: str | Path | None = None, **settings: Any
    ) -> None:
        self.is_demo = data is None
        self.path = demo_folder() if data is None else Path(data)
        chosen = ScanSettings(**settings)
        first, second = LabelSource(self.path), None if val_data is None else LabelSource(val_data)
        files, key = first.files, [asdict(chosen), first.chosen]
        if second is not None:
            files = replace(files, fingerprint=files.fingerprint + second.files.fingerprint)
            key += [second.files.root, second.chosen]
        # The scan holds absolute paths, so a link to the same folder needs its own entry.
        key.append(files.root)
        result = cached_scan(_SCAN_KIND, files, key, lambda: scan(first, second, chosen))
        self.train = Annotations.from_arrays(result.arrays, "train")
        self.val = Annotations.from_arrays(result.arrays, "val")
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
        """The annotations of "train" or "val". Only "val" may be empty."""
        if name == "train" and not self.train:
            raise DataError(
                f"{self.path}: no image is left for training. Set options.train_split, or lower "
                "options.val_fraction."
            )
        return self.train if name == "train" else self.val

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
        if (most := int(np.diff(self.val.offsets).max(initial=0))) > max_detections:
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
