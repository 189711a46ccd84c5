"""Decide which class each mask value means. Raise an error if that cannot be known."""

import os
import re

from robusttrain.errors import DataError
from robusttrain.vision.datasets.masks import label_maps
from robusttrain.vision.datasets.masks.class_table import IGNORE, ClassTable, MaskClass
from robusttrain.vision.datasets.masks.label_maps import Entry, LabelMap
from robusttrain.vision.datasets.masks.named_classes import (
    cityscapes_kind,
    from_label_map,
    from_shapes,
    renamed,
)
from robusttrain.vision.datasets.masks.stats import Draft, Histogram, MaskStats, blend_tolerance
from robusttrain.vision.datasets.masks.unnamed_classes import as_objects, infer_classes
from robusttrain.wording import listed

_SUSPECT_SHARE = 0.02
_PASCAL_NAME = re.compile(r"JPEGImages/20\d\d_\d{6}\.jpg$")


def read_classes(stats: MaskStats, map_files: list[str]) -> tuple[ClassTable, str]:
    """The class table, and a line that says how the masks were read. Findings go to `stats`."""
    draft = stats.without_ignored(_draft(stats, map_files))
    if not 2 <= len(draft.classes) <= IGNORE:
        found = draft.names() or "none"
        fix = "Check options.masks, options.label_map and options.ignore_value."
        if len(draft.classes) > IGNORE:
            fix = "Choose some with options.classes, or set options.object_masks=true for objects."
        elif stats.lossy:
            fix = "JPEG blurs values that lie close together: save the masks as PNG."
        raise DataError(
            f"{stats.mask(0)}: the masks hold {len(draft.classes)} classes ({found}), but "
            f"training needs 2 to {IGNORE}. {fix}"
        )
    histogram, blurred = stats.histogram(draft.by_index)
    if draft.others != IGNORE:
        table = ClassTable(draft.classes, tuple(draft.ignored), draft.by_index, 0, draft.others)
        return table, _describe(stats, draft, histogram)
    known = [*draft.ignored, *(code for one in draft.classes for code in one.codes)]
    if (unknown := stats.is_unknown(known, draft.by_index)).any():
        strays = histogram[unknown]
        shown = (
            f"{listed([*map(stats.show, strays.values)], 12)} ({strays.pixels.sum():,.0f} pixels)"
        )
        stats.findings.add_each(
            "stray_value", stats.files_with(strays.values, draft.by_index), shown
        )
    if blurred:
        rest = "." if len(known) == 2 else ", or is ignored where none is near."
        if (share := stats.share_far_from(known, draft.by_index)) > _SUSPECT_SHARE:
            rest += (
                f" {share:.0%} of the pixels are far from every class, so one may have been "
                "missed: if so, name them all in options.label_map."
            )
        stats.findings.add("blurred_masks", stats.scan.sources[0], detail=rest)
    tolerance = blend_tolerance(known) if blurred else 0.0
    table = ClassTable(draft.classes, tuple(draft.ignored), draft.by_index, tolerance)
    return table, _describe(stats, draft, histogram)


def _draft(stats: MaskStats, map_files: list[str]) -> Draft:
    options = stats.options
    given = None
    if options.label_map == "cityscapes" and _are_train_ids(stats):
        given = label_maps.cityscapes_map("trainids")
    elif options.label_map and not stats.scan.facts["has_used_label_map"]:
        given = label_maps.from_option(options.label_map, stats.scan.root, options.old_rules)
    elif options.classes:
        given = LabelMap("options.classes", [Entry(str(name)) for name in options.classes])
    if "shapes" in stats.kinds:
        return from_shapes(stats, given)
    if objects := as_objects(
        stats, not (options.label_map or map_files) and len(options.classes or ()) <= 2
    ):
        return (
            renamed(stats, objects, list(options.classes), "options.classes")
            if options.classes
            else objects
        )
    if given:
        draft = from_label_map(stats, given)
        if options.label_map and options.classes:
            return renamed(stats, draft, list(options.classes), "options.classes")
        return draft
    for label_map in _maps_in_the_folder(stats, map_files):
        try:
            return from_label_map(stats, label_map)
        except DataError as error:
            stats.findings.add("unused_label_map", os.path.abspath(label_map.source), 1, str(error))
    if kind := cityscapes_kind(stats):
        return from_label_map(stats, label_maps.cityscapes_map(kind))
    draft = infer_classes(stats)
    is_pascal = all(_PASCAL_NAME.search(stats.scan.images[end]) for end in (0, -1))
    if is_pascal and draft.numbered:
        return from_label_map(stats, label_maps.voc_map())
    return draft


def _are_train_ids(stats: MaskStats) -> bool:
    """With Cityscapes' plain ids, trees, sky and cars would all be above the last train id."""
    return all(value < 20 or value == 255 for value in stats.histogram(True)[0].values)


def _maps_in_the_folder(stats: MaskStats, names: list[str]) -> list[LabelMap]:
    maps: dict[str, LabelMap] = {}
    for name in names:
        try:
            found = label_maps.read_label_map(stats.scan.root / name, stats.options.old_rules)
        except DataError as error:
            stats.findings.add("unused_label_map", name, detail=str(error))
            continue
        first = maps.setdefault(name.rpartition("/")[2], found)
        if first.entries != found.entries:
            raise DataError(
                f"{found.source}: differs from {first.source}, so one mask value may mean two "
                "classes. Set options.label_map to the file that holds for every mask, or "
                "train on labelme's JSON files rather than on masks exported one by one."
            )
    return list(maps.values())


def _describe(stats: MaskStats, draft: Draft, histogram: Histogram) -> str:
    def show(one: MaskClass) -> str:
        held = [stats.show(code) for code in one.codes if code in histogram.values]
        hidden = not held or held == [one.name] or "shapes" in stats.kinds
        return one.name if hidden else f"{one.name} ({', '.join(held[:3])})"

    line = f"{len(draft.classes)} classes, read as {draft.how}: "
    line += listed([*map(show, draft.classes)], 24)
    if ignored := [code for code in dict.fromkeys(draft.ignored) if code in histogram.values]:
        return f"{line}; ignored: {listed([*map(stats.show, ignored)], 12)}"
    if 255 in histogram.values and any(255 in one.codes for one in draft.classes):
        return f"{line}; 255 is a class, not 'ignore' (see options.ignore_value)"
    return line
