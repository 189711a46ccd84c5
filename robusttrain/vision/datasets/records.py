"""What the reader of every format returns."""

import math
from dataclasses import dataclass, field

from robusttrain.vision.datasets.boxes.annotations import PLAIN
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.naming import bare_name
from robusttrain.vision.datasets.shapes import Corners, Shape

SPLITS = {"train": 1, "val": 2, "trainval": 4, "test": 8}  # bits, as an image may be in several
UNLISTED = 16  # lists or label files give the splits, and leave this image out


@dataclass(slots=True, eq=False)  # compared by identity, so that sets and dicts can hold records
class Record:
    """One image's labels, as written. Paths are relative to the data folder."""

    source: str  # the label file, or the mask image
    wanted: str  # the image as the labels name it
    id: int | str
    declared_size: tuple[float, float] | None = None  # width and height
    image: str | None = None
    splits: int = 0
    relative: bool = False  # coordinates are fractions of the image's sides
    has_copy: bool = False  # the label file holds the image too
    # One entry for each object. Only segmentation keeps the shapes, by their object's place.
    boxes: list[Corners] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    areas: list[float] = field(default_factory=list)
    shapes: dict[int, list[Shape]] = field(default_factory=dict)

    def add(self, name: str, box: Corners, flag: int = PLAIN, area: float = math.nan) -> None:
        self.boxes.append(box)
        self.names.append(name)
        self.flags.append(flag)
        self.areas.append(area)

    @property
    def place(self) -> str:
        """The label file, and also the image if that file labels many images."""
        image = self.image or self.wanted
        is_own = not image or (self.image and bare_name(self.source).startswith(bare_name(image)))
        return self.source if is_own else f"{self.source} ({image})"


@dataclass
class Labels:
    format: str
    records: list[Record] = field(default_factory=list)
    # Each name's id, in the data's order, if the data declares its classes; and so for each file.
    classes: dict[str, int | str] = field(default_factory=dict)
    ids_by_source: dict[str, dict[str, int | str]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by the file that could not be read
    findings: Findings = field(default_factory=Findings)
    split_entries: dict[str, list[str]] = field(default_factory=dict)  # from a YOLO manifest
    split_source: str = ""
    named_by: str = ""  # the list whose order names YOLO's class numbers

    @property
    def example(self) -> str:
        return next(iter([*(record.source for record in self.records[:1]), *self.errors]), "")
