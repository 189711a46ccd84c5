"""Read one folder's labels, open each image once, and keep the result as cached arrays."""

import hashlib
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets import alignment
from robusttrain.vision.datasets.alignment import LabelledImage
from robusttrain.vision.datasets.boxes.repair import pack
from robusttrain.vision.datasets.cache import Scan, cached_scan
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats import yolo_manifest
from robusttrain.vision.datasets.formats.choice import read_labels
from robusttrain.vision.datasets.formats.reading import FORMATS, is_about_the_set
from robusttrain.vision.datasets.images import count_pages, inspect_image, is_image_name
from robusttrain.vision.datasets.masks.label_maps import find_file, find_label_maps
from robusttrain.vision.datasets.masks.measuring import measure
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.readiness import judge
from robusttrain.vision.datasets.records import SPLITS, Labels, Record
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.vision.datasets.walk import FileList, list_files

IMAGE = np.dtype(
    [
        *[(name, "i4") for name in ("width", "height", "orientation", "splits")],
        ("is_labelled", "?"),
        ("id_is_number", "?"),
        # Hashes: of the file's path, of its pixels, and of the photograph or stack that it is from.
        *[(name, "i8") for name in ("file", "digest", "origin")],
        ("frame", "i1"),  # the mask's size fits: 1 the upright image, -1 the stored one, 0 both
        ("stored_fit", "f4"),  # above 0 if its outlines fit the stored image's edges better
        ("kind", "i1"),
        ("lossy", "?"),
    ]
)
STRINGS = ("images", "sources", "extras")
_DECIDED_LATER = "data val_data train_split val_split val_fraction split_seed classes ignore_value"
_UNUSABLE = ("unreadable", "not_a_mask", "mask_shape", "turned_image")
_COPY = re.compile(r"([^/]*)\.rf\.\w+\.\w+$|(.*)#\d+$")


@dataclass
class FolderScan:
    files: FileList
    table: np.ndarray  # of IMAGE
    rows: np.ndarray  # each image's boxes, or the values of its mask
    facts: dict[str, Any]
    images: PackedStrings
    sources: PackedStrings  # its label file or mask
    extras: PackedStrings  # its id for detection, and its encoded shapes for segmentation

    @property
    def root(self) -> Path:
        return self.files.root


def scan_folder(data: str | Path, settings: ReadSettings, names: list[str]) -> FolderScan:
    """`names` are for YOLO's class numbers."""
    root, chosen = _locate(Path(data).expanduser())
    files = list_files(root if settings.draws else root.absolute())
    key = {k: v for k, v in asdict(settings).items() if k not in _DECIDED_LATER.split()}
    key |= {"label_map": None, "object_masks": settings.object_masks is True}
    # Only YOLO needs the names during the scan. For other formats, new names need no new scan.
    if not all(is_about_the_set(name) for name in files.names if name.endswith((".txt", ".TXT"))):
        key["names"] = names, str(settings.label_map)
    # These two may lie outside the folder, whose own files the cache watches.
    for file in (chosen, settings.label_map if "names" in key else None):
        with suppress(DataError):
            if isinstance(file, str | Path):
                key[f"time of {file}"] = find_file(str(file), root).stat().st_mtime_ns
    chosen = chosen and (chosen if settings.draws else chosen.absolute())
    scan = cached_scan(
        "folder", files, [key, chosen], lambda: _scan(DataFolder(files, settings), chosen, names)
    )
    strings = {name: PackedStrings.from_arrays(scan.arrays, name) for name in STRINGS}
    return FolderScan(files, scan.arrays["table"], scan.arrays["rows"], scan.facts, **strings)


def _locate(path: Path) -> tuple[Path, Path | None]:
    """The folder to list, and the label file or data.yaml if that is what was given."""
    if not path.is_file():
        with suppress(DataError):  # a data.yaml that is missing, or is reported later
            root = yolo_manifest.root_named_in(path.absolute() / "data.yaml")
            if not root.is_relative_to(path.absolute()) and not root.is_relative_to(path.resolve()):
                return root, path.absolute() / "data.yaml"
        return path, None
    path = path.absolute()
    if path.suffix.lower() in (".yaml", ".yml"):
        return yolo_manifest.root_named_in(path), path
    if path.suffix.lower() not in (".json", ".xml", ".csv", ".tsv"):
        raise DataError(
            f"{path}: is not a folder, a JSON, XML or CSV file of labels, or a data.yaml."
        )
    # The images may be in the folder above, as with annotations/a.json beside images/.
    home = path.parent
    if re.search("anno|label|json", home.name.lower()):
        is_beside = not any(map(is_image_name, os.listdir(home)))
    else:
        has_images = any(is_image_name(name) for *_, names in os.walk(home) for name in names)
        is_beside = not has_images and any(home.parent.glob("[iI]m[ag]*/"))
    return home.parent if is_beside else home, path


def _scan(folder: DataFolder, chosen: Path | None, names: list[str]) -> Scan:
    settings, root = folder.settings, folder.root
    labels = read_labels(folder, chosen, names)
    findings, form = labels.findings, labels.format
    findings.add_each("skipped_path", folder.files.skipped)
    as_masks = settings.draws and form in ("masks", "class folders", "labelme")
    absent = _absent_splits(root, labels)
    items = _open_images(folder, labels)
    opened = len(items) + findings.count("unreadable")
    if not as_masks:
        items = _aligned(items, root, settings, findings)
    if settings.draws:
        items, rows = measure(items, root, form, as_masks, findings)
        if 2 * len(items) < opened or not items:
            kind = max(_UNUSABLE, key=findings.count)
            raise DataError(
                f"{root}/{findings.first(kind)} {opened - len(items)} of the {opened} pairs cannot "
                "be used. If these are not the images and masks, set options.images and "
                "options.masks."
            )
    records = [item.record for item in items] if settings.draws else labels.records
    for place, name in enumerate(sorted({name for one in records for name in one.names}), 1):
        labels.classes.setdefault(name, place)
    if not settings.draws:
        rows = pack(items, list(labels.classes), root, settings, findings)
    judge(items, settings, findings)
    facts = {
        "format": form,
        "title": FORMATS[form].title if form in FORMATS else form,
        "as_masks": as_masks,
        "labels": list(labels.classes),
        "ids": labels.classes,
        "ids_by_source": labels.ids_by_source,
        "has_used_label_map": form == "yolo" and isinstance(settings.label_map, str),
        "map_files": find_label_maps(folder.names) if form == "masks" else [],
        "split_source": labels.split_source,
        "named_by": labels.named_by,
        "absent": absent,
        "findings": findings.kinds,
    }
    return Scan(facts, {"rows": rows, **_arrays(items, root.resolve(), settings.draws)})


def _absent_splits(root: Path, labels: Labels) -> dict[str, str]:
    """For each split that has labels but none of their images: the error for using it."""
    missing = [record for record in labels.records if record.image is None]
    labels.findings.add_each("missing_image", (record.place for record in missing))
    present = np.bitwise_or.reduce([0, *(one.splits for one in labels.records if one.image)])
    absent = {}
    for name, bit in {"": -1, **SPLITS}.items():
        own = [record for record in missing if record.splits & bit or not name]
        if own and (not present & bit if name else len(own) == len(labels.records)):
            absent[name] = (
                f"none of the {len(own):,} labelled images is there, such as "
                f"{own[0].wanted or own[0].id} of {own[0].source}. Set options.data to a folder "
                "that holds both the images and their labels."
            )
    if "" in absent:
        raise DataError(f"{root}: {absent['']}")
    return absent


def _open_images(folder: DataFolder, labels: Labels) -> list[LabelledImage]:
    root, settings, findings = folder.root, folder.settings, labels.findings
    may_be_stacks = labels.format == "masks" and settings.draws and not settings.old_rules

    def inspect(record: Record) -> list[LabelledImage]:
        """The image, or its pages if its mask has as many."""
        pages = count_pages(f"{root}/{record.source}") if may_be_stacks else 1
        parts = [record]
        if pages > 1:
            if (own := count_pages(f"{root}/{record.image}")) != pages:
                raise DataError(
                    f"{record.source}: has {pages} pages, but its image has {own}. Save one mask "
                    "for each page, with a value for each class."
                )
            ends = (f"#{page + 1}" for page in range(pages))
            parts = [
                replace(record, image=f"{record.image}{x}", source=record.source + x) for x in ends
            ]
        return [LabelledImage(x, inspect_image(f"{root}/{x.image}", settings.bands)) for x in parts]

    records = sorted((one for one in labels.records if one.image), key=lambda one: str(one.image))
    items, results = [], map_with_progress(inspect, records, "Scanning images")
    for record, result in zip(records, results, strict=True):
        if isinstance(result, DataError):
            findings.add("unreadable", str(result).removeprefix(f"{root}/"))
        else:
            findings.add("stack", str(record.image), len(result) > 1)
            items += result
    if not items:
        raise DataError(f"{root}: no image can be read. {findings.first('unreadable')}")
    return items


def _aligned(
    items: list[LabelledImage], root: Path, settings: ReadSettings, findings: Findings
) -> list[LabelledImage]:
    """Each split is decided by itself, since they often come from different hands."""
    by_split, usable = defaultdict(list), set[int]()
    for item in items:
        by_split[item.record.splits].append(item)
    for members in by_split.values():
        alignment.resolve_turns(members, settings, root, findings)
        kept = alignment.resolve_scales(members, settings.declared_size, root, findings)
        usable.update(map(id, kept))
    return [item for item in items if id(item) in usable]


def _arrays(items: list[LabelledImage], root: Path, draws: bool) -> dict[str, np.ndarray]:
    def hashed(text: str) -> int:
        return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=7).digest(), "big")

    def row(item: LabelledImage) -> tuple[Any, ...]:
        facts, record, name = item.facts, item.record, str(item.record.image)
        copy = (".rf." in name or "#" in name) and _COPY.search(name)
        origin = hashed(copy[1] or copy[2] or "") if copy else 0
        is_labelled = bool(record.boxes) or (draws and not item.drawing)
        sizes = facts.width, facts.height, facts.orientation, record.splits
        hashes = hashed(f"{root}/{name}"), origin if copy and copy[2] else facts.digest, origin
        return *sizes, is_labelled, isinstance(record.id, int), *hashes, *item.mask_facts

    arrays = {"table": np.array(list(map(row, items)), IMAGE)}
    texts = [
        (x.record.image, x.record.source, x.drawing if draws else str(x.record.id)) for x in items
    ]
    for place, name in enumerate(STRINGS):
        arrays |= PackedStrings(own[place] or b"" for own in texts).to_arrays(name)
    return arrays
