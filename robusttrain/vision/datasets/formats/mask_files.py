"""Mask images as labels: which files they are, and what each task takes from them."""

import re
from collections import Counter
from functools import partial

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming, shapes
from robusttrain.vision.datasets.folder import DataFolder, family_of
from robusttrain.vision.datasets.formats import class_folders, pairing
from robusttrain.vision.datasets.formats.class_folders import EACH_CLASS
from robusttrain.vision.datasets.formats.parsing import read_lines
from robusttrain.vision.datasets.masks import decoding
from robusttrain.vision.datasets.matching import drop_stand_ins
from robusttrain.vision.datasets.naming import folder_of
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.records import Labels, Record
from robusttrain.vision.datasets.split_lists import paths_in, split_lists

_MOST_OBJECTS = 4096
_FIGURES = re.compile(
    r"(docs?|figs?|figures?|assets|readme|media|screenshots?)(/|$)", re.IGNORECASE
)


def read(folder: DataFolder) -> Labels:
    settings, labels = folder.settings, Labels("masks")
    # labelme's exports repeat what its JSON files hold.
    drawn = {naming.bare_name(name) for name in folder.with_suffix(".json")}
    exported = re.compile(r"([^/]+)_json/(img|label)\.png$").search
    names = [n for n in folder.images if not (drawn and (at := exported(n)) and at[1] in drawn)]
    images = masks = dict[str, str]()
    if pattern := settings.images:
        images = pairing.stems_of(folder.chosen(names, pattern, "options.images"), pattern)
    if pattern := settings.labels:
        chosen = folder.chosen(names, pattern.replace(EACH_CLASS, "*"), settings.labels_key)
        masks = pairing.stems_of(chosen, pattern)
    found, layers = pairing.pair_cityscapes(folder.root, [] if images or masks else names), {}
    if settings.draws and not (found.pairs or settings.old_rules):
        layers = class_folders.find_layers(folder, images, list(masks or names), labels)
        found.pairs += [(image, next(iter(own.values()))) for image, own in layers.items()]
    if not found.pairs:
        stated = {} if masks or settings.match_by == "name" else _stated_pairs(folder)
        taken = {*stated, *stated.values()}
        rest = [name for name in names if name not in taken]
        found = pairing.find_pairs(folder.root, rest, images, masks, settings.old_rules)
        found.pairs += [(image, mask) for image, mask in stated.items() if mask]
        found.lone_images += [image for image, mask in stated.items() if not mask]
    labels.records = [Record(mask, "", naming.bare_name(n), image=n) for n, mask in found.pairs]
    if not settings.old_rules:
        drop_stand_ins(folder, labels.records)
        _drop_figures(labels)
    labels.findings.add_each("missing_image", found.lone_masks)
    for name in found.lone_images:
        if naming.split_of(folder_of(name)) == "test":  # often published without labels
            labels.findings.add("unlabelled_folder", folder_of(name))
        else:
            labels.findings.add("unpaired_image", name)
    if layers or not settings.draws:
        read_one = (
            partial(class_folders.read_layers, folder, layers)
            if layers
            else partial(_read_objects, folder)
        )
        errors = list(map_with_progress(read_one, labels.records, "Reading masks"))
        labels.errors = {r.source: str(e) for r, e in zip(labels.records, errors, strict=True) if e}
        labels.records = [record for record in labels.records if record.source not in labels.errors]
    return labels


def _read_objects(folder: DataFolder, record: Record) -> None:
    """For detection: each value of the mask is one object, except a border of 255."""
    mask = decoding.read_mask(folder.root / record.source)
    record.declared_size = mask.pixels.shape[1], mask.pixels.shape[0]
    values = np.unique(mask.pixels).tolist()
    if mask.lossy or len(values) > _MOST_OBJECTS:
        raise DataError(f"{record.source}: is a JPEG or a photograph. Save the masks as PNG.")
    for value in (x for x in values if x and (x != 255 or 254 in values or values == [0, 255])):
        record.add("object", shapes.box_around([shapes.bitmap(mask.pixels == value)]))


def _stated_pairs(folder: DataFolder) -> dict[str, str | None]:
    """The mask that a list's second column gives each image. None if that file is missing."""

    def find(path: str) -> str | None:
        for ending in naming.endings(naming.image_key(path)):
            found = [
                x for x in folder.by_ending.get(ending, ()) if family_of(x)[1] == family_of(path)[1]
            ]
            if found := [name for name in found if name not in stated] or found:
                return found[0] if len(found) == 1 else None
        return None

    stated: dict[str, str | None] = {}
    lines = (paths_in(x) for name in split_lists(folder) for x in read_lines(folder.root / name))
    rows = [(find(paths[0]), paths[1]) for paths in lines if len(paths) == 2]
    stated = {image: None for image, _ in rows if image}
    pairs = {image: mask for image, path in rows if image and (mask := find(path)) not in stated}
    return stated | pairs if 2 * sum(map(bool, pairs.values())) > len(stated) else {}


def _drop_figures(labels: Labels) -> None:
    """One or two pairs above all the others, or among the documents, are not part of the set."""
    counts = Counter(folder_of(record.image or "") for record in labels.records)
    largest, most = max(counts.items(), key=lambda item: item[1], default=("", 0))
    for record in list(labels.records) if most >= 5 else ():
        home = folder_of(record.image or "")
        is_apart = f"/{largest}".startswith(f"/{home}/".replace("//", "/")) or _FIGURES.match(home)
        if record.image and counts[home] <= 2 and is_apart and not naming.split_of(home):
            labels.records.remove(record)
            labels.findings.add("stray_pair", record.source)
