"""Read split lists, such as VOC's train.txt and val.txt."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field

from robusttrain.config.text import read_text
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.masks.naming import split_of, stem_of
from robusttrain.vision.datasets.walk import FileList

UNLISTED = "unlisted"

_MAX_LIST_BYTES = 256 * 2**20
_LIST = re.compile(
    r"(?P<owner>(?:.*?/)??)(?P<place>(?:imagesets/[^/]+/|imagesets/|splits?/|lists?/|annotations/)?)"
    r"(?P<name>train|train_?aug|aug|trainval|val|valid|validation|test)(?:_list)?\.txt",
    re.IGNORECASE,
)
_SPLIT_OF_LIST = {"valid": "val", "validation": "val", "aug": "train", "trainaug": "train"}


@dataclass
class Splits:
    of_image: list[str]  # "train", "val", "test", UNLISTED, or "" if it is not known
    lists: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # listed for train or val, but not found
    in_both: list[str] = field(default_factory=list)
    tested: set[int] = field(default_factory=set)  # by a test list, whatever others name them


def read_splits(files: FileList, images: list[str]) -> Splits:
    """Each image's split: by the lists of the folders above it, else by those folders' names."""
    splits = Splits([split_of(image.rpartition("/")[0]) for image in images])
    lists = _find_lists(files.names)
    by_stem: dict[str, list[int]] = defaultdict(list)
    for index, image in enumerate(images if lists else ()):
        by_stem[stem_of(image).casefold()].append(index)
    for owner, named in lists.items():
        members: dict[str, set[int]] = defaultdict(set)
        for name, split in named:
            entries = _read_list(files, name, owner, images, by_stem)
            if found := {index for index in entries.values() if index is not None}:
                members[split] |= found
                splits.lists.append(name)
            if split != "test":
                splits.missing += [f"{name}: {line}" for line, i in entries.items() if i is None]
        if members:
            _assign(splits, members, owner, images)
    return splits


def _find_lists(names: list[str]) -> dict[str, list[tuple[str, str]]]:
    by_owner: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if name[-4:].lower() == ".txt" and (match := _LIST.fullmatch(name)):
            kind = match["name"].lower().replace("_", "")
            split = _SPLIT_OF_LIST.get(kind, kind)
            by_owner[match["owner"]][match["place"].lower()].append((name, split))
    lists = {}
    for owner, by_place in by_owner.items():
        ours = [place for place in by_place if not re.search("/(main|layout|action)/", place)]
        ours = ours or [place for place in by_place if "/main/" in place]
        lists[owner] = [entry for place in ours for entry in by_place[place]]
    return lists


def _read_list(
    files: FileList, name: str, owner: str, images: list[str], by_stem: dict[str, list[int]]
) -> dict[str, int | None]:
    """Lines hold a stem or a path, perhaps from another machine, and perhaps further columns."""

    def find(text: str) -> int | None:
        path = unicodedata.normalize("NFC", text.strip("\"' ")).replace("\\", "/").casefold()
        *folders, last = path.split("/")
        stem = stem_of(last) if is_image_name(last) else last
        matches = [index for index in by_stem.get(stem, ()) if images[index].startswith(owner)]
        for depth in range(1, len(folders) + 1):
            if len(matches) > 1:
                tail = "/" + "/".join(folders[-depth:])
                matches = [
                    index
                    for index in matches
                    if f"/{images[index]}".casefold().rpartition("/")[0].endswith(tail)
                ]
        return matches[0] if len(matches) == 1 else None

    entries: dict[str, int | None] = {}
    for line in map(str.strip, read_text(files.root / name, _MAX_LIST_BYTES).split("\n")):
        if line and not line.startswith("#"):
            column_ends = [gap.start() for gap in re.finditer(r"[\s,;]+", line)][:8]
            tries = [line[:end] for end in reversed(column_ends)]
            # In a line of paths the second may be the mask's, so try the whole line last.
            tries.insert(len(tries) if "/" in line.replace("\\", "/") else 0, line)
            tries.sort(key=lambda text: len(re.findall(r"\.\w{3,4}(?:[\s,;]|$)", text)) != 1)
            entries[line] = next((i for i in map(find, tries) if i is not None), None)
    return entries


def _assign(splits: Splits, members: dict[str, set[int]], owner: str, images: list[str]) -> None:
    train = members["train"] or members["trainval"] - members["val"]
    splits.in_both += [images[index] for index in sorted(train & members["val"])]
    splits.tested |= members["test"]
    for index, image in enumerate(images):
        if index in members["val"]:
            splits.of_image[index] = "val"
        elif index in train:
            splits.of_image[index] = "train"
        elif index in members["test"]:
            splits.of_image[index] = "test"
        elif image.startswith(owner) and not splits.of_image[index]:
            splits.of_image[index] = UNLISTED if train else "train"
