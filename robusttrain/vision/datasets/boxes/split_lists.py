"""Which images are in which split: from list files, a manifest, or the folders' names."""

import posixpath
import re
from collections import defaultdict
from functools import cache

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes.folder import (
    DataFolder,
    endings,
    folded,
    image_key,
    stem_of,
    without_suffix,
)
from robusttrain.vision.datasets.boxes.parsing import read_lines, split_named_in
from robusttrain.vision.datasets.boxes.records import Record
from robusttrain.vision.datasets.boxes.yolo_manifest import Manifest
from robusttrain.vision.datasets.images import is_image_name

_LIST_NAME = re.compile(r"(train|training|val|valid|validation|trainval|test)(_?list|\d{4})?\.txt")


def is_split_list(name: str) -> bool:
    return bool(_LIST_NAME.fullmatch(posixpath.basename(name).lower()))


def find_splits(
    folder: DataFolder, records: list[Record], manifest: Manifest
) -> dict[str, list[Record]]:
    finder = _Finder(folder, records)
    splits: dict[str, list[Record]] = defaultdict(list)
    for split, entries in manifest.entries.items():
        for entry in entries:
            found = finder.at(entry, manifest.source)
            if found is None and split == "train":
                raise DataError(
                    f"{folder.root / manifest.source}: train is {entry!r}, and no path in "
                    f"{folder.root} ends like that. Correct it."
                )
            folder.findings.add("unknown_list_entry", f"{manifest.source} ({entry})", found is None)
            splits[split] += found or []
    if not splits:
        lists = [name for name in folder.names if is_split_list(name)]
        # VOC keeps other lists for segmentation, actions and layout beside those for detection.
        for name in [n for n in lists if "imagesets/main/" in n.lower()] or lists:
            splits[str(split_named_in(posixpath.basename(name)))] += finder.listed_in(name)
    if not any(splits.values()):
        split_of = cache(split_named_in)
        for record in records:
            homes = (posixpath.dirname(path) for path in (record.image or "", record.source))
            if named := next(filter(None, map(split_of, homes)), None):
                splits[named].append(record)
    return {split: list(dict.fromkeys(members)) for split, members in splits.items() if members}


class _Finder:
    """Finds records by the longest ending of a path, since it may be from another machine."""

    def __init__(self, folder: DataFolder, records: list[Record]) -> None:
        self.folder = folder
        self.by_ending: dict[str, list[Record]] = defaultdict(list)
        self.by_folder: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            key = image_key(record.image or without_suffix(record.source))
            for ending in {*endings(key), folded(stem_of(record.source))}:
                self.by_ending[ending].append(record)
            while key := posixpath.dirname(key):
                self.by_folder[key].append(record)
        self.everything = records

    def at(self, entry: str, source: str) -> list[Record] | None:
        """The records of a manifest's entry: a folder, a list file or one image."""
        if is_image_name(entry):
            return self.named(entry, source) or None
        is_list = entry.lower().endswith(".txt")
        places = self.folder.with_suffix(".txt") if is_list else list(self.by_folder)
        if not folded(entry):
            return self.everything
        for ending in endings(folded(entry)):
            matches = [place for place in places if f"/{folded(place)}".endswith(f"/{ending}")]
            if not is_list and split_named_in(entry) != split_named_in(ending):
                break  # a missing "valid/images" is not any "images"
            if matches:
                home = folded(posixpath.dirname(source))
                best = min(matches, key=lambda m: (not folded(m).startswith(home), len(m)))
                return self.listed_in(best) if is_list else self.by_folder[best]
        return None

    def listed_in(self, source: str) -> list[Record]:
        members = []
        for line in read_lines(self.folder.root / source):
            self.folder.note_if_foreign(line, source)
            # After the image may come a label's path, VOC's 1 or -1, or the boxes themselves.
            spellings = line, line.strip("\"',;"), without_suffix(line), line.split()[0]
            found = next(filter(None, (self.named(each, source) for each in spellings)), [])
            self.folder.findings.add("unknown_list_entry", f"{source} ({line[:200]})", not found)
            members += found
        return members

    def named(self, reference: str, source: str) -> list[Record]:
        split = split_named_in(posixpath.dirname(folded(reference)))
        for ending in endings(image_key(reference)):
            found = self.by_ending.get(ending, [])
            if split and "/" not in ending:
                found = [r for r in found if _split_of(r) in (split, None)]
            if len(found) > 1:  # as when VOC2007 and VOC2012 lie side by side
                wanted = split_named_in(posixpath.basename(source))
                ranks = [
                    (len(posixpath.commonpath([source, r.source])), _split_of(r) == wanted)
                    for r in found
                ]
                best = max(ranks)
                found = [r for r, rank in zip(found, ranks, strict=True) if rank == best]
            if found:
                return found
        return []


def _split_of(record: Record) -> str | None:
    return split_named_in(posixpath.dirname(record.image or record.source))
