"""Mask images as labels: which files they are, and what each task takes from them."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import suppress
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
    is_asked, error = EACH_CLASS in (settings.labels or ""), None
    try:
        found = found if found.pairs or is_asked else _pair(folder, names, images, masks)
    except DataError as doubt:
        error = doubt
    if settings.draws and not settings.old_rules:
        if error or is_asked or len(found.lone_masks) > max(2, len(found.pairs) / 10):
            layers = class_folders.find_layers(
                folder, images, list(masks or names), len(found.pairs), labels
            )
        if layers:
            found = pairing.Pairing(
                [(name, next(iter(own.values()))) for name, own in layers.items()]
            )
        else:
            class_folders.warn_of_folders(found.pairs, labels)
    if error and not layers:
        raise error
    labels.records = [Record(mask, "", naming.bare_name(n), image=n) for n, mask in found.pairs]
    if not settings.old_rules:
        drop_stand_ins(folder, labels.records)
        _drop_figures(folder, labels)
    # Other sets of masks are no fault once one is chosen. Test sets often come without labels.
    others = {name for name in found.lone_masks if masks and name not in masks}
    labels.findings.add_each("missing_image", (x for x in found.lone_masks if x not in others))
    for name in [*found.lone_images, *sorted(others)]:
        if name in others or naming.split_of(folder_of(name)) == "test":
            labels.findings.add("unlabelled_folder", folder_of(name))
        else:
            labels.findings.add("unpaired_image", name)
    if (
        settings.unlabelled == "empty"
        and labels.records
        and labels.findings.count("unpaired_image")
    ):
        raise DataError(
            f"{folder.root / labels.findings.first('unpaired_image')}: has no mask, and none "
            "can be made up for options.unlabelled=empty. Save a blank one, or drop the option."
        )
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


def _pair(
    folder: DataFolder, names: list[str], images: dict[str, str], masks: dict[str, str]
) -> pairing.Pairing:
    stated = {} if folder.settings.match_by == "name" else _stated_pairs(folder, images, masks)
    taken = {*stated, *stated.values()}
    rest = [name for name in names if name not in taken]
    found = pairing.find_pairs(folder.root, rest, images, masks, folder.settings.old_rules)
    found.pairs += [(image, mask) for image, mask in stated.items() if mask]
    found.lone_images += [image for image, mask in stated.items() if not mask]
    return found


def _stated_pairs(
    folder: DataFolder, images: dict[str, str], masks: dict[str, str]
) -> Mapping[str, str | None]:
    """The mask that a further column of the lists gives each image. None if that is missing."""

    def find(path: str, among: Container[str], besides: Container[str] = ()) -> str | None:
        for ending in naming.endings(naming.image_key(path)):
            found = [x for x in folder.by_ending.get(ending, ()) if x not in besides]
            found = [name for name in found if not among or name in among]
            if found := [x for x in found if family_of(x)[1] == family_of(path)[1]] or found:
                return found[0] if len(found) == 1 else None
        return None

    lines = (paths_in(x) for name in split_lists(folder) for x in read_lines(folder.root / name))
    rows = {find(paths[0], images) or "": paths for paths in lines if len(paths) > 1}
    rows.pop("", None)
    least = decoding.mask_likeness(folder.root, list(rows))
    for column in range(1, min(map(len, rows.values()), default=0)):
        pairs = {image: find(paths[column], masks, rows) for image, paths in rows.items()}
        found = list(filter(None, pairs.values()))
        if 2 * len(found) > len(rows) and decoding.mask_likeness(folder.root, found) > least:
            return pairs
    return {}


def _drop_figures(folder: DataFolder, labels: Labels) -> None:
    """One or two pairs above all the others, or among the documents, with values of their own."""

    def values(records: list[Record]) -> set[int]:
        found: set[int] = set()
        for record in records[:: max(1, len(records) // 16)]:
            with suppress(DataError):
                counts = decoding.count_values(
                    (mask := decoding.read_mask(folder.root / record.source)).pixels
                )
                found.update(decoding.codes_of(mask, counts.values[counts.solid > 0]).tolist())
        return found

    homes = defaultdict(list)
    for record in (record for record in labels.records if record.image):
        homes[folder_of(str(record.image))].append(record)
    main = max(homes, key=lambda home: len(homes[home]), default="")
    for home, records in homes.items() if len(homes.get(main, ())) >= 5 else ():
        is_apart = home in naming.folders_above(main) or _FIGURES.match(home)
        if (
            len(records) <= 2
            and is_apart
            and not naming.split_of(home)
            and values(records) - values(homes[main])
        ):
            labels.records = [record for record in labels.records if record not in records]
            labels.findings.add_each("stray_pair", (record.source for record in records))
