"""Match a label map, a list of names or the shapes' labels to the mask values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from robusttrain.errors import DataError
from robusttrain.vision.datasets.findings import note_similar_classes
from robusttrain.vision.datasets.formats.pairing import CITYSCAPES_MASK
from robusttrain.vision.datasets.masks.benchmarks import voc_color
from robusttrain.vision.datasets.masks.class_table import MaskClass
from robusttrain.vision.datasets.masks.decoding import color_code, label_code, show_code
from robusttrain.vision.datasets.masks.label_maps import Entry, LabelMap
from robusttrain.vision.datasets.masks.measuring import KINDS
from robusttrain.vision.datasets.masks.stats import Draft, Histogram, MaskStats
from robusttrain.vision.datasets.masks.unnamed_classes import infer_classes
from robusttrain.vision.drawing import BACKGROUND_NAMES
from robusttrain.wording import listed

_MOST_UNNAMED_SHARE = 0.05
_MAP_EXAMPLE = "options.label_map='{0: background, 1: object, 255: ignore}'"


def from_label_map(stats: MaskStats, label_map: LabelMap) -> Draft:
    entries = label_map.entries
    if label_map.is_names_only:
        draft = infer_classes(stats)
        numbers = [one.codes[0] for one in draft.classes]
        kept = len(stats.without_ignored(draft).classes)
        one_each = len(entries) in (len(numbers), kept) and numbers[-1] >= len(entries)
        from_one = 0 in stats.ignored_codes() and numbers[-1] == len(entries)
        if not draft.numbered or (one_each and not from_one):
            return renamed(stats, draft, [e.name for e in entries], label_map.source)
        if from_one:
            entries = [Entry(None), *entries]
        # A list of names gives indices, so it also names VOC's colours for those indices.
        entries = [replace(entry, color=voc_color(at)) for at, entry in enumerate(entries)]
    if all(entry.value is None and entry.label is None for entry in entries):
        entries = [replace(entry, value=at) for at, entry in enumerate(entries)]
    for entry in entries:
        if entry.label is not None and entry.value is None and entry.color is None:
            raise DataError(
                f"{label_map.source}: {entry.label!r} is no mask value or colour. Write a number "
                f"or '#RRGGBB', as in {_MAP_EXAMPLE}."
            )
    by_value = [(e, e.value) for e in entries if e.value is not None]
    by_color = [(e, color_code(e.color)) for e in entries if e.color]
    by_either = by_value + [(e, code) for e, code in by_color if e.value is None or code > 255]
    readings = [(False, by_color), (True, by_value), (False, by_value), (True, by_either)]
    if label_map.is_names_only:
        readings = [(draft.by_index, by_either)]
    drafts = [_draft_of(stats, label_map, keyed, by_index) for by_index, keyed in readings if keyed]
    if not drafts:
        raise DataError(f"{label_map.source}: has no value or colour. Try {_MAP_EXAMPLE}.")
    best = min(drafts, key=lambda draft: _unnamed(stats, draft)[0])
    share, unnamed = _unnamed(stats, best)
    holders = [stats.scan.root / name for name in stats.files_with(unnamed, best.by_index)]
    too_many = share > _MOST_UNNAMED_SHARE or len(holders) > max(2, len(stats.scan.table) / 4)
    first = str(entries[0].name).lower()
    one_short = len(entries) in unnamed and len(holders) > 1 and first not in BACKGROUND_NAMES
    if one_short and label_map.is_names_only:
        raise DataError(
            f"{holders[0]}: holds the value {len(entries)}, but the names in {label_map.source} "
            f"end at {len(entries) - 1}. The first name is for value 0: put `background` there, "
            "or set options.ignore_value=0."
        )
    if too_many and not cityscapes_kind(stats).endswith("color"):
        raise DataError(
            f"{holders[0]}: holds values that {label_map.source} does not name: "
            f"{listed([*map(show_code, unnamed)], 12)}. Name every value, as in {_MAP_EXAMPLE}, "
            "or add it to options.ignore_value."
        )
    if label_map.is_names_only:
        _note_order(
            stats, "named_by_order", label_map.source, list(enumerate(e.name for e in entries))
        )
    return best


def _draft_of(
    stats: MaskStats, source: LabelMap, keyed: list[tuple[Entry, int]], by_index: bool
) -> Draft:
    groups: dict[str | None, list[int]] = {entry.name: [] for entry in source.entries}
    owners: dict[int, str | None] = {}
    for entry, code in keyed:
        if owners.setdefault(code, entry.name) != entry.name and code == entry.value:
            raise DataError(f"{source.source}: gives {code} two names. Keep one of them.")
        groups.setdefault(owners[code], []).append(code)
    ignored = groups.pop(None, [])
    if stats.options.ignore_value is not None:
        histogram = stats.histogram(by_index)[0]
        usual = [color_code(voc_color(255)), -1, *([255] if _has_indices(histogram) else [])]
        ignored += [code for code in usual if code in histogram.values and code not in owners]
    colors = {entry.name: entry.color for entry in reversed(source.entries)}
    if source.is_names_only:
        colors = {}
    names = [name for name in groups if name is not None]
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    classes = [MaskClass(name, tuple(groups[name]), colors.get(name)) for name in names]
    return Draft(source.source, classes, ignored, by_index and "palette" in stats.kinds)


def _has_indices(histogram: Histogram) -> bool:
    """Whether 255 occurs with class indices, and so is not the foreground of a 0/255 mask."""
    small = histogram.pixels[(histogram.codes > 0) & (histogram.codes < 25)].sum()
    return bool(small > 0.01 * histogram.pixels[histogram.codes == 255].sum())


def _unnamed(stats: MaskStats, draft: Draft) -> tuple[float, list[int]]:
    """The values that the draft leaves out, and their share of the foreground pixels."""
    histogram, _ = stats.histogram(draft.by_index)
    known = [*draft.ignored, *stats.ignored_codes()]
    known += [code for one in draft.classes for code in one.codes]
    unknown = stats.is_unknown(known, draft.by_index)
    labelled = max(histogram.pixels[unknown | (histogram.codes != 0)].sum(), 1)
    return histogram.pixels[unknown].sum() / labelled, histogram[unknown].values


def renamed(stats: MaskStats, draft: Draft, names: Sequence[str | None], source: str) -> Draft:
    if len(names) != len(draft.classes):
        draft = stats.without_ignored(draft)
    if len(names) != len(draft.classes):
        raise DataError(
            f"{source}: has {len(names)} names, but masks such as {stats.mask(0)} hold "
            f"{len(draft.classes)} classes: {draft.names()}. Give "
            f"one name for each, in that order, or name the values, as in {_MAP_EXAMPLE}."
        )
    named = list(zip(draft.classes, names, strict=True))
    kind = "guessed_order" if draft.how == "colours" else "named_by_order"
    _note_order(stats, kind, source, [(one.name, name) for one, name in named])
    classes = [replace(one, name=name) for one, name in named if name is not None]
    ignored = [code for one, name in named if name is None for code in one.codes]
    return Draft(draft.how, classes, draft.ignored + ignored, draft.by_index, False, draft.others)


def _note_order(
    stats: MaskStats, kind: str, source: str, pairs: list[tuple[Any, str | None]]
) -> None:
    shown = listed([f"{value} = {name or 'ignored'}" for value, name in pairs], 8)
    stats.findings.add(kind, detail=f"{source} are put to the values by their order: {shown}")


def cityscapes_kind(stats: MaskStats) -> str:
    match = CITYSCAPES_MASK.search(stats.scan.sources[0])
    return match[2].lower() if match else ""


def from_shapes(stats: MaskStats, given: LabelMap | None) -> Draft:
    if len(stats.kinds) > 1:
        is_drawn = stats.scan.table["kind"] == KINDS.index("shapes")
        raise DataError(
            f"{stats.mask(is_drawn.argmax())}: holds shapes, but {stats.mask(is_drawn.argmin())} "
            "is a mask image, and their classes cannot be matched. Give data of one kind."
        )
    labels, is_labelme = stats.scan.facts["labels"], stats.scan.facts["format"] == "labelme"
    named: dict[str, str | None] = {x: x for x in (sorted(labels) if is_labelme else labels)}
    if given:
        named = {e.label or e.name or "__ignore__": e.name for e in given.entries}
        if labels and not named.keys() & {*labels}:
            raise DataError(f"{given.source}: names none of the labels: {listed(labels, 30)}.")
        unused = named.keys() - {*labels, *BACKGROUND_NAMES, "__ignore__"}
        stats.findings.add("unused_name", count=len(unused), detail=", ".join(sorted(unused)))
        if isinstance(stats.options.label_map, Mapping) and not is_labelme:
            named = {label: label for label in labels} | named
            if kept := [*(stats.options.classes or ())]:
                kept_labels = [x for name in (*kept, None) for x in named if named[x] == name]
                named = {label: named[label] for label in kept_labels}
    named["__ignore__"] = None
    backgrounds = [label for label in named if label.lower() in BACKGROUND_NAMES]
    background = next(iter(backgrounds), "background")
    if background in ("_background_", "__background__")[: 2 - is_labelme] and not given:
        background = "background"
    # Other objects are background, as for a detector. In labelme they are strays, and ignored.
    for label in (label for label in labels if label not in named and not is_labelme):
        stats.findings.add_each("other_class", stats.files_with([label_code(label)], False))
        named[label] = background
    groups: dict[str | None, list[int]] = defaultdict(list, {background: [0]})
    for label, name in (dict.fromkeys(BACKGROUND_NAMES) | named).items():
        is_background = label.lower() in BACKGROUND_NAMES
        groups[background if is_background else name].append(label_code(label))
    ignored = groups.pop(None)
    classes = [MaskClass(str(name), tuple(codes)) for name, codes in groups.items()]
    note_similar_classes(stats.findings, [one.name for one in classes])
    return Draft(stats.scan.facts["title"], classes, ignored, False)
