"""The options that say how a dataset is read. docs/data.md explains each.

They are declared here, without torch, so that a command can refuse a typo at once.
"""

import copy
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Literal

Split = Literal["train", "val", "trainval", "test"]


@dataclass
class DataOptions:
    # Which files are read. Without `data`, a generated demo set is used.
    data: str | None = field(default=None, metadata={"folder": True})
    val_data: str | dict[str, str] | None = field(default=None, metadata={"folder": True})
    format: Literal[
        "auto", "coco", "voc", "yolo", "labelme", "isat", "cvat", "via", "supervisely", "csv",
        "kitti", "dota", "masks",
    ] = "auto"  # fmt: skip
    images: str | None = None
    labels: str | None = None
    masks: str | None = None
    match_by: Literal["auto", "stated", "name"] = "auto"
    unlabelled: Literal["auto", "skip", "empty"] = "auto"
    bands: list[int] | None = field(default=None, metadata={"min": 1})

    # The splits.
    train_split: Split | None = None
    val_split: Split | None = None
    split_lists: str | None = None
    val_fraction: float = field(default=0.2, metadata={"min": 0, "max": 1})
    split_seed: int = 0

    # The classes.
    classes: list[str] | None = None
    label_map: dict[str, str | None] | str | None = None
    class_field: str | None = None
    object_masks: bool | Literal["auto"] = "auto"
    ignore_value: int | str | list[int | str] | None = "auto"

    # How the labels lie on their images.
    declared_size: Literal["auto", "ignore", "rescale"] = "auto"
    box_format: Literal["auto", "corners", "xywh", "center"] = "auto"
    exif_boxes: Literal["auto", "upright", "stored"] = "auto"
    mask_frame: Literal["auto", "upright", "stored"] = "auto"


# Programs may pass these by position, so their order is fixed. All others are keywords.
POSITIONAL = {
    "detection": "data val_data format classes train_split val_split val_fraction split_seed "
    "unlabelled declared_size exif_boxes",
    "segmentation": "data val_data images masks val_fraction split_seed classes label_map "
    "ignore_value mask_frame",
}


def _of_task(task: str, without: str, **changed: Any) -> Any:
    declared = {one.name: one for one in fields(DataOptions) if one.name not in without.split()}
    first, chosen = POSITIONAL[task].split(), []
    for name in dict.fromkeys([*first, *declared]):
        one = copy.copy(changed.get(name, declared[name]))
        one.kw_only = name not in first
        chosen.append((name, declared[name].type, one))
    options = make_dataclass(f"{task.title()}Options", chosen)
    options.__module__, options.__doc__ = __name__, f"The base of a {task} trainer's `Options`."
    return options


DetectionOptions: Any = _of_task("detection", "masks ignore_value mask_frame")
SegmentationOptions: Any = _of_task(
    "segmentation", "labels exif_boxes box_format", classes=field(default_factory=list)
)
BASES = {base.__name__: base for base in (DetectionOptions, SegmentationOptions)}
