"""A folder of masks for each class, such as masks/crack/ and masks/rust/."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import combinations

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming, shapes
from robusttrain.vision.datasets.folder import DataFolder, either
from robusttrain.vision.datasets.formats import pairing
from robusttrain.vision.datasets.formats.parsing import class_name
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.masks.decoding import foreground
from robusttrain.vision.datasets.naming import folder_of
from robusttrain.vision.datasets.records import Labels, Record

EACH_CLASS = "{class}"
_SAMPLED = 16

Layers = dict[str, dict[str, str]]  # for each image, the mask of each class


def find_layers(
    folder: DataFolder, images: dict[str, str], masks: list[str], paired: int, labels: Labels
) -> Layers:
    """Empty unless options.masks asks for them, or they label more than the `paired` images."""
    pattern, by_class = folder.settings.labels or "", defaultdict(list)
    for name in masks:
        label = _class_in(name, pattern) if EACH_CLASS in pattern else _class_of(folder_of(name))
        by_class[label].append(name)
    by_class.pop("", None)
    if EACH_CLASS not in pattern and not 2 <= len(by_class) < 255:
        return {}
    taken = {name for files in by_class.values() for name in files}
    others = [name for name in folder.images if name not in taken]
    layers, lone = defaultdict[str, dict[str, str]](dict), []
    for label, files in sorted(by_class.items()):
        stems = pairing.stems_of(files, pattern.replace(EACH_CLASS, label))
        found = pairing.find_pairs(folder.root, others + files, images, stems)
        lone += found.lone_masks
        for image, mask in found.pairs:
            layers[image][label] = mask
    if EACH_CLASS not in pattern:
        shared = [own for own in layers.values() if len(own) > 1]
        if len(layers) <= paired or not shared:
            return {}
        _refuse_versions(folder, shared)
        labels.findings.add("read_as_classes", detail=", ".join(sorted(by_class)))
    labels.format, labels.classes = "class folders", {class_name(x): x for x in sorted(by_class)}
    labels.findings.add_each("missing_image", lone)
    labels.findings.add_each("unpaired_image", (n for n in images or others if n not in layers))
    for image, own in layers.items():
        labels.findings.add("absent_class", image, len(by_class) - len(own))
    return layers


def read_layers(folder: DataFolder, layers: Layers, record: Record) -> None:
    for label, name in layers[str(record.image)].items():
        height, width = (pixels := foreground(folder.root / name)).shape
        if record.declared_size not in (None, (width, height)):
            raise DataError(f"{name}: has another size than {record.source}. Export it again.")
        record.declared_size = width, height
        if pixels.any():
            record.shapes[len(record.boxes)] = outline = [shapes.bitmap(pixels)]
            record.add(class_name(label), shapes.box_around(outline))


def warn_of_folders(pairs: list[tuple[str, str]], labels: Labels) -> None:
    """With each image's only mask in masks/a/ or masks/b/, those may be classes or mere parts."""
    examples = {(folder_of(image), folder_of(mask)): mask for image, mask in pairs}
    found = {
        label: mask
        for (own, home), mask in examples.items()
        if (label := _class_of(home))
        and naming.neutral_parts(label)[0] not in naming.neutral_parts(own)
    }
    if len(found) > 1 and len({own for own, _ in examples}) < len(examples):
        label, mask = next(iter(found.items()))
        labels.findings.add("class_folders", mask, detail=_pattern_for(label, mask))


def _class_in(name: str, pattern: str) -> str:
    before, _, after = pattern.replace("\\", "/").removeprefix("./").partition(EACH_CLASS)
    before, after = (re.escape(x).replace(r"\*", "[^/]*") for x in (before, after.rstrip("/")))
    match = re.search(f"(?:^|/){before}([^/]+?){after}(?:/|$)", name, re.IGNORECASE)
    return match[1] if match and not is_image_name(match[1]) else ""


@lru_cache(maxsize=4096)
def _class_of(home: str) -> str:
    """The part of a mask's folder that may name its class: "crack" in train/masks/crack."""
    parts = home.split("/")
    for place in reversed(range(1, len(parts))):
        if any(naming.neutral_parts(parts[place])) and not naming.split_of(parts[place]):
            return parts[place] if naming.count_mask_words("/".join(parts[:place])) else ""
    return ""


def _pattern_for(label: str, mask: str) -> str:
    parent = naming.file_name(mask.rpartition(f"/{label}/")[0])
    return f"{naming.for_any_split(parent, mask)}/{EACH_CLASS}"


def _refuse_versions(folder: DataFolder, shared: list[dict[str, str]]) -> None:
    """Two annotators, or two forms of one mask, mark the same pixels. Classes mostly do not."""
    common, smaller = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    has_background = False
    with suppress(DataError, ValueError):  # masks of many values, or of several sizes
        for own in shared[:: max(1, len(shared) // _SAMPLED)]:
            masks = {label: foreground(folder.root / name) for label, name in own.items()}
            has_background |= not np.logical_or.reduce([*masks.values()]).all()
            for a, b in combinations(masks, 2):
                common[a, b] += (masks[a] & masks[b]).sum()
                smaller[a, b] += min(masks[a].sum(), masks[b].sum())
        if has_background and all(5 * common[pair] <= smaller[pair] for pair in common):
            return
    (label, first), (_, second), *_ = shared[0].items()
    raise DataError(
        f"{folder.root}: {first} and {second} could be two versions of one mask, or two classes. "
        f"Choose a version with {either('options.masks', first, second)}, or read each folder as "
        f"a class with options.masks='{_pattern_for(label, first)}'."
    )
