"""A data folder's files, and the one way to find the image that a label file or a list means."""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.masks.decoding import SURELY_A_MASK, mask_likeness
from robusttrain.vision.datasets.naming import endings, file_name, folded, folder_of, image_key
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.vision.datasets.walk import FileList

_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
_MOST_RIVALS = 8


def family_of(name: str) -> tuple[str, str]:
    """Files of one folder and type play one role."""
    return folder_of(name), name.rpartition(".")[2].lower()


class DataFolder:
    def __init__(self, files: FileList, settings: ReadSettings) -> None:
        self.files, self.root, self.names, self.settings = files, files.root, files.names, settings
        self.images = [name for name in files.names if is_image_name(name)]
        self._is_mask: dict[tuple[str, str], bool] = {}

    def keep_chosen_images(self) -> None:
        """For label files. Mask images are among the images, so they are paired before this."""
        self.images = self.chosen(self.images, self.settings.images, "options.images")
        for index in ("by_stem", "by_ending") if self.settings.images else ():
            vars(self).pop(index, None)

    def chosen(self, names: list[str], pattern: str | None, option: str) -> list[str]:
        if pattern and not (names := naming.select(self.root, names, pattern)):
            raise DataError(
                f"{self.root}: no usable file matches {option}={pattern!r}. Give a folder inside "
                "it, or a pattern such as 'labels/*_gt.png'."
            )
        return names

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def split_of(self, path: str) -> str:
        if self.settings.old_rules:
            return naming.old_split_of(path, self.settings.draws)
        return naming.split_of(path)

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.images:
            found[image_key(name.rpartition("/")[2])].append(name)
        return found

    @cached_property
    def by_ending(self) -> dict[str, list[str]]:
        """By each ending of the path, without the extension. "/" stands before the whole path."""
        found = defaultdict(list)
        for name in self.images:
            for ending in endings(f"/{image_key(name)}"):
                found[ending].append(name)
        return found

    @cached_property
    def _families(self) -> dict[tuple[str, str], list[str]]:
        found = defaultdict(list)
        for name in self.images:
            found[family_of(name)].append(name)
        return found

    @cached_property
    def _image_splits(self) -> set[str]:
        return {self.split_of(folder) for folder in set(map(folder_of, self.images))}

    def has_image_named_like(self, label_file: str) -> bool:
        return image_key(naming.bare_name(label_file)) in self.by_stem

    def find_image(self, reference: str, source: str, split: str = "") -> str | None:
        """The image that `source` calls `reference`, which may be a path on another machine."""
        key, split = image_key(reference), split or self.split_of(folder_of(source))
        if not (namesakes := self.by_stem.get(key.rpartition("/")[2])):
            return None
        if len(namesakes) == 1 and not self.split_of(folder_of(namesakes[0])):
            return namesakes[0]
        groups = self._candidates(key, folder_of(source), split)
        if not (nearest := next(groups, [])):
            return None
        if len(namesakes) > 1 and not self.settings.old_rules:
            nearest = self._photographs(nearest, groups, folded(file_name(reference)), source)
        return self._nearest(nearest, reference, source, self.split_of(folder_of(key)) or split)

    def _candidates(self, key: str, home: str, split: str) -> Iterator[list[str]]:
        """Groups of images of that name, the likeliest first."""
        yield from filter(None, (self.by_ending.get(at + key) for at in _usual_folders(home)))
        split = self.split_of(folder_of(key)) or split
        # Try the label's own folders first: they tell clip7/0001.jpg from every other 0001.jpg.
        for ending in endings(folded(f"{home}/{key}")):
            found = self.nearby(ending, home)
            # val/1.jpg must not replace a train/1.jpg that is missing.
            if split and split in self._image_splits:
                found = [n for n in found if self.split_of(folder_of(n)) in (split, "", "trainval")]
            if found:
                yield found

    def nearby(self, ending: str, home: str) -> list[str]:
        """The images with that ending. Of very many, those in the nearest folder above `home`."""
        found = self.by_ending.get(ending, [])
        for above in naming.folders_above(home) if len(found) > _MOST_RIVALS else ():
            start, end = (bisect_left(found, above + mark) for mark in "/0")  # they are sorted
            if above and start < end:
                return found[start:end]
        return found

    def _photographs(
        self, nearest: list[str], further: Iterator[list[str]], stated: str, source: str
    ) -> list[str]:
        """The stated file, or else those that are no masks. A mask may lie nearer than they do."""

        def among(names: list[str]) -> list[str]:
            exact = [name for name in names if folded(file_name(name)) == stated]
            return exact or [name for name in names if not self._is_like_a_mask(name)]

        found = among(nearest)
        while not found and 0 < len(group := next(further, [])) <= _MOST_RIVALS:
            found = among([name for name in group if not self._labelled_elsewhere(name, source)])
        return found or nearest

    def _is_like_a_mask(self, name: str) -> bool:
        if (family := family_of(name)) not in self._is_mask:
            is_photo = family[1][0] == "j" or {*folded(family[0]).split("/")} & {*_IMAGE_FOLDERS}
            likeness = 0 if is_photo else mask_likeness(self.root, self._families[family])
            self._is_mask[family] = likeness >= SURELY_A_MASK
        return self._is_mask[family]

    def _nearest(self, found: list[str], reference: str, source: str, split: str) -> str | None:
        if len(found) == 1:
            return found[0]
        words = set(re.findall(r"[^\W_]+", folded(posixpath.splitext(source)[0])))

        def closeness(name: str) -> tuple[int, ...]:
            folder, base = posixpath.split(folded(name))
            return (
                self.split_of(folder_of(name)) == split,
                len(posixpath.commonpath([folder, folded(source)])),
                len(words.intersection(re.findall(r"[^\W_]+", folder))),
                any(part in _IMAGE_FOLDERS for part in folder.split("/")),
                base == folded(file_name(reference)),
                file_name(name).startswith(naming.bare_name(reference)),
            )

        first, second = sorted(found, key=closeness, reverse=True)[:2]
        if closeness(first) != closeness(second):
            return first
        if self._labelled_elsewhere(first, source) and self._labelled_elsewhere(second, source):
            return None
        raise DataError(
            f"{self.root / source}: its image {reference!r} could be {first} or {second}. Choose "
            f"with {either('options.images', first, second)}."
        )

    def _labelled_elsewhere(self, image: str, source: str) -> bool:
        """Whether the image has a label file like `source`, in a sibling of that file's folder."""
        above, own = folder_of(folder_of(source)), file_name(folder_of(image))
        sibling = posixpath.join(above, own, file_name(source))
        return sibling != source and (self.root / sibling).is_file()


def either(option: str, first: str, second: str) -> str:
    """The two settings that choose the files like `first`, or those like `second`."""

    def pattern(wanted: str, rival: str) -> str:
        own = [part for part in wanted.split("/")[:-1] if part not in rival.split("/")]
        ending = file_name(wanted)
        shared = re.sub(r"\.[^.]*$|[\W_]$", "", posixpath.commonprefix([ending, file_name(rival)]))
        if own or ending == file_name(rival):
            return (
                naming.for_any_split(own[-1], rival)
                if own
                else f"{folder_of(wanted)}/*.{wanted.rpartition('.')[2]}"
            )
        return "*" + ending.removeprefix(shared) if shared else wanted

    return f"{option}='{pattern(first, second)}' or {option}='{pattern(second, first)}'"


@lru_cache(maxsize=4096)
def _usual_folders(label_folder: str) -> list[str]:
    """The labels' own folder, and its path with one part replaced by "images" or the like."""
    parts = folded(label_folder).split("/") if label_folder else []
    swapped = [
        [*parts[:place], word, *parts[place + 1 :]]
        for place in reversed(range(len(parts)))
        if not naming.split_of(parts[place])
        for word in _IMAGE_FOLDERS
    ]
    return ["/" + "".join(f"{part}/" for part in option) for option in [parts, *swapped]]
