"""A label file as its reader sees it, and the limits and small parsers that all readers share."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes.annotations import PLAIN
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.images import refuse_lfs_pointer
from robusttrain.vision.datasets.naming import bare_name, split_of
from robusttrain.vision.datasets.records import SPLITS, Record
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.vision.datasets.shapes import LINE, POINT, TRACED, Shape, box_around

MAX_DATASET_FILE_BYTES = 2**31
MAX_LABEL_FILE_BYTES = 2**28  # labelme puts the whole image inside
MAX_CLASSES = 100_000
MAX_XML_DEPTH = 64
CLASS_FIELDS = ("class", "classname", "label", "labelname", "category", "categoryname")
ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")
_MIN_BOXES = 20
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f\ufeff\u200b\ud800-\udfff]")
_BARE_AMPERSAND = re.compile(r"&(?!#?\w+;)")
_ODD_TAG = re.compile(r"</[a-z_]*[A-Z:]|xmlns|<[A-Z]")
_NO_OBJECT = ("__ignore__", "_background_", "__background__")


class LabelFile:
    """A reader adds the file's images and objects. It need not check the file's structure: a
    KeyError, TypeError or the like is reported as a fault of the file."""

    def __init__(self, source: str, text: str, settings: ReadSettings, has_keypoints: bool) -> None:
        self.source, self.text, self.settings = source, text, settings
        self.has_keypoints = has_keypoints  # as a YOLO manifest says
        self.records: dict[str, Record] = {}
        self.classes: dict[str, int | str] = {}  # each name's id, if the file declares them
        self.findings = Findings()
        self.current: Record | None = None  # the image that is being read, for messages
        self._groups: dict[tuple[Record, str, str], int] = {}

    @property
    def where(self) -> str:
        return f", at {self.current.wanted}" if self.current and len(self.records) > 1 else ""

    def error(self, problem: str, line: int = 0) -> DataError:
        return DataError(f"{self.source}{f':{line}' * bool(line)}: {problem}")

    def note(self, kind: str, count: int = 1) -> None:
        self.findings.add(kind, self.source, count)

    def image(self, name: Any, width: Any = None, height: Any = None, subset: str = "") -> Record:
        """The record of the image that the file names. Without a name, it is the file's own."""
        wanted = str(name or "").strip()
        if subset and not (ABSOLUTE.match(wanted) or wanted.startswith(f"{subset}/")):
            wanted = f"{subset}/{wanted}"  # two subsets may each have an image of one name
        if wanted not in self.records:
            size = (math.nan,) * 2 if width is None else (number(width), number(height))
            declared = (size[0], size[1]) if math.isfinite(sum(size)) else None
            self.note("foreign_path", bool(ABSOLUTE.match(wanted)))
            own = bare_name(wanted or self.source)
            self.records[wanted] = Record(
                self.source, wanted, own, declared, None, SPLITS.get(split_of(subset), 0)
            )
        self.current = self.records[wanted]
        return self.current

    def outline(
        self, record: Record, label: Any, shapes: list[Shape], flag: int = PLAIN, group: Any = None
    ) -> None:
        """Add an object. Those with one label and `group` are the visible parts of one."""
        name, row = self.name(label), len(record.boxes)
        if self.settings.draws:
            record.shapes[row] = shapes
        elif name in _NO_OBJECT or shapes[0].kind in (LINE, POINT):
            return self.note("dont_care" if name in _NO_OBJECT else "not_a_region")
        else:
            self.note("polygon")
            row = row if group is None else self._groups.setdefault((record, name, str(group)), row)
        if row == len(record.boxes):
            return record.add(name, box_around(shapes), flag)
        record.boxes[row] = box_around([Shape(TRACED, record.boxes[row]), *shapes])

    def name(self, label: Any) -> str:
        if isinstance(label, list | dict | None) or not (name := class_name(label)):
            raise self.error(f"has an object with no class{self.where}. Name it, or remove it.")
        return name

    def json(self) -> Any:
        try:
            return json.loads(self.text, strict=False)
        except json.JSONDecodeError as error:
            problem = f"is not valid JSON ({error.msg}, column {error.colno}). Export it again."
            raise self.error(problem, error.lineno) from None
        except (RecursionError, ValueError):
            problem = "nests too deeply, or holds a number with thousands of digits."
            raise self.error(f"{problem} Export it again.") from None

    def xml(self) -> ElementTree.Element:
        """With tags in lower case, and without their namespaces."""
        if "<!ENTITY" in self.text:
            raise self.error("defines XML entities, which labels never need. Remove them.")
        # Scripts write file names with "&" unescaped, and blank lines above the declaration.
        text = _BARE_AMPERSAND.sub("&amp;", self.text.lstrip())
        too_deep = self.error(f"nests over {MAX_XML_DEPTH} tags deep. Export it again.")
        start = text[: 2**20]  # enough to refuse a huge file of that kind unparsed
        if start.count("<") - 2 * start.count("</") - start.count("/>") - start.count("<!") > 1000:
            raise too_deep
        try:
            level = [root := ElementTree.fromstring(text)]
        except ElementTree.ParseError as error:
            raise self.error(f"is not valid XML ({error}). Save it again.") from None
        for _ in range(MAX_XML_DEPTH):
            if not (level := [child for element in level for child in element]):
                break
        else:
            raise too_deep
        for element in root.iter() if _ODD_TAG.search(text) else ():
            element.tag = element.tag.rpartition("}")[2].lower()
        return root

    def class_field(self, fields: Iterable[str], usual: Sequence[str], guess: bool) -> str | None:
        """Which of a table's columns, or of an object's attributes, holds the class."""
        by_key = {plain_key(field): field for field in fields}
        if asked := self.settings.class_field:
            if plain_key(asked) not in by_key and by_key:
                raise self.error(f"has no {asked!r} for options.class_field, but {[*by_key]}.")
            return by_key.get(plain_key(asked))
        found = [by_key[key] for key in usual if key in by_key] or [*by_key.values()] * guess
        if len(found) > 1:
            choices = " or ".join(f"options.class_field='{field}'" for field in found)
            raise self.error(f"several fields could hold the class. Choose with {choices}.")
        return found[0] if found else None

    def refuse_corners(self) -> None:
        """Some converters write two corners, where x, y, width and height belong."""
        count = outside = 0
        for record in (one for one in self.records.values() if not one.shapes):
            width, height = record.declared_size or (-1, -1)
            for left, top, right, bottom in record.boxes:
                if not (2 * left <= right <= left + width and 2 * top <= bottom <= top + height):
                    return
                count, outside = count + 1, outside + (right > width + 1 or bottom > height + 1)
        if count >= _MIN_BOXES and outside > count / 4 and self.settings.box_format == "auto":
            raise self.error(
                "every box seems to hold two corners, where [x, y, width, height] belongs. Set "
                "options.box_format=corners if so, or options.box_format=xywh if not."
            )


def class_name(value: Any) -> str:
    """Normalise Unicode and spaces, so that names that look the same are one class."""
    spaced = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return _CONTROLS.sub("", spaced).strip()


def plain_key(title: Any) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(title)).casefold())


def number(value: Any) -> float:
    """A number from JSON or text, with a decimal point or comma. NaN for anything else."""
    try:
        return float(value)
    except ValueError:
        text = unicodedata.normalize("NFKC", value).replace(",", ".").replace("−", "-").strip('"')
        return math.nan if text == value else number(text)
    except (TypeError, OverflowError):
        return math.nan


def coordinates(points: Iterable[Any]) -> list[float]:
    """From a list of [x, y]."""
    return [number(value) for x, y in points for value in (x, y)]


def rotation(value: Any) -> float:
    """In degrees. An attribute of that name may also hold a word, such as "front"."""
    return degrees % 360 if math.isfinite(degrees := number(value)) else 0.0


def is_set(flag: Any) -> bool:
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def fields_of(line: str) -> list[str]:
    """A row's fields. Commas part them, or are decimal commas if something else does."""
    fields = (line := line.strip("\ufeff\x1a ,\t")).replace(";", " ").split()
    if "," in line and ";" not in line and (len(fields) < 5 or fields[0].endswith(",")):
        return re.split(r"[,\s]+", line)
    return fields


def read_label_text(path: Path | str, max_bytes: int = MAX_LABEL_FILE_BYTES) -> str:
    text = read_text(path, max_bytes)
    refuse_lfs_pointer(text[:64], path)
    return text


def read_lines(path: Path) -> list[str]:
    """A list file's entries, without blank lines and comments. A lone "#" is a class name."""
    lines = (line.strip() for line in read_label_text(path).split("\n"))
    return [line for line in lines if line and not line.startswith("# ")]
