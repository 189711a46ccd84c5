"""Decide what a dataset's mask values mean, say so, and refuse where it cannot be known."""

import re
from dataclasses import replace

from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.masks import label_maps
from robusttrain.vision.datasets.masks.class_table import IGNORE, ClassTable, MaskClass, look_up
from robusttrain.vision.datasets.masks.histogram import (
    BLEND_TOLERANCE,
    Histogram,
    codes_of_rows,
    histogram_of,
)
from robusttrain.vision.datasets.masks.label_maps import Entry, LabelMap
from robusttrain.vision.datasets.masks.named_classes import from_label_map, from_labelme, renamed
from robusttrain.vision.datasets.masks.stats import Draft, MaskStats, blend_tolerance, listed
from robusttrain.vision.datasets.masks.unnamed_classes import infer_classes

_SUSPECT_SHARE = 0.02
_PASCAL_NAME = re.compile(r"JPEGImages/20\d\d_\d{6}\.jpg$")


def read_classes(seen: MaskStats) -> tuple[ClassTable, str]:
    """The codebook, and a line that says how the masks were read. Findings go to `seen`."""
    draft = seen.without_ignored(_draft(seen))
    if not 2 <= len(draft.classes) <= IGNORE:
        found = listed(one.name for one in draft.classes) or "none"
        fix = "Check options.masks, options.label_map and options.ignore_value."
        if seen.lossy:
            fix = "JPEG blurs values that lie close together: save the masks as PNG."
        raise DataError(
            f"{seen.mask(0)}: the masks hold {len(draft.classes)} classes ({found}), but "
            f"training needs 2 to {IGNORE}. {fix}"
        )
    histogram, blurred = seen.histogram(draft.by_index)
    book = ClassTable(draft.classes, tuple(draft.ignored), draft.by_index)
    known = [*book.ignored, *(code for one in book.classes for code in one.codes)]
    tolerance = blend_tolerance(known) if blurred else 0.0
    unknown = look_up(histogram.codes, dict.fromkeys(known, 0), min(tolerance, BLEND_TOLERANCE)) < 0
    if unknown.any():
        _report_strays(seen, histogram[unknown], draft.by_index)
    if blurred:
        rest = "." if len(known) == 2 else ", or is ignored where none is near."
        message = "JPEG or smoothing has blurred the masks. Each pixel takes the nearest class"
        every = histogram_of(seen.rows, codes_of_rows(seen.rows, draft.by_index))
        is_far = look_up(every.codes, dict.fromkeys(known, 0), BLEND_TOLERANCE) < 0
        if (share := every.pixels[is_far].sum() / every.pixels.sum()) > _SUSPECT_SHARE:
            rest += (
                f" {share:.0%} of the pixels are far from every class, so one may have been "
                "missed: if so, name them all in options.label_map."
            )
        seen.findings.append(Finding("blurred_masks", message + rest, [seen.mask(0)]))
    return replace(book, tolerance=tolerance), _describe(seen, draft, histogram)


def _draft(seen: MaskStats) -> Draft:
    options = seen.options
    given = None
    if options.label_map == "cityscapes" and _are_train_ids(seen):
        given = label_maps.cityscapes_map("trainids")
    elif options.label_map:
        given = label_maps.from_option(options.label_map, seen.files.root)
    elif options.classes:
        given = LabelMap("options.classes", [Entry(str(name)) for name in options.classes])
    if "labelme" in seen.kinds:
        return from_labelme(seen, given)
    if given:
        draft = from_label_map(seen, given)
        if options.label_map and options.classes:
            return renamed(seen, draft, list(options.classes), "options.classes")
        return draft
    for label_map in _maps_in_the_folder(seen):
        try:
            return from_label_map(seen, label_map)
        except DataError as error:
            seen.warn("unused_label_map", f"Not used: {error}", [label_map.source])
    if kind := seen.scan.facts["cityscapes_kind"]:
        return from_label_map(seen, label_maps.cityscapes_map(kind))
    draft = infer_classes(seen)
    is_pascal = all(_PASCAL_NAME.search(seen.scan.images[end]) for end in (0, -1))
    if is_pascal and draft.numbered:
        return from_label_map(seen, label_maps.voc_map())
    return draft


def _are_train_ids(seen: MaskStats) -> bool:
    """Of Cityscapes' plain ids, trees, sky and cars are all above the last train id."""
    return all(value < 20 or value == 255 for value in seen.histogram(True)[0].values)


def _maps_in_the_folder(seen: MaskStats) -> list[LabelMap]:
    maps: dict[str, LabelMap] = {}
    for name in label_maps.find_label_maps(seen.files):
        try:
            found = label_maps.read_label_map(seen.files.root / name)
        except DataError as error:
            seen.warn("unused_label_map", f"Not used: {error}", [seen.files.root / name])
            continue
        first = maps.setdefault(name.rpartition("/")[2], found)
        if first.entries != found.entries:
            raise DataError(
                f"{found.source}: differs from {first.source}, so one mask value may mean two "
                "classes. Set options.label_map to the file that holds for every mask, or "
                "train on labelme's JSON files rather than on masks exported one by one."
            )
    return list(maps.values())


def _report_strays(seen: MaskStats, strays: Histogram, by_index: bool) -> None:
    message = (
        f"Stray mask values are ignored: {listed(map(seen.show, strays.values))} "
        f"({int(strays.pixels.sum()):,} pixels). To train on them, name them in "
        "options.label_map."
    )
    seen.warn("stray_value", message, seen.files_with(strays.values, by_index))


def _describe(seen: MaskStats, draft: Draft, histogram: Histogram) -> str:
    def show(one: MaskClass) -> str:
        held = [seen.show(code) for code in one.codes if code in histogram.values]
        hidden = not held or held == [one.name] or "labelme" in seen.kinds
        return one.name if hidden else f"{one.name} ({', '.join(held[:3])})"

    line = f"{len(draft.classes)} classes, read as {draft.how}: "
    line += listed(map(show, draft.classes), 24)
    if ignored := [code for code in dict.fromkeys(draft.ignored) if code in histogram.values]:
        return f"{line}; ignored: {listed(map(seen.show, ignored))}"
    if 255 in histogram.values and any(255 in one.codes for one in draft.classes):
        return f"{line}; 255 is a class, not 'ignore' (see options.ignore_value)"
    return line
