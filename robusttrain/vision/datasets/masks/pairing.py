"""Find which mask belongs to which image.

Files are grouped by their paths, with words such as `images` and `_mask` removed. The grouping is
strict at first, then looser for the files that are still unpaired. Within a group, only the
differences between the paths decide which file is the mask, so a dataset about face masks works.
If the names do not decide, the pixels do.
"""

import fnmatch
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.masks import labelme, naming
from robusttrain.vision.datasets.masks.decoding import mask_likeness
from robusttrain.vision.datasets.walk import FileList
from robusttrain.watch.heartbeat import note_progress

_CITYSCAPES_IMAGE = re.compile(r"([^/]+)_leftimg8bit\.\w+$", re.IGNORECASE)
_CITYSCAPES_MASK = re.compile(r"([^/]+)_(gt(?:fine|coarse)_[a-z]+)\.\w+$", re.IGNORECASE)
_CITYSCAPES_KINDS = [
    f"{quality}_{kind}"
    for quality in ("gtfine", "gtcoarse")
    for kind in ("labelids", "labeltrainids", "instanceids", "color")
]
# What VOC and labelme keep beside the class masks.
_BY_PRODUCTS = re.compile(
    r"(^|/)(Segmentation(Object|\w*Visualization)\w*/|AnnotationsVisualization/|label_viz\.png$)"
)
_LABELME_EXPORT = re.compile(r"_json/(img|label)\.png$")
_SAMPLED_FILES = 5
_SURELY_A_MASK = 7  # few values, in a lossless format


@dataclass
class Pairing:
    pairs: list[tuple[str, str]] = field(default_factory=list)  # (image, mask), sorted
    lone_images: list[str] = field(default_factory=list)
    lone_masks: list[str] = field(default_factory=list)
    cityscapes_kind: str = ""


class _File:
    __slots__ = ("core", "folder", "is_json", "mask_words", "name", "role", "stem", "words")

    def __init__(self, name: str, role: str, stem: str) -> None:
        self.name, self.role, self.stem = name, role, stem
        self.folder = name.rpartition("/")[0]
        self.is_json = name.lower().endswith(".json")
        self.words = naming.words_of(stem)
        self.core = naming.without_roles(self.words)
        self.mask_words = naming.count_mask_words(
            " / ".join((*naming.folder_words(self.folder), self.words))
        )

    @property
    def head_and_tail(self) -> tuple[str, str]:
        head, _, tail = self.words.rpartition(" ")
        return (head, tail) if head and tail[0].isalpha() else (self.words, "")

    @property
    def family(self) -> tuple[str, str, str]:
        return self.folder, self.head_and_tail[1], self.name.rpartition(".")[2].lower()


def find_pairs(files: FileList, images: str | None = None, masks: str | None = None) -> Pairing:
    """`images` and `masks` are folders or patterns that say which files are which."""
    if not images and not masks and (cityscapes := _pair_cityscapes(files)).pairs:
        return cityscapes
    matcher = _Matcher(files.root, _candidates(files, images, masks))
    pairing = matcher.run()
    if masks and (kind := _CITYSCAPES_MASK.search(pairing.pairs[0][1] if pairing.pairs else "")):
        pairing.cityscapes_kind = kind[2].lower()
    return pairing


def _pair_cityscapes(files: FileList) -> Pairing:
    images: dict[str, str] = {}
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    for name in filter(is_image_name, files.names):
        if match := _CITYSCAPES_IMAGE.search(name):
            if (first := images.setdefault(match[1], name)) != name:
                raise DataError(
                    f"{files.root / name}: has the same name as {first}, so this folder holds two "
                    "copies of Cityscapes. Set options.data to one of them."
                )
        elif match := _CITYSCAPES_MASK.search(name):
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
        kind,
    )


def _candidates(files: FileList, images: str | None, masks: str | None) -> list[_File]:
    names = [
        name
        for name in files.names
        if is_image_name(name)
        or (name.lower().endswith(".json") and labelme.is_labelme(files.root / name))
    ]
    chosen = {
        role: _select(files.root, names, pattern, f"options.{role}s")
        for role, pattern in (("mask", masks), ("image", images))
        if pattern
    }
    has_json = any(name.lower().endswith(".json") for name in names)
    candidates: list[_File] = []
    for name in names:
        if len(candidates) % 1024 == 0:
            note_progress()
        if role := next((role for role in chosen if name in chosen[role]), ""):
            candidates.append(_File(name, role, chosen[role][name]))
        elif len(chosen) == 2 or _BY_PRODUCTS.search(name):
            continue
        elif not (has_json and _LABELME_EXPORT.search(name)):
            role = "image" if masks else "mask" if images else ""
            if not (role == "image" and name.lower().endswith(".json")):
                candidates.append(_File(name, role, _plain_stem(name)))
    return candidates


def _plain_stem(name: str) -> str:
    match = _CITYSCAPES_IMAGE.search(name) or _CITYSCAPES_MASK.search(name)
    return match[1] if match else naming.stem_of(name)


def _select(root: Path, names: list[str], pattern: str, option: str) -> dict[str, str]:
    """The matching files, and their stems without the fixed text around the pattern's `*`."""
    text = pattern.replace("\\", "/").removeprefix(f"{root.resolve().as_posix()}/")
    text = text.removeprefix("./").strip("/").casefold()
    forms = (text, f"*/{text}", f"{text}/*", f"*/{text}/*")
    matches = re.compile("|".join(fnmatch.translate(form) for form in forms)).match
    before, star, after = text.rpartition("/")[2].partition("*")
    after = after.rpartition("*")[2].rsplit(".", 1)[0]
    selected = {}
    for name in names:
        if matches(name.casefold()):
            stem = _plain_stem(name)
            trimmed = stem.casefold().removeprefix(before).removesuffix(after)
            selected[name] = trimmed if star and trimmed != stem.casefold() else stem
    if not selected:
        raise DataError(
            f"{root}: no image file matches {option}={pattern!r}. Give a folder inside it, or a "
            "pattern such as 'labels/*_gt.png'."
        )
    return selected


class _Matcher:
    def __init__(self, root: Path, files: list[_File]) -> None:
        self.root = root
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
            self._pair_labelme_by_image_path()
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
        tails = Counter(file.head_and_tail[1] for file in left)

        def without_common_tail(file: _File) -> str:
            head, tail = file.head_and_tail
            return naming.without_roles(head) if 5 * tails[tail] >= len(left) else file.core

        yield without_common_tail

    def _resolve(self, group: list[_File]) -> None:
        if len({naming.split_of(file.folder) for file in group} - {""}) > 1:
            return
        pictures = [file for file in group if not file.is_json]
        images, masks = self._roles(pictures)
        if not masks:
            images = [file for file in pictures if file.role != "mask"]
            masks = [file for file in group if file.is_json]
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
                    f"be its {role}. Choose with options.{role}s, a folder or a pattern: "
                    f"options.{role}s='{_pattern_for(files[0], files[1], other[0])}'."
                )
                return
        self.pairs.append((images[0].name, masks[0].name))
        self.paired_folders |= {images[0].folder, masks[0].folder}
        self.mask_families.add(masks[0].family)
        for file in group:
            del self.single[file.name]

    def _roles(self, files: list[_File]) -> tuple[list[_File], list[_File]]:
        """(images, masks), by the options, else by the names, else by the pixels."""
        if len(files) < 2:
            return files, []
        if any(file.role for file in files):
            images = [file for file in files if file.role == "image"]
        else:
            images = _lowest(files, lambda file: file.mask_words)
            if len(images) == len(files):
                images = _lowest(files, self._likeness)
        return images, [file for file in files if file not in images]

    def _likeness(self, file: _File) -> float:
        if file.family not in self.likeness:
            names = self.families[file.family]
            sample = names[:: max(1, len(names) // _SAMPLED_FILES)][:_SAMPLED_FILES]
            scores = [mask_likeness(self.root / name) for name in sample]
            known = [score for score in scores if score is not None]
            self.likeness[file.family] = statistics.median_low(known or [0])
            note_progress()
        return self.likeness[file.family]

    def _pair_labelme_by_image_path(self) -> None:
        by_name: dict[str, list[_File]] = defaultdict(list)
        for file in self.single.values():
            by_name[file.name.rpartition("/")[2].casefold()].append(file)
        for file in [file for file in self.single.values() if file.is_json]:
            named, embedded = labelme.image_reference(self.root / file.name)
            found = [other for other in by_name[named.casefold()] if other.name in self.single]
            found = [other for other in found if other.folder == file.folder] or found
            if len(found) == 1 or embedded:
                image = found[0] if len(found) == 1 else file
                self.pairs.append((image.name, file.name))
                self.single.pop(image.name)
                self.single.pop(file.name, None)
            note_progress()

    def _refuse_second_set_of_masks(self) -> None:
        """As in DRIVE, where `mask` has the field of view, and the labels are named otherwise."""
        taken = Counter(mask.rpartition("/")[0] for _, mask in self.pairs)
        beside = {(folder.rpartition("/")[0], count): folder for folder, count in taken.items()}
        for (folder, _, _), names in self.families.items():
            used = beside.get((folder.rpartition("/")[0], len(names)))
            if not used or len(names) < 3 or folder in self.paired_folders:
                continue
            file = self.single.get(names[0])
            if file and not file.role and self._likeness(file) >= _SURELY_A_MASK:
                raise DataError(
                    f"{self.root}: both {used} and {folder} hold a mask for each image. Name the "
                    "folder with the labels in options.masks, and the images' in options.images."
                )

    def _result(self) -> Pairing:
        result = Pairing(sorted(self.pairs))
        an_image = self.pairs[0][0] if self.pairs else ""
        words_of_an_image = naming.count_mask_words(naming.words_of(an_image))
        for file in self.single.values():
            is_mask = file.is_json or file.role == "mask" or file.family in self.mask_families
            is_mask = is_mask or file.mask_words > words_of_an_image
            (result.lone_masks if is_mask else result.lone_images).append(file.name)
        return result


def _lowest(files: list[_File], score: Callable[[_File], float]) -> list[_File]:
    least = min(map(score, files))
    return [file for file in files if score(file) == least]


def _pattern_for(wanted: _File, rival: _File, partner: _File) -> str:
    for part in reversed(wanted.folder.split("/")):
        if part and part not in rival.folder.split("/"):
            return part
    ending = wanted.name.rpartition("/")[2]
    shared = partner.stem if ending.startswith(partner.stem) else wanted.stem
    return "*" + ending.removeprefix(shared)
