"""The table of formats. Each label file is read in the format that its content shows."""

import csv
import posixpath
import re
import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from robusttrain.errors import DataError
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats import (
    coco,
    cvat,
    labelme,
    supervisely,
    tables,
    via,
    voc,
    yolo,
)
from robusttrain.vision.datasets.formats.parsing import (
    MAX_DATASET_FILE_BYTES,
    MAX_LABEL_FILE_BYTES,
    LabelFile,
    fields_of,
    read_label_text,
)
from robusttrain.vision.datasets.formats.yolo_manifest import Manifest, is_name_list, read_manifest
from robusttrain.vision.datasets.naming import count_mask_words, folder_of, split_of
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.records import SPLITS, Labels
from robusttrain.vision.datasets.split_lists import is_split_list

_FAULTS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_PEEK = 65536
_DOCUMENT = re.compile(r"(^|/)(readme[^/]*|licen[cs]e)\.txt$", re.IGNORECASE)
_OTHER_COCO_TASKS = re.compile(
    r"(^|/)(captions|person_keypoints|stuff|panoptic|image_info)_.*json$"
)


class Format(NamedTuple):
    title: str
    suffixes: tuple[str, ...]
    per_image: bool  # else one file labels many images
    read: Callable[[LabelFile], None]
    is_in: Callable[[str], Any]  # given the start and the end of a file


def _has(*patterns: str) -> Callable[[str], bool]:
    searches = [re.compile(pattern, re.IGNORECASE).search for pattern in patterns]
    return lambda text: all(search(text) for search in searches)


def _has_row(test: Callable[[list[str]], bool]) -> Callable[[str], bool]:
    return lambda text: any(test(fields_of(row)) for row in text.lstrip().split("\n", 6)[:6])


JSON, XML, TEXT, CSV = (".json",), (".xml",), (".txt",), (".csv", ".tsv")
_OBJECTS, _COCO = r'"objects"\s*:', r'"(images|annotations|categories)"\s*:\s*\['
# A file is in the first format that fits.
FORMATS = {
    "labelme": Format("labelme JSON", JSON, True, labelme.read, _has(r'"shapes"\s*:')),
    "isat": Format("ISAT JSON", JSON, True, labelme.read_isat, _has(_OBJECTS, r'"info"\s*:')),
    "supervisely": Format(
        "Supervisely JSON", JSON, True, supervisely.read, _has(_OBJECTS, r'"size"\s*:')
    ),
    "via": Format("VIA", JSON + CSV, False, via.read, _has('shape_attributes|"_via_img_metadata"')),
    "coco": Format("COCO JSON", JSON, False, coco.read, _has(_COCO)),
    "voc": Format("VOC XML", XML, True, voc.read, _has(r"<annotation[\s>]")),
    "cvat": Format("CVAT XML", XML, False, cvat.read, _has(r"<annotations[\s>]")),
    "csv": Format("CSV", CSV, False, tables.read_csv, tables.header_of),
    "yolo": Format("YOLO", TEXT, True, yolo.read, _has_row(yolo.is_yolo)),
    "kitti": Format("KITTI", TEXT, True, tables.read_kitti, _has_row(tables.is_kitti)),
    "dota": Format("DOTA", TEXT, True, tables.read_dota, _has_row(tables.is_dota)),
}


def is_about_the_set(name: str) -> bool:
    return bool(_DOCUMENT.search(name[-40:])) or is_name_list(name) or is_split_list(name)


class LabelReader:
    """Reads the files that may be in the format that is `asked` for, or in any."""

    def __init__(
        self, folder: DataFolder, chosen: Path | None, asked: str, names: list[str]
    ) -> None:
        self.folder, self.manifest = folder, Manifest()
        self.found: dict[str, Labels] = {}
        self.problems: dict[str, str] = {}  # of the files that are empty, or not even text
        self._format_of: dict[str, str] = {}  # by file; "" if it fits no format
        self._about_images: set[str] = set()  # they fit no format, but name a split and images
        sources = self._sources(asked) if asked != "masks" else []
        if chosen and asked != "yolo":
            sources = [chosen.relative_to(folder.root).as_posix()]
        self._manifest_error: DataError | None = None
        try:
            if any(name.lower().endswith(TEXT) for name in sources):
                self.manifest = read_manifest(folder, chosen, names)
        except DataError as error:  # it matters only if the labels turn out to be YOLO's
            self._manifest_error = error
        self._read(sources, "")

    def complete(self, name: str) -> Labels:
        """With the files that must be in this format too, though they are empty or damaged."""
        chosen, folder = FORMATS[name], self.folder
        homes = {folder_of(source) for source, known in self._format_of.items() if known == name}

        lacking = {"train", "val"} - {
            *map(split_of, self.found.get(name, Labels(name)).ids_by_source)
        }

        def belongs(source: str, known: str) -> bool:
            home, is_unread = folder_of(source), source in self.problems
            if known == name or not source.lower().endswith(chosen.suffixes):
                return False
            if not chosen.per_image:
                return not homes or (is_unread and split_of(source) in lacking)
            if not homes or home in homes:
                return chosen.suffixes == TEXT or folder.has_image_named_like(source)
            is_in_labels = is_unread or (not known and count_mask_words(home) > 0)
            return is_in_labels and folder.has_image_named_like(source)

        self._read(
            [source for source, known in self._format_of.items() if belongs(source, known)], name
        )
        labels = self.found.get(name, Labels(name))
        if name == "yolo" and self._manifest_error:
            raise self._manifest_error
        if labels.errors and not chosen.per_image:
            raise DataError(f"{folder.root}/{next(iter(labels.errors.values()))}")
        for source in sorted(self._about_images) if not chosen.per_image else ():
            labels.findings.add("unused_file", source, split_of(source) in lacking)
        labels.records.sort(key=lambda record: record.source)
        if name != "yolo":
            _check_units(folder, labels)
        return labels

    def _sources(self, asked: str) -> list[str]:
        folder, settings = self.folder, self.folder.settings
        suffixes = FORMATS[asked].suffixes if asked in FORMATS else JSON + XML + CSV + TEXT
        names = [name for name in folder.with_suffix(*suffixes) if not is_about_the_set(name)]
        if settings.labels:
            return folder.chosen(names, settings.labels, settings.labels_key)
        texts, homes = {name for name in names if name.lower().endswith(TEXT)}, set()
        for name in texts:
            if folder_of(name) not in homes and folder.has_image_named_like(name):
                homes.add(folder_of(name))
        names = [name for name in names if name not in texts or folder_of(name) in homes]
        return [name for name in names if not _OTHER_COCO_TASKS.search(name[-99:])] or names

    def _read(self, sources: list[str], forced: str) -> None:
        results = map_with_progress(partial(self._read_one, forced), sources, "Reading labels")
        for source, result in zip(sources, results, strict=True):
            name, file = (forced, result) if isinstance(result, DataError) else result
            self._format_of[source] = name
            if name and name not in self.found:
                self.found[name] = Labels(name)
            if isinstance(file, DataError):
                errors = self.found[name].errors if name else self.problems
                errors[source] = str(file).removeprefix(f"{self.folder.root}/")
            elif name:
                labels = self.found[name]
                labels.records += file.records.values()
                labels.findings.merge(file.findings)
                if not FORMATS[name].per_image:
                    labels.ids_by_source[source] = file.classes
                    labels.classes = labels.classes | file.classes | labels.classes

    def _read_one(self, forced: str, source: str) -> tuple[str, LabelFile | DataError]:
        lower = source.lower()
        limit = MAX_LABEL_FILE_BYTES if lower.endswith(TEXT) else MAX_DATASET_FILE_BYTES
        text = read_label_text(f"{self.folder.root}/{source}", limit)
        if not (text.strip() or (forced and lower.endswith(TEXT))):
            raise DataError(f"{source}: is empty. Export it again.")
        ends = text if len(text) < 2 * _PEEK else text[:_PEEK] + text[-_PEEK:]
        fitting = (
            n for n, one in FORMATS.items() if lower.endswith(one.suffixes) and one.is_in(ends)
        )
        faults = []
        # A COCO file may have a key such as "shapes" too. A text file's rows are one thing only.
        for name in [forced] if forced else islice(fitting, 1 if lower.endswith(TEXT) else None):
            try:
                return name, self._parse(name, source, text)
            except DataError as error:
                faults.append((name, DataError(str(error))))  # the traceback would hold the text
        if not faults and split_of(source) and re.search(r"\.(jpe?g|png)\b", ends, re.IGNORECASE):
            self._about_images.add(source)
        return faults[0] if faults else ("", LabelFile(source, "", self.folder.settings, False))

    def _parse(self, name: str, source: str, text: str) -> LabelFile:
        file = LabelFile(source, text, self.folder.settings, self.manifest.has_keypoints)
        try:
            FORMATS[name].read(file)
        except DataError:
            raise
        except (*_FAULTS, csv.Error, zlib.error) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            problem = f"is not {FORMATS[name].title} as its tools write it ({cause}{file.where})."
            raise file.error(f"{problem} Export it again.") from None
        if not FORMATS[name].per_image:
            split = SPLITS.get(self.folder.split_of(posixpath.splitext(source)[0]), 0)
            for record in file.records.values():
                record.splits = record.splits or split
        file.text = ""
        return file


def _check_units(folder: DataFolder, labels: Labels) -> None:
    """Converters write fractions, or a width and a height, where a format has corners in pixels."""
    boxed = [record for record in labels.records if record.boxes]
    if folder.settings.box_format == "xywh" and labels.format in ("voc", "cvat", "kitti"):
        for record in boxed:
            record.boxes = [(x, y, x + width, y + height) for x, y, width, height in record.boxes]
    are_small = all(max(box) <= 1.5 for record in boxed for box in record.boxes)
    if are_small and any(box[2] % 1 for record in boxed for box in record.boxes):
        if labels.format != "csv":
            raise DataError(
                f"{folder.root / boxed[0].source}: every label holds fractions of the image, where "
                f"{FORMATS[labels.format].title} has pixels. Correct the converter that wrote it."
            )
        for record in boxed:  # a table has no unit of its own
            record.relative = True
