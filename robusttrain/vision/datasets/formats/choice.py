"""Choose the format of a folder's labels, and give every label with its image and its splits."""

import re
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.vision.datasets import matching, naming
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats import mask_files, reading, yolo
from robusttrain.vision.datasets.formats.class_folders import EACH_CLASS
from robusttrain.vision.datasets.formats.reading import FORMATS, LabelReader
from robusttrain.vision.datasets.masks.decoding import mask_likeness
from robusttrain.vision.datasets.records import Labels
from robusttrain.vision.datasets.split_lists import assign_splits

# Sets in these formats often hold a copy in another one, which is then passed over.
_PRIMARY_FOR_MASKS, _PRIMARY_FOR_BOXES = ("masks", "labelme"), ("coco", "voc", "yolo", "labelme")
_MAY_BE_LABELS = re.compile(r"\.(\w*jsonl?|xml|txt|[ct]sv|odgt|mat|np[yz]|nii|gz|h5|parquet|shp)$")
_STRAY_SHARE = 0.1


def read_labels(folder: DataFolder, chosen: Path | None, names: list[str]) -> Labels:
    """`chosen` is the file that options.data gives. `names` are for YOLO's class numbers."""
    labels = _read_chosen_format(folder, chosen, names)
    total = len(labels.errors) + sum(one.source != one.wanted for one in labels.records)
    if 2 * len(labels.errors) > total:
        raise DataError(
            f"{folder.root}: {len(labels.errors):,} of {total:,} label files cannot be read. The "
            f"first is {next(iter(labels.errors.values()))}"
        )
    labels.findings.add_each("unreadable_labels", labels.errors.values())
    assign_splits(folder, labels)
    return labels


def _read_chosen_format(folder: DataFolder, chosen: Path | None, names: list[str]) -> Labels:
    settings, asked = folder.settings, _asked_format(folder, chosen)
    masks, found = Labels("masks"), {}
    if asked == "masks" or (asked == "auto" and settings.draws and not (chosen or settings.labels)):
        try:
            masks = mask_files.read(folder)
        except DataError as error:  # several sets of masks may have been drawn from one of shapes
            drawn = LabelReader(folder, None, asked, names).found if not settings.labels else {}
            others = [n for n, one in drawn.items() if any(r.shapes for r in one.records)]
            advice = "".join(f" Or read the shapes, with options.format={n}." for n in others)
            raise DataError(f"{error}{advice}") from None
        if asked == "masks" or mask_likeness(folder.root, [one.source for one in masks.records]):
            found = {"masks": masks} if masks.example else {}
        is_whole = masks.findings.count("unpaired_image") < _STRAY_SHARE * len(masks.records)
        if found and (is_whole or asked == "masks"):
            return masks
    folder.keep_chosen_images()
    reader = LabelReader(folder, chosen, asked, names)
    found |= {name: reader.found[name] for name in FORMATS if name in reader.found}
    if asked == "auto" and settings.draws:
        found = _without_plain_boxes(folder, found, bool(masks.records))
    name = _choose(folder, found) if asked == "auto" else asked
    if name in FORMATS and (labels := reader.complete(name)).example:
        matching.match_images(folder, labels, FORMATS[name].per_image)
        if name == "yolo":
            yolo.name_classes(folder, labels, reader.manifest)
        if not chosen or name == "yolo":
            matching.add_unlabelled_images(folder, labels)
        return labels
    if not masks.records:
        raise DataError(f"{folder.root}: {_explain_no_labels(folder, masks, reader.problems)}")
    return masks


def _asked_format(folder: DataFolder, chosen: Path | None) -> str:
    settings = folder.settings
    if chosen and chosen.suffix.lower() in (".yaml", ".yml"):
        return "yolo"
    if settings.format != "auto" or chosen:
        return settings.format
    pattern = (settings.labels or "").replace(EACH_CLASS, "*")
    names_masks = settings.draws and pattern and naming.select(folder.root, folder.images, pattern)
    return (
        "masks" if names_masks or (settings.object_masks is True and not settings.draws) else "auto"
    )


def _without_plain_boxes(
    folder: DataFolder, found: dict[str, Labels], has_masks: bool
) -> dict[str, Labels]:
    kept = {
        name: labels
        for name, labels in found.items()
        if name in _PRIMARY_FOR_MASKS or not labels.records or any(r.shapes for r in labels.records)
    }
    for name in [] if kept or has_masks else found:
        raise DataError(
            f"{folder.root / found[name].example}: holds boxes, and no outlines to make masks of. "
            f"Train a detector on them, or draw them as rectangles with options.format={name}."
        )
    return kept


def _choose(folder: DataFolder, found: dict[str, Labels]) -> str:
    """By how many images each format labels, so that a stray file decides nothing."""
    settings = folder.settings
    primary = _PRIMARY_FOR_MASKS if settings.draws else _PRIMARY_FOR_BOXES
    if settings.old_rules:
        found = {name: found[name] for name in found if name in primary} or found
    if len(found) < 2:
        return next(iter(found), "")
    covered = {name: _images_in(folder, labels) for name, labels in found.items()}
    if {"masks", "labelme"} <= covered.keys() and covered["labelme"] <= covered["masks"]:
        del covered["labelme"]  # the masks were made from those files
    most = max(map(len, covered.values()))
    rivals = [name for name in covered if len(covered[name]) >= _STRAY_SHARE * most]
    first = [name for name in rivals if name in primary]
    if len(first) == 1 and 2 * len(covered[first[0]]) >= most:
        rivals = first
    if len(rivals) > 1:
        examples = ", ".join(f"{name} ({found[name].example})" for name in rivals)
        choices = " or ".join(f"options.format={name}" for name in rivals)
        pattern = f"{settings.labels_key}='*{Path(found[rivals[-1]].example).suffix}'"
        raise DataError(
            f"{folder.root}: holds labels in several formats, which may differ: {examples}. "
            f"Choose with {choices}, or with a pattern such as {pattern}."
        )
    for name in (name for name in covered if name != rivals[0] and covered[name]):
        found[rivals[0]].findings.add("unused_labels", found[name].example, detail=name)
    return rivals[0]


def _images_in(folder: DataFolder, labels: Labels) -> set[str]:
    """Roughly, by their bare names. A broken COCO file may be about all of them."""
    if labels.format == "coco" and labels.errors:
        return set(folder.by_stem)
    names = [one.image or one.wanted for one in labels.records]
    if labels.format in FORMATS and FORMATS[labels.format].per_image:
        names = [naming.bare_name(one.source) for one in labels.records]
    return {naming.image_key(naming.file_name(name)) for name in names} & folder.by_stem.keys()


def _explain_no_labels(folder: DataFolder, masks: Labels, problems: dict[str, str]) -> str:
    files = [name for name in folder.names if _MAY_BE_LABELS.search(name.lower())]
    files = [name for name in files if not reading.is_about_the_set(name)]
    files.sort(key=lambda n: (not folder.has_image_named_like(n), not naming.count_mask_words(n)))
    lone_image, lone_mask = map(masks.findings.first, ("unpaired_image", "missing_image"))
    if not folder.images or (lone_mask and not lone_image):
        have = f"labels, such as {lone_mask or files[0]}, but " if lone_mask or files else ""
        return f"has {have}no images. Set options.data to the folder above images and labels."
    wanted = "masks" if folder.settings.draws else "boxes"
    text = f"has {len(folder.images):,} images, such as {folder.images[0]}, but no {wanted}."
    if lone_mask:
        text = f"no mask has the name of an image, as with {lone_image} and {lone_mask}."
    if problems:
        text += f" It cannot use {next(iter(problems.values()))}"
    elif files:
        formats = ", ".join(one.title for one in FORMATS.values())
        text += f" {files[0]} is for no image here, or is in none of these formats: {formats}."
        text += " A table needs a header such as filename,class,xmin,ymin,xmax,ymax." * files[
            0
        ].lower().endswith(reading.CSV)
    if folder.settings.draws:
        text += (
            " A mask has its image's name, in a folder such as masks/ or with an ending such as "
            "_mask. For other layouts, set options.images and options.masks: each to a folder, or "
            "to a pattern such as 'gt_*.tif', whose * is what the names share."
        )
    elif any(map(naming.count_mask_words, folder.images)):
        text += " If there are masks with a value for each object, set options.object_masks=true."
    return text
