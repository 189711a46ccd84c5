"""A detection data set, found and read in place."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.checkpoint.weights import class_path
from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import NOT_READY, Notices
from robusttrain.vision.datasets.boxes.annotations import CROWD, Annotations
from robusttrain.vision.datasets.boxes.demo import demo_folder
from robusttrain.vision.datasets.collection import Collection
from robusttrain.vision.datasets.findings import announce, note_similar_classes
from robusttrain.vision.datasets.formats.parsing import class_name
from robusttrain.vision.datasets.masks.label_maps import from_option
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.settings import ReadSettings, given_in
from robusttrain.wording import listed


class DetectionData:
    """Images with boxes, or with shapes that boxes are put around; with no `data`, a demo set.

    `settings` are the other fields of `DetectionOptions`. The scan is cached. `val_data` may map
    names to folders; `val` is then the first of them.
    """

    def __init__(
        self,
        data: str | Path | None,
        val_data: str | Path | Mapping[str, str | Path] | None = None,
        **settings: Any,
    ) -> None:
        self.is_demo = data is None
        self.path = demo_folder() if data is None else Path(data)
        given: dict[str, Any] = {"data": self.path, "val_data": val_data, **settings}
        self._all = found = Collection(ReadSettings(**given), demo_folder)
        self.val_names, self.bands = found.val_names, found.settings.bands
        self.classes, self._class_of = self._choose_classes()
        labels = [f"val/{name}" for name in self.val_names] or ["val"]
        self.train = self._annotations("train", found.members["train"])
        self._sets = {label: self._annotations(label, found.members[label]) for label in labels}
        self.val = self._sets[labels[0]]
        self._ids = {label: self._ids_of(label, found.members[label]) for label in labels}
        self.category_ids: list[int | str] = self._ids[labels[0]]
        self._other_splits: dict[str, tuple[Annotations, Notices]] = {}
        splits = {"train": self.train, **self._sets}
        self._report_classes(splits)
        counts = "; ".join(
            f"{k} {len(v):,} images, {len(v.boxes):,} boxes" for k, v in splits.items()
        )
        self.notes = [
            f"Read {found.scan.root} as {found.scan.facts['title']}: {counts}.",
            found.split_note,
            f"Classes ({len(self.classes)}): {listed(self.classes, 12)}.",
            *found.further_notes,
        ]
        self.findings = found.listed_findings()

    @classmethod
    def from_options(cls, options: Any) -> "DetectionData":
        """From a trainer's options: `data`, and whichever of the others it has."""
        return cls(**given_in(options, "detection"))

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
            members, notices = self._all.further_split(name)
            if not len((found := self._annotations(name, members)).boxes):
                raise DataError(
                    f"{self.path}: none of the {len(found):,} images of the {name} split has a box "
                    f"of the classes {listed(self.classes, 12)}. Label them, or use "
                    "`robusttrain predict`."
                )
            self._other_splits[name], self._ids[name] = (
                (found, notices),
                self._ids_of(name, members),
            )
        return self._sets[name] if name in self._sets else self._other_splits[name][0]

    def scored(self, label: str) -> Annotations:
        """Like `split`, but a set that this data has not given out is its validation set."""
        return self.split(label if label in self._sets or label in self._other_splits else "val")

    def ids_in(self, label: str) -> list[int | str]:
        """The classes' ids in that set's own labels."""
        return self._ids.get(label, self.category_ids)

    def split_notices(self, name: str) -> Notices | None:
        """What to say when a split such as "test" is scored. None for "train" and "val"."""
        return self._other_splits[name][1] if name in self._other_splits else None

    def natural_size(self, limit: int) -> int:
        """The longer side of the typical image, up to `limit`, as a multiple of 32."""
        typical = np.median(np.concatenate([self.train.sizes, self.val.sizes]).max(1))
        return int(np.clip(np.ceil(typical / 32) * 32, 128, limit))

    def announce(self, notify: Callable[..., None], max_detections: int = 100) -> None:
        """Say how the data was read, and what was repaired or left out."""
        if self.is_demo:
            notify("No options.data: using a generated demo set, with no download.", kind="data")
        announce(notify, self.notes, self.findings)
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
            **({"bands": self.bands} if self.bands else {}),
            **own,
        }

    def _choose_classes(self) -> tuple[list[str], np.ndarray]:
        """The classes, and the class of each of the scan's labels, or -1."""
        scan, settings = self._all.scan, self._all.settings
        labels = scan.facts["labels"]
        named = dict(zip(labels, labels, strict=True))
        if settings.label_map and not scan.facts["has_used_label_map"]:
            entries = from_option(settings.label_map, scan.root).entries
            mapped = {entry.label or entry.name: entry.name for entry in entries}
            is_renaming = isinstance(settings.label_map, Mapping) and mapped.keys() & named.keys()
            unused = sorted(map(str, mapped.keys() - named.keys()))
            self._all.findings.add("unused_name", count=len(unused), detail=", ".join(unused))
            named = named | mapped if is_renaming else mapped
        elif scan.facts["format"] == "masks" and settings.classes:
            named = {"object": class_name(settings.classes[-1])}
        classes = list(
            dict.fromkeys(map(class_name, settings.classes or filter(None, named.values())))
        )
        if not labels:
            raise DataError(
                f"{scan.root / scan.sources[0]}: gives no box with a class, nor does another "
                "file. Label some objects, or export them with their classes."
            )
        if not {*classes} & {*map(named.get, labels)}:
            option = "options.classes" if settings.classes else "options.label_map"
            raise DataError(
                f"{option}: none of them is in {scan.root}, whose classes are {listed(labels, 30)}."
            )
        note_similar_classes(self._all.findings, [] if settings.classes else classes)
        places = {name: place for place, name in enumerate(classes)}
        return classes, np.array([places.get(named.get(x, ""), -1) for x in labels], np.int64)

    def _annotations(self, label: str, members: np.ndarray) -> Annotations:
        scan, findings = self._all.scan, self._all.findings
        table, is_member = scan.table[members], np.zeros(len(scan.table), bool)
        is_member[members] = True
        rows = scan.rows.compress(is_member[scan.rows["image"]])
        if (is_other := self._class_of[rows["label"]] < 0).any():
            findings.add_each("other_class", scan.images.select(rows["image"][is_other]))
            rows = rows.compress(~is_other)
        counts = np.bincount(rows["image"], minlength=len(is_member))[members]
        findings.add_each("empty_image", (scan.images[index] for index in members[counts == 0]))
        ids, are_numbers = scan.extras.select(members), table["id_is_number"]
        # Ids repeat in files that were merged, and with one name in several folders.
        if len(set(ids.each_raw())) < len(ids):
            inside = f"{os.path.abspath(self._all.scans.get(label, scan).root)}/"
            ids = PackedStrings(name.removeprefix(inside) for name in scan.images.select(members))
            are_numbers = np.zeros(len(ids), bool)
        return Annotations(
            PackedStrings(self._all.paths(members)),
            ids,
            np.ascontiguousarray(are_numbers),
            np.stack([table["height"], table["width"]], axis=1).astype(np.int64),
            np.concatenate([[0], np.cumsum(counts)]),
            rows["box"].copy(),
            self._class_of[rows["label"]],
            rows["area"].copy(),
            rows["flag"].copy(),
        )

    def _ids_of(self, label: str, members: np.ndarray) -> list[int | str]:
        """The classes' ids in the scored set's own label file."""
        scan = self._all.scans.get(label, self._all.scan)
        source = self._all.scan.sources[members[0]] if members.size else ""
        in_file = scan.facts["ids_by_source"].get(
            source.removeprefix(f"{os.path.abspath(scan.root)}/"), {}
        )
        known = self._all.scan.facts["ids"] | scan.facts["ids"] | in_file
        return [known.get(name, name) for name in self.classes]

    def _report_classes(self, splits: dict[str, Annotations]) -> None:
        findings, labels = self._all.findings, np.concatenate([x.labels for x in splits.values()])
        for label in np.flatnonzero(np.bincount(labels, minlength=len(self.classes)) == 0):
            findings.add("unused_class", self.classes[label])
        for name, split in splits.items():
            is_bare = len(split) > 0 and bool((split.flags == CROWD).all())
            findings.add("split_without_boxes", name, is_bare)
            findings.add(NOT_READY, "", is_bare and name == "train", "no box can be trained on")
