"""A trainer's data options, as the readers use them."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from robusttrain.config.binding import bind
from robusttrain.config.data_options import (
    POSITIONAL,
    DataOptions,
    DetectionOptions,
    SegmentationOptions,
)
from robusttrain.config.schema import Source
from robusttrain.errors import ConfigError
from robusttrain.rundir import reading_rules


@dataclass
class ReadSettings(DataOptions):
    draws: bool = False  # for segmentation. Detection takes the boxes around the shapes
    # A run keeps the images, classes and split of the release that began it.
    old_rules: bool = field(default_factory=lambda: reading_rules.current() == 1)

    def __post_init__(self) -> None:
        if self.bands and len(self.bands) not in (1, 3):
            raise ConfigError(f"options.bands is {self.bands}. Give one band or three, as [3,2,1].")
        if self.draws:  # the tasks have their own names for two options
            self.labels, self.exif_boxes = self.masks, self.mask_frame
        self.labels_key = "options.masks" if self.draws else "options.labels"
        self.frame_key = "options.mask_frame" if self.draws else "options.exif_boxes"
        self.old_masks = self.old_rules and self.draws
        if self.old_rules:
            self.match_by, self.object_masks = "name", False


def given_in(options: Any, task: str) -> dict[str, Any]:
    """The data options among a trainer's. It may use a newer one's name for something else."""
    base = DetectionOptions if task == "detection" else SegmentationOptions
    given = {x.name: getattr(options, x.name) for x in fields(base) if hasattr(options, x.name)}
    for name in given.keys() - POSITIONAL[task].split():
        try:
            bound = getattr(bind(base, {name: given[name]}, "options", Source("")), name)
        except ConfigError:
            bound = ""
        is_other_type = isinstance(bound, str) and (not bound or not isinstance(given[name], str))
        is_foreign = is_dataclass(options) and not isinstance(options, base)
        if is_other_type or (is_foreign and name in ("images", "labels", "label_map")):
            del given[name]
    return given
