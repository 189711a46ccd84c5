"""A data folder's files: find the image of each label file, and read label files in turn."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import parsing
from robusttrain.vision.datasets.boxes.findings import Findings
from robusttrain.vision.datasets.boxes.records import Labels, Record
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.walk import FileList

_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


def folded(path: str) -> str:
    """A path as Windows and macOS compare it, without leading dots and drive letters."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", "..") and part[-1] != ":")


def without_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]


def stem_of(path: str) -> str:
    return without_suffix(posixpath.basename(path))


def image_key(reference: str) -> str:
    """The normalised path without an image extension. A bare "scan.2" keeps its ".2"."""
    return folded(without_suffix(reference) if is_image_name(reference) else reference)


def endings(path: str) -> Iterator[str]:
    """a/b/c, then b/c, then c."""
    while path:
        yield path
        path = path.partition("/")[2]


class DataFolder:
    def __init__(self, files: FileList, findings: Findings) -> None:
        self.root: Path = files.root
        self.findings = findings
        self.names = files.names
        self.images = [name for name in files.names if is_image_name(name)]
        self._at: dict[str, list[str]] = defaultdict(list)
        self._ending_in: dict[str, list[str]] = defaultdict(list)
        for name in self.images:
            key = image_key(name)
            self._at[key].append(name)
            for ending in endings(key):
                self._ending_in[ending].append(name)
        self._split_of = cache(parsing.split_named_in)
        self._image_splits = {self._split_of(posixpath.dirname(name)) for name in self.images}
        self._usual_folders = cache(_usual_image_folders)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def has_image_named_like(self, label_file: str) -> bool:
        return image_key(stem_of(label_file)) in self._ending_in

    def note_if_foreign(self, reference: str, source: str) -> None:
        if _ABSOLUTE.match(reference) and not reference.startswith(str(self.root)):
            self.findings.add("foreign_path", source)

    def image_for(self, label_file: str, declared: str = "") -> str | None:
        """A label file's image: the one with the same name, or else the one that it names.

        The file's own name comes first: people rename both files, but not the name inside.
        """
        own = stem_of(label_file)
        declared_name = posixpath.basename(declared.replace("\\", "/"))
        if image_key(declared_name) == image_key(own):
            return self.find_image(declared_name, label_file)
        if image := self.find_image(own, label_file):
            self.findings.add("stale_name", label_file, bool(declared))
            return image
        return self.find_image(declared, label_file) if declared else None

    def find_image(self, reference: str, source: str, split: str | None = None) -> str | None:
        """The image that `source` calls `reference`, which may be a path on another machine."""
        key, home = image_key(reference), posixpath.dirname(source)
        split = split or self._split_of(home)
        for folder in self._usual_folders(home):
            if found := self._at.get(folder + key):
                return self._nearest(found, reference, source, split)
        split = self._split_of(posixpath.dirname(key)) or split
        # Try the label's own folders first: they tell clip7/0001.jpg from every other 0001.jpg.
        for ending in endings(folded(f"{home}/{key}")):
            found = self._ending_in.get(ending, [])
            # val/1.jpg must not replace a train/1.jpg that is missing.
            if split and split in self._image_splits:
                allowed = (split, None, "trainval")
                found = [n for n in found if self._split_of(posixpath.dirname(n)) in allowed]
            if found:
                return self._nearest(found, reference, source, split)
        return None

    def _nearest(
        self, found: list[str], reference: str, source: str, split: str | None
    ) -> str | None:
        if len(found) == 1:
            return found[0]
        file_name = posixpath.basename(reference.replace("\\", "/"))
        words = set(re.findall(r"[^\W_]+", folded(without_suffix(source))))

        def closeness(name: str) -> tuple[int, ...]:
            folder, base = posixpath.split(folded(name))
            parts = folder.split("/")
            return (
                self._split_of(folder) == split,
                len(posixpath.commonpath([folder, folded(source)])),
                len(words.intersection(re.findall(r"[^\W_]+", folder))),
                any(part in _IMAGE_FOLDERS for part in parts),
                base == folded(file_name),
                posixpath.basename(name).startswith(without_suffix(file_name)),
            )

        first, second = sorted(found, key=closeness, reverse=True)[:2]
        if closeness(first) == closeness(second):
            if self._labelled_elsewhere(first, source) and self._labelled_elsewhere(second, source):
                return None
            raise DataError(
                f"{self.root / source}: its image {reference!r} could be {first} or {second}. "
                "Remove one of them, or set options.data to a folder that holds only one."
            )
        return first

    def _labelled_elsewhere(self, image: str, source: str) -> bool:
        """Whether the image has a label file like `source`, in a sibling of that file's folder."""
        above, name = posixpath.dirname(posixpath.dirname(source)), posixpath.basename(source)
        sibling = posixpath.join(above, posixpath.basename(posixpath.dirname(image)), name)
        return sibling != source and (self.root / sibling).is_file()

    def one_record_per_image(self, records: Sequence[Record]) -> None:
        """If two label files match one image, the nearer one keeps it. A tie is an error."""
        claims = defaultdict(list)
        for record in records:
            if record.image is not None:
                claims[record.image].append(record)
        for image, rivals in claims.items():
            if len(rivals) > 1:
                rivals.sort(key=lambda record: _path_overlap(record.source, image), reverse=True)
                first, second = (record.source for record in rivals[:2])
                if _path_overlap(first, image) == _path_overlap(second, image):
                    raise DataError(
                        f"{self.root / image}: is labelled by both {first} and {second}. Remove "
                        "one of them, or set options.data to a folder that holds only one."
                    )
                for record in rivals[1:]:
                    record.image = None


def read_each(
    folder: DataFolder,
    sources: Sequence[str],
    format_name: str,
    read_file: Callable[[DataFolder, str, str], Record | None],
) -> Labels:
    """Read a format that has one label file per image. A broken file loses only its own image.

    `read_file(folder, source, text)` returns None for a file of another kind.
    """
    texts = map_with_progress(
        lambda name: read_text(folder.root / name, parsing.MAX_LABEL_FILE_BYTES),
        sources,
        "Reading labels",
    )
    labels = Labels(format_name, [], {})
    for source, text in zip(sources, texts, strict=True):
        try:
            if isinstance(text, DataError):
                raise text
            record = read_file(folder, source, text)
        except DataError as error:
            folder.findings.add("unreadable_labels", str(error).removeprefix(f"{folder.root}/"))
            labels.refused.append(source)
            continue
        if record is not None:
            record.image = folder.image_for(source, record.wanted)
            labels.records.append(record)
    _refuse_fractions(folder, labels)
    folder.one_record_per_image(labels.records)
    names = sorted({name for record in labels.records for name in record.names})
    labels.classes = {name: place for place, name in enumerate(names, 1)}
    return labels


def _refuse_fractions(folder: DataFolder, labels: Labels) -> None:
    in_pixels = [record for record in labels.records if record.boxes and not record.relative]
    if in_pixels and parsing.are_fractions([box for record in in_pixels for box in record.boxes]):
        raise DataError(
            f"{folder.root / in_pixels[0].source}: every box holds fractions of the image, where "
            f"{labels.format} has pixels. Correct the converter that wrote it."
        )


def _usual_image_folders(label_folder: str) -> list[str]:
    """The labels' own folder, and its path with one part replaced by "images" or the like."""
    parts = folded(label_folder).split("/") if label_folder else []
    swapped = [
        [*parts[:place], word, *parts[place + 1 :]]
        for place in reversed(range(len(parts)))
        if parsing.split_named_in(parts[place]) is None
        for word in _IMAGE_FOLDERS
    ]
    return ["".join(f"{part}/" for part in option) for option in [parts, *swapped]]


def _path_overlap(label_file: str, image: str) -> tuple[bool, int]:
    label_parts, image_parts = (folded(without_suffix(n)).split("/") for n in (label_file, image))
    return label_parts[-1] == image_parts[-1], len(set(label_parts) & set(image_parts))
