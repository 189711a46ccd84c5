"""Read label maps: the files and options that name the classes behind mask values."""

import csv
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robusttrain.config.parsing import parse_yaml
from robusttrain.errors import DataError
from robusttrain.vision.datasets.formats.parsing import class_name, read_label_text
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.masks import benchmarks
from robusttrain.vision.datasets.masks.benchmarks import Color, voc_color
from robusttrain.vision.drawing import BACKGROUND_NAMES

_MAX_BYTES = 4 * 2**20
_PARSER_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError, csv.Error)
_IGNORE_NAMES = {"ignore", "ignored", "__ignore__", "_ignore_", "void"}
_FILE_NAME = re.compile(
    r"(^|/)_?(label[_ -]?map|label_colou?rs|(label_)?class_dict|classes|(class|label)_?names"
    r"|labels|id2label)\.(txt|csv|json|ya?ml)$",
    re.IGNORECASE,
)
_HEX = re.compile(r"(?:#|0x)?([0-9a-f]{6})", re.IGNORECASE)
_TRIPLE = r"[(\[]?\s*(?P<r>\d+)[,\s]+(?P<g>\d+)[,\s]+(?P<b>\d+)\s*[)\]]?"
_COLOR = rf"(?:{_TRIPLE}|(?P<hex>#[0-9a-fA-F]{{6}}))"
_GAP = r"\s*[:：=,;\s]\s*"
_LINE_FORMS = [
    re.compile(form)
    for form in (
        rf"{_COLOR}{_GAP}(?P<name>.+)",
        rf"(?P<name>.+?){_GAP}{_COLOR}(?::.*)?",
        r"(?P<name>[^:]+):::?",
        rf"(?P<value>-?\d+){_GAP}(?P<name>.+)",
        rf"(?P<name>.+?){_GAP}(?P<value>-?\d+)",
    )
]
_COLUMNS = {
    "name": ("name", "class", "label", "classname", "classnames", "labelname", "title", "category"),
    "value": ("value", "pixelvalue", "id", "index", "idx", "classid", "labelid"),
    "color": ("color", "colour", "rgb", "hex"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}


@dataclass(frozen=True)
class Entry:
    """A class name (None: ignore) and its value, colour or label. Without one, its position."""

    name: str | None
    value: int | None = None
    color: Color | None = None
    label: str | None = None


@dataclass(frozen=True)
class LabelMap:
    source: str
    entries: list[Entry]

    @property
    def is_names_only(self) -> bool:
        return all(entry == Entry(entry.name) for entry in self.entries)


def from_option(option: Mapping[Any, Any] | str, root: Path, old_rules: bool = False) -> LabelMap:
    if isinstance(option, Mapping):
        return LabelMap("options.label_map", [_entry(key, name) for key, name in option.items()])
    if option == "voc":
        return voc_map()
    if option == "cityscapes":
        return cityscapes_map("labelids")
    return read_label_map(find_file(option, root), old_rules)


def find_file(option: str, root: Path) -> Path:
    for path in (Path(option).expanduser(), root / option):
        if path.is_file():
            return path
    raise DataError(
        f"options.label_map is {option!r}, which is no file here or in {root}. Give a file, voc, "
        "cityscapes, or a map such as '{0: background, 255: cell}'."
    )


def find_label_maps(names: list[str]) -> list[str]:
    """The label map files in the folder, outermost first."""
    found = [n for n in names if n[-1] in "tvnlTVNL" and _FILE_NAME.search(n[-32:])]
    return sorted(found, key=lambda name: name.count("/"))


def voc_map() -> LabelMap:
    entries = [
        Entry(name, index, voc_color(index)) for index, name in enumerate(benchmarks.VOC_CLASSES)
    ]
    return LabelMap("Pascal VOC's classes", [*entries, Entry(None, 255, voc_color(255))])


def cityscapes_map(kind: str) -> LabelMap:
    train_ids = kind.endswith("trainids")
    entries = [
        Entry(name, train_id if train_ids else label_id, color)
        for train_id, (name, label_id, color) in enumerate(benchmarks.CITYSCAPES_CLASSES)
    ]
    every = range(len(entries) + 1 if train_ids else benchmarks.CITYSCAPES_LAST_ID + 1)
    unscored = {*every, -1, 255} - {entry.value for entry in entries}
    source = f"Cityscapes {'train ids' if train_ids else 'ids'}, for its 19 scored classes"
    return LabelMap(source, [*entries, *(Entry(None, value) for value in unscored)])


def parse_color(text: Any) -> Color | None:
    """From `#3C1098`, `3C1098`, `60,16,152` or a list of three numbers."""
    text = str(text).strip()
    if (digits := _HEX.fullmatch(text)) is not None:
        red, green, blue = bytes.fromhex(digits[1])
        return red, green, blue
    if (triple := re.fullmatch(_TRIPLE, text)) and max(map(int, triple.groups())) < 256:
        return int(triple["r"]), int(triple["g"]), int(triple["b"])
    return None


def read_label_map(path: Path, old_rules: bool = False) -> LabelMap:
    text = read_label_text(path, _MAX_BYTES)
    try:
        if path.suffix.lower() == ".json":
            entries = _from_tree(json.loads(text))
        elif path.suffix.lower() in (".yaml", ".yml"):
            entries = _from_tree(parse_yaml(text, str(path), {}))
        else:
            lines = [line.strip() for line in text.split("\n") if line.strip(' \t,;"')]
            lines = [
                x for x in lines if not x.startswith("#") or re.match("#" + _HEX.pattern, x, re.I)
            ]
            if path.suffix.lower() == ".csv" and lines and _is_lone_title(lines[0]):
                del lines[0]
            table = _from_table(lines)
            entries = _from_lines(lines) if table is None else table
    except _PARSER_ERRORS as error:
        reason = str(error).rstrip(".")
        raise DataError(
            f"{path}: is not a label map ({reason}). Write one class on each line, as `name`, "
            "`3 name` or `name:R,G,B`."
        ) from None
    if len(entries) > 1 and entries[0] == Entry(None):
        # labelme lists __ignore__ first, as class -1. A `void` in that place is value 0.
        is_before_zero = "__ignore__" in text or str(entries[1].name).lower() in BACKGROUND_NAMES
        entries = entries[is_before_zero or old_rules :]
    if any(entry.name == "" for entry in entries):
        raise DataError(f"{path}: has a class with an empty name. Name it, or call it `ignore`.")
    if entries in ([], [Entry(None)]) or is_image_name(entries[-1].name or ""):
        raise DataError(f"{path}: names no class. Write one class on each line.")
    if all(entry.value is not None for entry in entries):  # JSON writers put "10" before "2"
        entries.sort(key=lambda entry: entry.value or 0)
    return LabelMap(str(path), entries)


def _class_name(name: Any) -> str | None:
    text = "ignore" if name in (None, 255, -1, "255", "-1") else class_name(name).strip("\"'")
    return None if text.lower() in _IGNORE_NAMES else text


def _entry(key: Any, name: Any) -> Entry:
    text = class_name(key)
    if re.fullmatch(r"-?\d{1,5}", text):
        return Entry(_class_name(name), value=int(text), label=text)
    return Entry(_class_name(name), color=parse_color(text), label=text)


def _from_fields(fields: Mapping[str, Any]) -> Entry:
    known = {
        column: value
        for title, value in fields.items()
        if (column := _column(title)) and value not in (None, "")
    }
    if "name" not in known:
        raise ValueError(f"{dict(fields)} has no name")
    if known.keys() & {"r", "g", "b"}:
        known["color"] = ",".join(f"{float(known.get(channel, 'nan')):g}" for channel in "rgb")
    color = parse_color(known.get("color"))
    if "color" in known and color is None:
        raise ValueError(f"{known['color']} is no colour")
    value = float(known["value"]) if "value" in known else None
    if value is not None and not (abs(value) < 2**31 and value.is_integer()):
        raise ValueError(f"{known['value']} is no mask value")
    return Entry(_class_name(known["name"]), None if value is None else int(value), color)


def _column(title: Any) -> str | None:
    plain = re.sub("[^a-z]", "", str(title).lower())
    return next((column for column, titles in _COLUMNS.items() if plain in titles), None)


def _is_lone_title(line: str) -> bool:
    """The header of a table with one column, which would otherwise be taken for class 0."""
    return _column(line) == "name" and not re.search(r"[\d,;]", line.rstrip(",;"))


def _from_tree(tree: Any) -> list[Entry]:
    if isinstance(tree, list):
        return [_from_fields(x) if isinstance(x, Mapping) else Entry(_class_name(x)) for x in tree]
    for key in ("classes", "labels", "names", "categories", "id2label"):
        if isinstance(tree.get(key), list | Mapping):
            return _from_tree(tree[key])
    entries = [_entry(key, name) for key, name in tree.items()]
    if all(entry.value is None and entry.color is None for entry in entries):
        turned = [_entry(code, name) for name, code in tree.items()]
        if all(entry.value is not None or entry.color for entry in turned):
            return turned
    return entries


def _from_table(lines: list[str]) -> list[Entry] | None:
    """The rows under a header line, which may have a title above it; None when there is none."""
    for start in range(min(len(lines), 6)):
        for delimiter in ",;\t|":
            rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
            header = next(rows)
            columns = {_column(title) for title in header} - {None}
            if "name" in columns and len(columns) > 1:
                cells = ([cell.strip() for cell in row] for row in rows)
                entries = [_from_fields(dict(zip(header, row, strict=False))) for row in cells]
                bare = [entry.name for entry in entries if entry == Entry(entry.name)]
                if 0 < len(bare) < len(entries):
                    raise ValueError(f"the row of {bare[0]!r} has no value or colour")
                return entries
    return None


def _from_lines(lines: list[str]) -> list[Entry]:
    """All lines must have the same form, so that `class 1` among plain names stays a name."""
    if len(lines) == 1:
        lines = [name for name in re.split("[,，;]", lines[0]) if name.strip()]
    for forms in (_LINE_FORMS[:1], _LINE_FORMS[1:3], _LINE_FORMS[3:4], _LINE_FORMS[4:]):
        matches = [next(filter(None, (f.fullmatch(line) for f in forms)), None) for line in lines]
        entries = [_from_fields(match.groupdict()) for match in matches if match]
        numbered_names = forms == _LINE_FORMS[4:] and len({e.name for e in entries}) < len(lines)
        if all(matches) and not numbered_names:  # `grade 1` and `grade 2` are two names
            return entries
    if with_fields := [line for line in lines if re.search(rf"{_COLOR}|::|\d[,;]|[,;]\s*\d", line)]:
        odd = next((line for line in lines if line not in with_fields), lines[0])
        raise ValueError(f"the line {odd!r} cannot be read like the others")
    return [Entry(_class_name(line)) for line in lines]
