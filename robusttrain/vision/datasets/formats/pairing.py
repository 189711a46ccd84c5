"""Find which mask belongs to which image.

Files are grouped by their paths, with words such as `images` and `_mask` removed. The grouping is
strict at first, then looser for the files that are still unpaired. Within a group, only the
differences between the paths decide which file is the mask, so a dataset about face masks works.
If the names do not decide, the pixels do.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming
from robusttrain.vision.datasets.folder import either
from robusttrain.vision.datasets.masks.decoding import SURELY_A_MASK, mask_likeness
from robusttrain.watch.heartbeat import note_progress

_CITYSCAPES_IMAGE = re.compile(r"([^/]+)_leftimg8bit\.\w+$", re.IGNORECASE)
CITYSCAPES_MASK = re.compile(r"([^/]+)_(gt(?:fine|coarse)_[a-z]+)\.\w+$", re.IGNORECASE)
_CITYSCAPES_KINDS = [
    f"{quality}_{kind}"
    for quality in ("gtfine", "gtcoarse")
    for kind in ("labelids", "labeltrainids", "instanceids", "color")
]
# What VOC and labelme keep beside the class masks.
_BY_PRODUCTS = re.compile(
    r"(^|/)(Segmentation(Object|\w*Visualization)\w*/|AnnotationsVisualization/|label_viz\.png$)"
)


@dataclass
class Pairing:
    pairs: list[tuple[str, str]] = field(default_factory=list)  # (image, mask), sorted
    lone_images: list[str] = field(default_factory=list)
    lone_masks: list[str] = field(default_factory=list)


class _File:
    __slots__ = ("core", "family", "folder", "head", "mask_words", "name", "role", "stem")

    def __init__(self, name: str, role: str, stem: str) -> None:
        self.name, self.role, self.stem, self.folder = name, role, stem, naming.folder_of(name)
        words = naming.words_of(stem)
        self.core = naming.without_roles(words)
        self.mask_words = naming.count_mask_words(self.folder)
        self.mask_words += naming.count_mask_words(stem) if self.core != words else 0
        head, _, tail = words.rpartition(" ")
        self.head, tail = (head, tail) if head and tail[0].isalpha() else (words, "")
        self.family = self.folder, tail, name.rpartition(".")[2].lower()


def find_pairs(
    root: Path,
    names: list[str],
    images: dict[str, str] | None = None,
    masks: dict[str, str] | None = None,
    old_rules: bool = False,
) -> Pairing:
    """`images` and `masks` have the files whose role is known, as `stems_of` gives them."""
    files = []
    for place, name in enumerate(names):
        if masks and name in masks:
            files.append(_File(name, "mask", masks[name]))
        elif images and name in images:
            files.append(_File(name, "image", images[name]))
        elif masks and CITYSCAPES_MASK.search(name):
            continue
        elif not (images and masks) and not _BY_PRODUCTS.search(name):
            files.append(_File(name, "image" if masks else "mask" if images else "", _stem(name)))
        if place % 4096 == 0:
            note_progress()
    return _Matcher(root, files, old_rules).run()


def pair_cityscapes(root: Path, names: list[str]) -> Pairing:
    images: dict[str, str] = {}
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    for name in (name for name in names if "_leftimg" in name.lower() or "_gt" in name.lower()):
        if match := _CITYSCAPES_IMAGE.search(name):
            if (first := images.setdefault(match[1], name)) != name:
                raise DataError(
                    f"{root / name}: has the same name as {first}, so this folder holds two "
                    "copies of Cityscapes. Set options.data to one of them."
                )
        elif match := CITYSCAPES_MASK.search(name):
            kinds[match[2].lower()][match[1]] = name
    fine = [kind for kind in _CITYSCAPES_KINDS if kind.startswith("gtfine") and kinds[kind]]
    # The first kind that covers the training split: tools often make train ids for it alone.
    kind = max(
        fine or _CITYSCAPES_KINDS,
        key=lambda kind: sum("/test/" not in f"/{name}" for name in kinds[kind].values()),
    )
    masks = kinds[kind]
    return Pairing(
        sorted((name, masks[key]) for key, name in images.items() if key in masks),
        [name for key, name in images.items() if key not in masks],
        [name for key, name in masks.items() if key not in images],
    )


def _stem(name: str) -> str:
    match = "_" in name and (_CITYSCAPES_IMAGE.search(name) or CITYSCAPES_MASK.search(name))
    return match[1] if match else naming.stem_of(name)


def stems_of(names: list[str], pattern: str = "") -> dict[str, str]:
    """Each file's stem, without the fixed text around the `*` of the pattern that chose it."""
    before, star, after = naming.file_name(pattern.casefold()).partition("*")
    after = after.rpartition("*")[2].rsplit(".", 1)[0]
    stems = {name: _stem(name) for name in names}
    for name, stem in stems.items() if star else ():
        trimmed = stem.casefold().removeprefix(before).removesuffix(after)
        stems[name] = trimmed if trimmed != stem.casefold() else stem
    return stems


class _Matcher:
    def __init__(self, root: Path, files: list[_File], old_rules: bool) -> None:
        self.root, self.old_rules = root, old_rules
        self.single = {file.name: file for file in files}
        self.pairs: list[tuple[str, str]] = []
        self.paired_folders: set[str] = set()
        self.mask_families: set[tuple[str, str, str]] = set()
        self.doubts: list[str] = []
        self.families: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self.likeness: dict[tuple[str, str, str], float] = {}
        for file in files:
            self.families[file.family].append(file.name)

    def run(self) -> Pairing:
        for level, place_of in enumerate(self._places()):
            # Once a folder is paired, its other files are not matched with those of a third.
            free = [f for f in self.single.values() if f.folder not in self.paired_folders]
            for stem_of in self._stems(free):
                groups: dict[Hashable, list[_File]] = defaultdict(list)
                for file in free:
                    if file.name in self.single:
                        groups[place_of(file.folder), stem_of(file)].append(file)
                for group in groups.values():
                    if len(group) > 1:
                        self._resolve(group)
                note_progress()
            if level == 0 and self.doubts:
                break
        else:
            if self.pairs or not self.doubts:
                self._refuse_second_set_of_masks()
                return self._result()
        raise DataError(self.doubts[0])

    def _places(self) -> Iterator[Callable[[str], Hashable]]:
        def without(level: int | None) -> Callable[[str], Hashable]:
            return lambda folder: tuple(
                part for at, part in enumerate(naming.neutral_parts(folder)) if part and at != level
            )

        yield without(None)
        depth = max((file.name.count("/") for file in self.single.values()), default=0)
        yield from map(without, range(depth))
        yield naming.split_of
        yield lambda folder: ""

    def _stems(self, files: list[_File]) -> Iterator[Callable[[_File], str]]:
        yield lambda file: file.stem
        yield lambda file: file.core
        left = [file for file in files if file.name in self.single]
        tails = Counter(file.family[1] for file in left)

        def without_common_tail(file: _File) -> str:
            is_common = file.family[1] and 5 * tails[file.family[1]] >= len(left)
            return naming.without_roles(file.head) if is_common else file.core

        yield without_common_tail

    def _resolve(self, group: list[_File]) -> None:
        if len({naming.split_of(file.folder) for file in group} - {""}) > 1:
            return
        images, masks = self._roles(group)
        if not images or not masks:
            return
        if len(masks) > 1:  # use SBD's mask only if VOC has none for this image
            masks = [file for file in masks if "SegmentationClassAug" not in file.folder] or masks
        if len(images) > 1:  # with options.masks, other sets of masks count as images
            images = _lowest(images, lambda file: file.mask_words)
        if len(images) > 1 and masks[0].role:
            images = _lowest(images, self._likeness)
        for files, role, other in ((masks, "mask", images), (images, "image", masks)):
            if len(files) > 1:
                self.doubts.append(
                    f"{self.root / other[0].name}: both {files[0].name} and {files[1].name} could "
                    f"be its {role}. Choose with "
                    f"{either(f'options.{role}s', files[0].name, files[1].name)}."
                    + " If each is a class, write {class} in place of its name."
                    * (role == "mask")
                )
                return
        self.pairs.append((images[0].name, masks[0].name))
        self.paired_folders |= {images[0].folder, masks[0].folder}
        self.mask_families.add(masks[0].family)
        for file in group:
            del self.single[file.name]

    def _roles(self, files: list[_File]) -> tuple[list[_File], list[_File]]:
        """(images, masks), by the options, else by the names, else by the pixels."""
        if any(file.role for file in files):
            images = [file for file in files if file.role == "image"]
        else:
            images = _lowest(files, lambda file: file.mask_words)
            if len(images) == len(files):
                images = _lowest(files, self._likeness)
        return images, [file for file in files if file not in images]

    def _likeness(self, file: _File) -> float:
        if file.family not in self.likeness:
            self.likeness[file.family] = mask_likeness(self.root, self.families[file.family])
        return self.likeness[file.family]

    def _refuse_second_set_of_masks(self) -> None:
        """As in DRIVE, where `mask` has the field of view, and the labels are named otherwise."""
        taken: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for pair in self.pairs:
            taken[naming.folder_of(naming.folder_of(pair[1]))].append(pair)
        lone: dict[str, list[_File]] = defaultdict(list)
        for file in (file for file in self.single.values() if not file.role):
            lone[file.folder if not self.old_rules else "|".join(file.family)].append(file)
        starts = {
            at: {_first_word(image) for image, _ in pairs} for at, pairs in taken.items() if lone
        }
        for files in lone.values():
            file, above = files[0], naming.folder_of(files[0].folder)
            folder, pairs, names = file.folder, taken.get(above), [one.name for one in files]
            if not pairs or len(names) < 3 or folder in self.paired_folders:
                continue
            akin = sum(_first_word(name) in starts[above] for name in names) * (not self.old_rules)
            is_parallel = len(names) == len(pairs) or 2 * akin >= len(pairs)
            if is_parallel and self._likeness(file) >= SURELY_A_MASK:
                (image, mask), other = pairs[0], names[0]
                images = either("options.images", image, other).partition(" or ")[0]
                raise DataError(
                    f"{self.root}: both {naming.folder_of(mask)} and {folder} hold masks for the "
                    f"images. Set {images}, and {either('options.masks', other, mask)}."
                )

    def _result(self) -> Pairing:
        result = Pairing(sorted(self.pairs))
        an_image = self.pairs[0][0] if self.pairs else ""
        words_of_an_image = naming.count_mask_words(an_image)
        for file in self.single.values():
            is_mask = file.role == "mask" or file.family in self.mask_families
            is_mask = is_mask or file.mask_words > words_of_an_image
            (result.lone_masks if is_mask else result.lone_images).append(file.name)
        return result


def _lowest(files: list[_File], score: Callable[[_File], float]) -> list[_File]:
    least = min(map(score, files))
    return [file for file in files if score(file) == least]


def _first_word(name: str) -> str:
    return naming.words_of(naming.stem_of(name)).partition(" ")[0]
