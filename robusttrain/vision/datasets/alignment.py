"""Decide how boxes and shapes fit their image: drawn upright or as stored, and at which size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.images import ImageFacts
from robusttrain.vision.datasets.records import Record
from robusttrain.vision.datasets.settings import ReadSettings

_MIN_BOXES = 20
_SURELY_RESIZED, _PERHAPS_RESIZED = 0.25, 0.05  # fractions of boxes outside the real image


@dataclass(slots=True)
class LabelledImage:
    """A record with its image. Boxes are scaled by `scale`, then get EXIF orientation `turn`."""

    record: Record
    facts: ImageFacts
    turn: int = 1
    scale: tuple[float, float] = (1.0, 1.0)
    # For segmentation: the encoded shapes, and the last columns of the scan's table.
    drawing: bytes = b""
    mask_facts: tuple[int, float, int, bool] = (1, 0.0, 0, False)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the image, in the orientation in which it was labelled."""
        upright = self.facts.width, self.facts.height
        return upright[::-1] if self.turn >= 5 else upright

    def boxes_beyond(self, size: Sequence[float]) -> int:
        width, height = (1.02 * side + 1 for side in size)
        return sum(box[2] > width or box[3] > height for box in self.record.boxes)


def resolve_turns(
    items: list[LabelledImage], settings: ReadSettings, root: Path, findings: Findings
) -> None:
    """Most tools show a photograph upright. Some ignore its EXIF tag, and label it as stored."""
    choice = settings.exif_boxes
    turned = [item for item in items if item.facts.orientation != 1 and item.record.boxes]
    verdicts = [_drawn_on(item) if choice == "auto" else choice for item in turned]
    known = {verdict: item for verdict, item in zip(verdicts, turned, strict=True) if verdict}
    for item, verdict in zip(turned, verdicts, strict=True):
        if verdict is None and len(known) > 1:
            raise DataError(
                f"{root / str(item.record.image)}: has an EXIF rotation, and its labels do not "
                f"show which way up they were drawn. {known['upright'].record.image} was labelled "
                f"upright, but {known['stored'].record.image} as stored. Set {settings.frame_key} "
                "to upright or stored."
            )
        verdict = verdict or next(iter(known), "assumed")
        findings.add(f"exif_{verdict}", str(item.record.image))
        item.turn = item.facts.orientation if verdict == "stored" else 1


def _drawn_on(item: LabelledImage) -> str | None:
    upright = item.size
    if item.record.relative or item.facts.orientation < 5 or upright[0] == upright[1]:
        return None
    declared = item.record.declared_size
    if declared and min(declared) > 0 and sorted(declared) != sorted(upright):
        same_way = (declared[0] > declared[1]) == (upright[0] > upright[1])
        return None if declared[0] == declared[1] else "upright" if same_way else "stored"
    misses = item.boxes_beyond(upright), item.boxes_beyond(upright[::-1])
    if misses[0] != misses[1]:
        return "upright" if misses[0] < misses[1] else "stored"
    return "upright" if declared == upright else "stored" if declared == upright[::-1] else None


def resolve_scales(
    items: list[LabelledImage], choice: str, root: Path, findings: Findings
) -> list[LabelledImage]:
    """The usable images. A declared size may be a mistake, or the size before a later resize."""
    usable, resized = [], []
    for item in items:
        record, size = item.record, item.size
        declared = record.declared_size or size
        if record.relative:
            item.scale = size
        elif declared == size[::-1] != size and choice == "auto":
            if item.boxes_beyond(size) > item.boxes_beyond(declared):
                findings.add("turned_image", str(record.image))
                continue
            findings.add("size_mismatch", str(record.image), item.facts.orientation < 5)
        elif min(declared) <= 1:
            findings.add("size_mismatch", str(record.image), declared != size)
        elif declared != size:
            resized.append((item, declared))
        usable.append(item)
    rescale = choice == "rescale" or (choice == "auto" and _were_resized(resized, root))
    for item, declared in resized:
        findings.add("rescaled" if rescale else "size_mismatch", str(item.record.image))
        if rescale:
            item.scale = item.size[0] / declared[0], item.size[1] / declared[1]
    return usable


def _were_resized(suspects: list[tuple[LabelledImage, tuple[float, float]]], root: Path) -> bool:
    """One decision for the whole set, since a single image may have too few boxes to tell."""
    total = sum(len(item.record.boxes) for item, _ in suspects)
    beyond_declared = sum(item.boxes_beyond(declared) for item, declared in suspects)
    if not total or beyond_declared > _PERHAPS_RESIZED * total:
        return False
    beyond_real = sum(item.boxes_beyond(item.size) for item, _ in suspects) / total
    if beyond_real >= _SURELY_RESIZED:
        return True
    # If a larger image has boxes only within the declared size, it was probably resized too.
    confined = sum(
        len(item.record.boxes)
        for item, declared in suspects
        if item.size[0] * item.size[1] > 1.2 * declared[0] * declared[1]
    )
    if confined >= _MIN_BOXES or (total >= _MIN_BOXES and beyond_real > _PERHAPS_RESIZED):
        item, declared = suspects[0]
        raise DataError(
            f"{root / item.record.source}: declares {declared[0]:g}x{declared[1]:g}, but "
            f"{item.record.image} is {item.size[0]}x{item.size[1]} ({len(suspects):,} images "
            "differ), and the boxes could be in either size. Set options.declared_size=rescale if "
            "the images were resized after labelling, or options.declared_size=ignore if not."
        )
    return False
