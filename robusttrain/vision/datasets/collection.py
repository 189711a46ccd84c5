"""The labelled images of options.data and options.val_data, divided into splits."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.datasets.audit import Finding, Notices
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.formats.parsing import class_name
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.scan import STRINGS, FolderScan, scan_folder
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.vision.datasets.split import Divider, OldDivider
from robusttrain.vision.drawing import BACKGROUND_NAMES


class Collection:
    """`scan` joins all the folders. `members` has the images of "train", "val" and "val/NAME"."""

    def __init__(self, settings: ReadSettings, demo_folder: Callable[[], Path]) -> None:
        self.settings, self.findings = settings, Findings()
        folders = _validation_folders(settings.val_data)
        self.val_names = [label.removeprefix("val/") for label in folders if label != "val"]
        if settings.data or not (folders and settings.draws):
            folders = {"train": settings.data or demo_folder(), **folders}
        names = [class_name(name) for name in settings.classes or ()]
        names = names[settings.draws and bool(names) and names[0].lower() in BACKGROUND_NAMES :]
        self.scans: dict[str, FolderScan] = {}
        for label, folder in folders.items():
            scan = self.scans[label] = scan_folder(folder, settings, names)
            prefix = f"{scan.root.absolute()}/" * (len(self.scans) > 1)
            self.findings.merge(Findings(scan.facts["findings"]), prefix)
            # YOLO's class numbers get the training set's names, unless a folder has its own.
            if (
                len(self.scans) == 1
                and scan.facts["named_by"]
                and not (names and settings.old_rules)
            ):
                names = scan.facts["labels"]
        numbered = [
            x
            for x in self.scans.values()
            if x.facts["format"] == "yolo" and not x.facts["named_by"]
        ]
        named = [x for x in self.scans.values() if not all(map(str.isdecimal, x.facts["labels"]))]
        if numbered and named and not (settings.old_rules or settings.label_map):
            raise DataError(
                f"{numbered[0].root}: has class numbers without names, but {named[0].root} has "
                "names. Give the names of 0, 1 and so on, in options.classes."
            )
        self.scan = _joined(list(self.scans.values()))
        kind = OldDivider if settings.old_rules else Divider
        self._divider = kind(self.scan, self.scans, settings, self.findings)
        self.members, self.split_note = self._divider.divide()
        self.further_notes = []
        if named_by := self.scan.facts["named_by"]:
            self.further_notes += [f"The class numbers are named from 0, as {named_by} lists them."]
        if settings.old_rules:
            self.further_notes += [
                "This run began with an earlier release, and keeps its rules for images and splits."
            ]

    def further_split(self, name: str) -> tuple[np.ndarray, Notices]:
        """The images of a split such as "test", and what to say when it is scored."""
        members = self._divider.named(name)
        used = {label: self.paths(one) for label, one in self.members.items()}
        if self.val_names:
            del used["val"]
        fix = "To keep it apart, give the data a train and a val split, and train again."
        notices = [(f"{len(members):,} images in the {name} split", "data")]
        return members, notices + _overlap_notices(name, self.paths(members), used, fix)

    def paths(self, members: np.ndarray) -> list[str]:
        root = os.path.join(self.scan.root, "")
        is_joined = len(self.scans) > 1
        return [
            n if is_joined and os.path.isabs(n) else root + n
            for n in self.scan.images.select(members)
        ]

    def listed_findings(self) -> list[Finding]:
        return self.findings.listed(self.settings, self.scan.root, self.scan.facts["as_masks"])


def _joined(scans: list[FolderScan]) -> FolderScan:
    """The names in all but the first become absolute."""
    first, *others = scans
    if not others:
        return first
    strings: dict[str, list[Any]] = {key: getattr(first, key).each_raw() for key in STRINGS}
    rows, labels = [first.rows], list(first.facts["labels"])
    for scan in others:
        rows.append(scan.rows.copy())
        rows[-1]["image"] += len(strings["images"])
        labels += [name for name in scan.facts["labels"] if name not in {*labels}]
        if "label" in (scan.rows.dtype.names or ()):
            places = np.array([labels.index(name) for name in scan.facts["labels"]], np.int32)
            rows[-1]["label"] = places[scan.rows["label"]]
        strings["extras"] += scan.extras.each_raw()
        for key in ("images", "sources"):
            strings[key] += [f"{os.path.abspath(scan.root)}/{name}" for name in getattr(scan, key)]
    table, facts = np.concatenate([scan.table for scan in scans]), {**first.facts, "labels": labels}
    packed: dict[str, Any] = {key: PackedStrings(values) for key, values in strings.items()}
    return replace(first, table=table, rows=np.concatenate(rows), facts=facts, **packed)


def _validation_folders(val_data: Any) -> dict[str, Any]:
    """{"val": folder} for one, and {"val/NAME": folder} for a mapping."""
    if not isinstance(val_data, Mapping):
        return {"val": val_data} if val_data else {}
    if unfit := [name for name in val_data if not name or "/" in str(name)]:
        raise ConfigError(f"options.val_data: {unfit[0]!r} is no name. Give one without a slash.")
    return {f"val/{name}": folder for name, folder in val_data.items()}


def _overlap_notices(
    split: str, files: Iterable[str], used: Mapping[str, Iterable[str]], fix: str
) -> Notices:
    """`used` has the images of "train" and of each validation set. `fix` says how to part them."""
    real, notices = {file: os.path.realpath(file) for file in files}, []
    own = set(real.values())
    names = {os.path.basename(file) for file in (*real, *own)}  # a link may have another name
    shared = {
        label: own & {os.path.realpath(file) for file in others if os.path.basename(file) in names}
        for label, others in used.items()
    }
    if shared["train"] and own == set().union(*shared.values()):
        raise DataError(
            f"All {len(own):,} images of the {split} split are trained on or used for validation, "
            f"so a score on them says nothing. {fix}"
        )
    for label, both in shared.items():
        share = "All" if both == own else f"{len(both):,} of the"
        which = f"{share} {len(own):,} images of the {split} split"
        if both and label == "train":
            notices.append((f"{which} are trained on too, which flatters the score.", "warning"))
        elif both:
            use = "validation" if label == "val" else f"validation ({label})"
            effect = "which chooses the best weights, so this is not a score on unseen data"
            notices.append((f"{which} are already used for {use}, {effect}. {fix}", "warning"))
    return notices
