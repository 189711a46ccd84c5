"""A folder of images and masks, read in place: its classes, splits and findings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.datasets.audit import NOT_READY, Audit, Notices
from robusttrain.vision.datasets.collection import Collection
from robusttrain.vision.datasets.findings import announce
from robusttrain.vision.datasets.masks.class_table import IGNORE
from robusttrain.vision.datasets.masks.classes import read_classes
from robusttrain.vision.datasets.masks.decoding import COLOR_CODES
from robusttrain.vision.datasets.masks.demo import demo_folder
from robusttrain.vision.datasets.masks.measuring import mask_turns
from robusttrain.vision.datasets.masks.stats import MaskStats, codes_of_rows
from robusttrain.vision.datasets.records import SPLITS
from robusttrain.vision.datasets.settings import ReadSettings, given_in
from robusttrain.vision.segmentation.augmentation import MaskAugmentation
from robusttrain.vision.segmentation.dataset import SegmentationDataset
from robusttrain.vision.segmentation.inference import Scaling
from robusttrain.wording import listed

_AUTO_IMAGE_SIZES = range(64, 513, 32)


class SegmentationData:
    """`options` is any object with some of the DeepLab recipe's options as attributes.

    Without `options.data` it is the generated demo set. `notify` is `Trainer.notify`.
    """

    def __init__(self, options: Any, notify: Callable[..., Any] | None = None) -> None:
        self._settings = settings = ReadSettings(**given_in(options, "segmentation"), draws=True)
        self._all = found = Collection(settings, demo_folder)
        self._scan, self._members, self.val_names = found.scan, found.members, found.val_names
        stats = MaskStats(found.scan, settings, found.findings)
        self._class_table, reading = read_classes(stats, found.scan.facts["map_files"])
        self.classes: list[str] = [one.name for one in self._class_table.classes]
        self.sizing = self._choose_sizing(options)
        self._pixel_counts = {name: self._count_pixels(one) for name, one in self._members.items()}
        self._turns = self._choose_turns()
        self._report_empty_splits()
        self._findings = found.listed_findings()
        self._notes = [self._describe_layout(), reading, found.split_note, self.sizing.describe()]
        self._notes += found.further_notes
        if notify:
            announce(notify, self._notes, self._findings)

    def dataset(
        self, split: str, augmentation: MaskAugmentation | None = None
    ) -> SegmentationDataset | None:
        """Random crops with an `augmentation`, whole images without. None if "val" is empty.

        `split` may also be "test", or "val/NAME" for one of the sets in `val_names`.
        """
        members, notices = (
            (self._members[split], None) if split in self._members else self._open_split(split)
        )
        if split == "val" and not members.size:
            return None
        pixels = self._pixel_counts[split]
        counts = dict(zip(self.classes, pixels.tolist(), strict=True))
        return SegmentationDataset(
            root=self._scan.root,
            images=self._scan.images.select(members),
            masks=self._scan.sources.select(members),
            turns=self._turns[members],
            codebook=self._class_table,
            sizing=self.sizing,
            augmentation=augmentation,
            summary=Audit(self._notes, counts, "pixels", self._findings),
            present=self._classes_in(members) if split == "train" else None,
            split_notices=notices,
            drawings=self._scan.extras.select(members),
            bands=self._settings.bands,
        )

    def class_weights(self, choice: list[float] | str | None) -> list[float] | None:
        """A checked list; or, for "balanced", the inverse square root of each class's share."""
        if choice == "balanced":
            counts = self._pixel_counts["train"]
            share = np.maximum(counts / max(counts.sum(), 1), 1e-4)
            return (share**-0.5 / (share**0.5).sum()).tolist()
        if choice is not None and (len(choice) != len(self.classes) or not any(choice)):
            raise ConfigError(
                f"options.class_weights is {choice}, but needs a weight for each of the "
                f"{len(self.classes)} classes, not all of them 0: {listed(self.classes, 12)}."
            )
        return None if choice is None else [float(weight) for weight in choice]

    def describe(self) -> dict[str, Any]:
        """The data's part of a weights file's description."""
        classes = self._class_table.classes
        description: dict[str, Any] = {"classes": self.classes, "sizing": vars(self.sizing)}
        if all(one.color for one in classes):
            description["colors"] = [list(one.color or ()) for one in classes]
        values = [one.codes[0] if one.codes else COLOR_CODES for one in classes]
        if max(values) < COLOR_CODES:
            description["mask_values"] = values
        return description | ({"bands": self._settings.bands} if self._settings.bands else {})

    def _open_split(self, split: str) -> tuple[np.ndarray, Notices]:
        """Refuses a split that cannot be scored. Also gives what is to be said about it."""
        members, notices = self._all.further_split(split)
        self._pixel_counts[split] = pixels = self._count_pixels(members)
        if not pixels.any():
            raise DataError(
                f"{self._scan.root}: every pixel of the {len(members):,} {split} masks is ignored, "
                "as when their labels are withheld. Label them, or use `robusttrain predict`."
            )
        if np.count_nonzero(pixels) == 1:
            only = self.classes[pixels.argmax()]
            message = f"The {split} masks hold nothing but {only}. Are their labels withheld?"
            notices.insert(1, (message, "warning"))
        return members, notices

    def _choose_turns(self) -> np.ndarray:
        table, findings = self._scan.table, self._all.findings
        turns, how = mask_turns(table, self._settings.mask_frame)
        for index in (
            np.flatnonzero(table["orientation"] != 1) if self._scan.facts["as_masks"] else ()
        ):
            kind = "exif_rotation" if table["frame"][index] else "exif_ambiguous"
            findings.add(kind, self._scan.images[index], detail=how)
        return turns

    def _choose_sizing(self, options: Any) -> Scaling:
        table = self._scan.table
        size, tile = (getattr(options, name, "auto") for name in ("image_size", "tile_size"))
        if isinstance(size, str):
            typical = float(np.median(np.minimum(table["width"], table["height"])))
            size = min(_AUTO_IMAGE_SIZES, key=lambda candidate: abs(candidate - typical))
        tile = 2 * int(size) if isinstance(tile, str) else tile
        return Scaling(int(size), getattr(options, "resize", True), tile)

    def _values_in(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scan's row for each value of each mask, and that value's class."""
        rows = self._scan.rows[np.isin(self._scan.rows["image"], members)]
        return rows, self._class_table.classify(codes_of_rows(rows, self._class_table.by_index))

    def _count_pixels(self, members: np.ndarray) -> np.ndarray:
        rows, classes = self._values_in(members)
        return np.bincount(classes, rows["count"], 256)[: len(self.classes)].astype(np.int64)

    def _classes_in(self, members: np.ndarray) -> np.ndarray:
        rows, classes = self._values_in(members)
        # In blurred masks, the blends at an edge may pass for a third class.
        kept = (classes != IGNORE) & (rows["solid" if self._class_table.tolerance else "count"] > 0)
        return np.stack([np.searchsorted(members, rows["image"][kept]), classes[kept]])

    def _describe_layout(self) -> str:
        scan, settings = self._scan, self._settings
        place = scan.root if settings.data or settings.val_data else "generated demo set"
        sizes = np.unique(scan.table[["width", "height"]]).tolist()
        ends = (min(sizes, key=np.prod), max(sizes, key=np.prod))
        span = " to ".join(dict.fromkeys(f"{width}x{height}" for width, height in ends))
        first = int(np.concatenate([self._members["train"], self._members["val"], [0]])[0])
        return (
            f"{place}: {len(scan.table):,} images of {span} with masks, "
            f"such as {scan.images[first]} with {scan.sources[first]}"
        )

    def _report_empty_splits(self) -> None:
        findings, train = self._all.findings, self._members["train"]
        own = "val" if (self._scan.table["splits"] & SPLITS["val"]).any() else "test"
        findings.add("no_training", count=not train.size, detail=own)
        findings.add("no_validation", count=not self._members["val"].size)
        for split, members in self._members.items():
            if not self._pixel_counts[split].any():
                findings.add_each("all_ignored", self._scan.sources.select(members), split)
        is_bare = train.size > 0 and np.count_nonzero(self._pixel_counts["train"]) < 2
        findings.add(NOT_READY, "", is_bare, "the training masks show fewer than two classes")
