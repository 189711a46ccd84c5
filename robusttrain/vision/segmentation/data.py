"""A folder of images and masks, read in place: its classes, splits and findings."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.datasets.audit import Audit, Finding
from robusttrain.vision.datasets.masks.class_table import IGNORE
from robusttrain.vision.datasets.masks.classes import read_classes
from robusttrain.vision.datasets.masks.decoding import COLOR_CODES
from robusttrain.vision.datasets.masks.demo import demo_folder
from robusttrain.vision.datasets.masks.findings import file_findings, mask_turns
from robusttrain.vision.datasets.masks.scan import SPLITS, FolderScan, scan_folder
from robusttrain.vision.datasets.masks.split_lists import UNLISTED
from robusttrain.vision.datasets.masks.stats import MaskStats, codes_of_rows
from robusttrain.vision.datasets.named import (
    ELSEWHERE,
    Notices,
    overlap_notices,
    validation_folders,
)
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.split import hold_out
from robusttrain.vision.datasets.walk import FileList, list_files
from robusttrain.vision.segmentation.augmentation import MaskAugmentation
from robusttrain.vision.segmentation.dataset import SegmentationDataset
from robusttrain.vision.segmentation.inference import Scaling
from robusttrain.wording import listed

_AUTO_IMAGE_SIZES = range(64, 513, 32)


@dataclass
class _Settings:
    data: str | None = None
    val_data: str | dict[str, str] | None = None
    images: str | None = None
    masks: str | None = None
    val_fraction: float = 0.2
    split_seed: int = 0
    classes: list[str] = field(default_factory=list)
    label_map: Any = None
    ignore_value: Any = "auto"
    mask_frame: str = "auto"
    image_size: int | str = "auto"
    resize: bool = True
    tile_size: int | str = "auto"


class SegmentationData:
    """`options` is any object with some of the DeepLab recipe's data options as attributes.

    Without `options.data` it is the generated demo set. `notify` is `Trainer.notify`.
    """

    def __init__(self, options: Any, notify: Callable[..., Any] | None = None) -> None:
        given = (one.name for one in fields(_Settings) if hasattr(options, one.name))
        self._settings = settings = _Settings(**{name: getattr(options, name) for name in given})
        self._files, self._scan, findings, self._sets = _read_folders(settings)
        self.val_names = [label[4:] for label in self._sets if label.startswith("val/")]
        stats = MaskStats(self._scan, self._files, settings)
        self._class_table, reading = read_classes(stats)
        self._turns, rotations = mask_turns(self._scan, self._files.root, settings.mask_frame)
        self._findings = [*findings, *stats.findings, *rotations]
        self._members, split_note = self._split()
        self.classes: list[str] = [one.name for one in self._class_table.classes]
        self.sizing = self._choose_sizing()
        self._pixel_counts = {name: self._count_pixels(one) for name, one in self._members.items()}
        self._notes = [self._describe_layout(), reading, split_note, self.sizing.describe()]
        self._report_empty_splits()
        if notify:
            self._announce(notify)

    def dataset(
        self, split: str, augmentation: MaskAugmentation | None = None
    ) -> SegmentationDataset | None:
        """Random crops with an `augmentation`, whole images without. None if "val" is empty.

        `split` may also be "test", or "val/NAME" for one of the sets in `val_names`.
        """
        notices = None if split in self._members else self._open_split(split)
        members = self._members[split] if split in self._members else self._sets[split]
        if split == "val" and not members.size:
            return None
        pixels = self._pixel_counts[split]
        counts = dict(zip(self.classes, pixels.tolist(), strict=True))
        return SegmentationDataset(
            root=self._files.root,
            images=PackedStrings(self._scan.images[index] for index in members),
            masks=PackedStrings(self._scan.masks[index] for index in members),
            turns=self._turns[members],
            codebook=self._class_table,
            sizing=self.sizing,
            augmentation=augmentation,
            summary=Audit(self._notes, counts, "pixels", self._findings),
            present=self._classes_in(members) if split == "train" else None,
            split_notices=notices,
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
        return description

    def _split(self) -> tuple[dict[str, np.ndarray], str]:
        scan, settings = self._scan, self._settings
        among = {name: scan.pairs["split"] == code for code, name in enumerate(SPLITS)}
        train, val = among["train"] | among[""], among["val"]
        source = listed(scan.facts["lists"], 3) or "the folders' names"
        how = "with options.val_data" if settings.val_data else f"by {source}"
        if not val.any() and among["test"].any():
            val, how = among["test"], f"{how}; there is no validation split, so the test split is"
            how += " scored"
        elif not val.any():
            val = np.zeros_like(train)
            val[train] = self._held_out(np.flatnonzero(train))
            train = train & ~val
            how = f"at random (options.val_fraction, options.split_seed={settings.split_seed})"
        if among[UNLISTED].any():
            names = [self._files.root / scan.images[i] for i in np.flatnonzero(among[UNLISTED])]
            message = "Labelled images that no split's list names are left out."
            self._findings.append(Finding("unlisted", message, names))
        line = f"{train.sum():,} images for training and {val.sum():,} for validation, split {how}"
        named = {f"val/{name}": self._sets[f"val/{name}"] for name in self.val_names}
        if named:
            line += f" ({', '.join(f'{label} {len(one):,}' for label, one in named.items())})"
        return {"train": np.flatnonzero(train), "val": np.flatnonzero(val), **named}, line

    def _open_split(self, split: str) -> Notices:
        """Refuses a split that cannot be scored. Returns what is to be said about it."""
        root, members = self._files.root, self._sets.get(split, np.zeros(0, np.int64))
        if not members.size:
            raise DataError(
                f"{root} has no {split} split with masks. It needs a folder named test, or a "
                f"test.txt. {ELSEWHERE}"
            )
        self._pixel_counts[split] = pixels = self._count_pixels(members)
        if not pixels.any():
            raise DataError(
                f"{root}: every pixel of the {len(members):,} {split} masks is ignored, as when "
                "their labels are withheld. Label them, or use `robusttrain predict`."
            )
        notices = [(f"{len(members):,} images in the {split} split", "data")]
        if np.count_nonzero(pixels) == 1:
            only = self.classes[pixels.argmax()]
            message = f"The {split} masks hold nothing but {only}. Are their labels withheld?"
            notices.append((message, "warning"))

        def files(chosen: np.ndarray) -> list[str]:
            return [os.path.join(root, self._scan.images[index]) for index in chosen]

        used = {label: files(one) for label, one in self._members.items()}
        if self.val_names:
            del used["val"]
        fix = "To keep it apart, give the data a val split or options.val_data, and train again."
        return notices + overlap_notices(split, files(members), used, fix)

    def _held_out(self, members: np.ndarray) -> np.ndarray:
        # By the bare name if that is unique, so that moving or converting files keeps the split.
        paths = [self._scan.images[index].rpartition(".")[0] for index in members]
        names = [path.rpartition("/")[2] for path in paths]
        names = names if len(set(names)) == len(names) else paths
        fraction, seed = self._settings.val_fraction, self._settings.split_seed
        held = hold_out(names, fraction, seed, self._scan.pairs["digest"][members].tolist())
        lopsided = not held.any() or held.mean() > (1 + fraction) / 2
        return hold_out(names, fraction, seed) if lopsided else held

    def _choose_sizing(self) -> Scaling:
        settings, pairs = self._settings, self._scan.pairs
        size = settings.image_size
        if isinstance(size, str):
            typical = float(np.median(np.minimum(pairs["width"], pairs["height"])))
            size = min(_AUTO_IMAGE_SIZES, key=lambda candidate: abs(candidate - typical))
        tile = 2 * size if isinstance(settings.tile_size, str) else settings.tile_size
        return Scaling(size, settings.resize, tile)

    def _values_in(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scan's row for each value of each mask, and that value's class."""
        rows = self._scan.values[np.isin(self._scan.values["pair"], members)]
        return rows, self._class_table.classify(codes_of_rows(rows, self._class_table.by_index))

    def _count_pixels(self, members: np.ndarray) -> np.ndarray:
        rows, classes = self._values_in(members)
        return np.bincount(classes, rows["count"], 256)[: len(self.classes)].astype(np.int64)

    def _classes_in(self, members: np.ndarray) -> np.ndarray:
        rows, classes = self._values_in(members)
        # In blurred masks, the blends at an edge may pass for a third class.
        kept = (classes != IGNORE) & (rows["solid" if self._class_table.tolerance else "count"] > 0)
        return np.stack([np.searchsorted(members, rows["pair"][kept]), classes[kept]])

    def _describe_layout(self) -> str:
        scan, settings = self._scan, self._settings
        place = self._files.root if settings.data or settings.val_data else "generated demo set"
        sizes = np.unique(scan.pairs[["width", "height"]]).tolist()
        ends = (min(sizes, key=np.prod), max(sizes, key=np.prod))
        span = " to ".join(dict.fromkeys(f"{width}x{height}" for width, height in ends))
        first = int(np.concatenate([*self._members.values(), [0]])[0])
        return (
            f"{place}: {len(scan.pairs):,} images of {span} with masks, "
            f"such as {scan.images[first]} with {scan.masks[first]}"
        )

    def _report_empty_splits(self) -> None:
        if not self._members["train"].size:
            message = (
                "Every image is for validation or testing. To train, add a train split, or set "
                "options.data to the split's own folder, to have that divided."
            )
            self._findings.append(Finding("no_training", message))
        if not self._members["val"].size:
            message = "There are no validation images, so nothing is scored. Set options.val_data."
            self._findings.append(Finding("no_validation", message))
        for split, members in self._members.items():
            if members.size and not self._pixel_counts[split].any():
                files = [self._files.root / self._scan.masks[index] for index in members]
                message = f"Every pixel of the {split} masks is ignored. See options.ignore_value."
                self._findings.append(Finding("all_ignored", message, files))

    def _announce(self, notify: Callable[..., Any]) -> None:
        for line in self._notes:
            notify(line, kind="data")
        for finding in self._findings:
            files = [str(file) for file in finding.files]
            where = f" ({listed(files, 2)})" if files else ""
            notify(finding.message + where, kind="data" if finding.level == "note" else "warning")


def _read_folders(
    settings: _Settings,
) -> tuple[FileList, FolderScan, list[Finding], dict[str, np.ndarray]]:
    """Also which pairs are the data's own test split, and which came from each `val_data`."""

    def read(folder: str | Path) -> tuple[FileList, FolderScan, list[Finding]]:
        files = list_files(folder)
        scan = scan_folder(files, settings.images, settings.masks)
        return files, scan, file_findings(scan, files)

    folders = validation_folders(settings.val_data)
    if settings.data or not folders:
        files, scan, findings = read(settings.data or demo_folder())
        sets = {"test": np.flatnonzero(scan.pairs["tested"])}
    else:
        label = next(iter(folders))
        files, scan, findings = read(folders.pop(label))
        sets = {label: np.arange(len(scan.pairs))}
    for label, folder in folders.items():
        val_files, val, val_findings = read(folder)
        sets[label] = np.arange(len(val.pairs)) + len(scan.pairs)
        scan, findings = _joined(scan, files.root, val, val_files.root), findings + val_findings
    scan.pairs = scan.pairs.copy()
    for label in sets.keys() - {"test"}:
        scan.pairs["split"][sets[label]] = SPLITS.index("val")
    return files, scan, findings, sets


def _joined(train: FolderScan, root: Path, val: FolderScan, val_root: Path) -> FolderScan:
    """One scan, whose `train` part has no validation images. `val`'s names become absolute."""
    val_images = [os.path.abspath(val_root / name) for name in val.images]
    val_masks = [os.path.abspath(val_root / name) for name in val.masks]
    taken = set(val_images)
    pairs, values = train.pairs.copy(), val.values.copy()
    inside = np.array([os.path.abspath(root / name) in taken for name in train.images])
    pairs["split"][inside | (pairs["split"] == SPLITS.index("val"))] = SPLITS.index("test")
    values["pair"] += len(pairs)
    labels = sorted({*train.facts["labels"], *val.facts["labels"]})
    return replace(
        train,
        images=PackedStrings([*train.images, *val_images]),
        masks=PackedStrings([*train.masks, *val_masks]),
        pairs=np.concatenate([pairs, val.pairs]),
        values=np.concatenate([train.values, values]),
        facts={**train.facts, "labels": labels},
    )
