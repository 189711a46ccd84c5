"""What the reader of every format returns."""

import math
from dataclasses import dataclass, field

from robusttrain.vision.datasets.boxes.annotations import PLAIN

Corners = tuple[float, float, float, float]


@dataclass(slots=True, eq=False)  # compared by identity, so that sets and dicts can hold records
class Record:
    """One image's labels, as written. Paths are relative to the data folder."""

    source: str
    image: str | None
    wanted: str
    """The image as the labels name it."""
    id: int | str
    declared_size: tuple[float, float] | None = None
    """Width and height."""
    relative: bool = False
    """The corners are fractions of the image's sides."""
    boxes: list[Corners] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    areas: list[float] = field(default_factory=list)

    def add(self, name: str, box: Corners, flag: int = PLAIN, area: float = math.nan) -> None:
        self.boxes.append(box)
        self.names.append(name)
        self.flags.append(flag)
        self.areas.append(area)


@dataclass
class Labels:
    format: str
    records: list[Record]
    classes: dict[str, int | str]
    """Each name's id in the data, in the data's order."""
    splits: dict[str, list[Record]] = field(default_factory=dict)
    """Empty if the format has no splits of its own."""
    ids_by_source: dict[str, dict[str, int | str]] = field(default_factory=dict)
    """The class ids of each label file, if each has its own."""
    refused: list[str] = field(default_factory=list)
    """Label files that could not be read."""
