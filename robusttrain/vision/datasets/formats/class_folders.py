"""A folder of masks for each class, such as masks/crack/ and masks/rust/."""

import re
from collections import defaultdict
from itertools import combinations

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming, shapes
from robusttrain.vision.datasets.folder import DataFolder, either
from robusttrain.vision.datasets.formats import pairing
from robusttrain.vision.datasets.formats.parsing import class_name
from robusttrain.vision.datasets.masks.decoding import foreground
from robusttrain.vision.datasets.naming import folder_of
from robusttrain.vision.datasets.records import Labels, Record

EACH_CLASS = "{class}"
_SAMPLED = 16

Layers = dict[str, dict[str, str]]  # for each image, the mask of each class


def find_layers(
    folder: DataFolder, images: dict[str, str], masks: list[str], labels: Labels
) -> Layers:
    """Empty unless options.masks asks for class folders, or `masks` clearly lie in some."""
    pattern = folder.settings.labels or ""
    homes = {home: _class_in(home, pattern) for home in set(map(folder_of, masks))}
    by_class = defaultdict(list)
    for name in masks:
        by_class[homes[folder_of(name)]].append(name)
    by_class.pop("", None)
    others = [name for name in folder.images if not homes.get(folder_of(name))]
    # With images/site1/ and masks/site1/, the folders only divide the set.
    mirrored = by_class.keys() & {
        x for home in set(map(folder_of, others)) for x in home.split("/")
    }
    if EACH_CLASS not in pattern and (mirrored or not 2 <= len(by_class) < 255):
        return {}
    layers, lone = defaultdict[str, dict[str, str]](dict), []
    for label, files in sorted(by_class.items()):
        found = pairing.find_pairs(
            folder.root, others + files, images, pairing.stems_of(files, pattern)
        )
        lone += found.lone_masks
        for image, mask in found.pairs:
            layers[image][label] = mask
    if not layers or (EACH_CLASS not in pattern and not _are_classes(folder, layers, labels)):
        return {}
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


def _class_in(home: str, pattern: str) -> str:
    """The part of a mask's folder that may name its class: "crack" in train/masks/crack."""
    if EACH_CLASS in pattern:
        before, _, after = pattern.replace("\\", "/").removeprefix("./").partition(EACH_CLASS)
        before, after = (re.escape(x).replace(r"\*", ".*") for x in (before, after.split("/")[0]))
        match = re.search(f"(?:^|/){before}([^/]+){after}(?:/|$)", home, re.IGNORECASE)
        return match[1] if match else ""
    parts = home.split("/")
    for place in reversed(range(1, len(parts))):
        if any(naming.neutral_parts(parts[place])) and not naming.split_of(parts[place]):
            return parts[place] if naming.count_mask_words("/".join(parts[:place])) else ""
    return ""


def _are_classes(folder: DataFolder, layers: Layers, labels: Labels) -> bool:
    """Two annotators, or two versions, mark the same pixels. Two classes mostly do not."""
    shared = [own for own in layers.values() if len(own) > 1]
    (label, name), *others = (shared or list(layers.values()))[0].items()
    parent = naming.file_name(name.rpartition(f"/{label}/")[0])
    pattern = f"{'*' if naming.split_of(parent) else parent}/{EACH_CLASS}"
    if not shared:
        labels.findings.add("class_folders", name, detail=pattern)
        return False
    common = total = 0
    try:
        for own in shared[:: max(1, len(shared) // _SAMPLED)]:
            for a, b in combinations([foreground(folder.root / x) for x in own.values()], 2):
                common, total = common + (a & b).sum(), total + (a | b).sum()
    except (DataError, ValueError):  # masks of many values, or of several sizes
        total = 0
    if 2 * common >= total:
        raise DataError(
            f"{folder.root}: {name} and {others[0][1]} could be two versions of one mask, or two "
            f"classes. Choose a version with {either('options.masks', name, others[0][1])}, or "
            f"read each folder as a class with options.masks='{pattern}'."
        )
    return True
