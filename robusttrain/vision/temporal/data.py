"""A detection data set whose images are the frames of clips."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.vision.datasets.audit import Audit, Finding, Notices
from robusttrain.vision.datasets.boxes import demo_clips
from robusttrain.vision.datasets.boxes.annotations import DIFFICULT, PLAIN, Annotations
from robusttrain.vision.datasets.clips import find_clips
from robusttrain.vision.datasets.settings import ReadSettings, given_in
from robusttrain.vision.datasets.split import hold_out
from robusttrain.vision.detection.data import DetectionData
from robusttrain.wording import counted, listed

_SHORTEST_USEFUL_CLIP = 3
_LAYOUT = "Put each clip in a folder of its own, with the frame number last in each file's name."


@dataclass
class Frames(Annotations):
    """Clip after clip, each in the order of its frames."""

    clip_ids: np.ndarray
    """The number of each frame's clip, for `robusttrain.Sequences`."""
    hidden: np.ndarray
    """Which boxes were marked difficult. In `flags` they are plain, so that they are scored."""

    @classmethod
    def of(cls, images: Annotations, clips: list[list[int]]) -> "Frames":
        chosen = images.select(np.array([place for clip in clips for place in clip], np.int64))
        hidden = chosen.flags == DIFFICULT
        chosen.flags[hidden] = PLAIN
        ids = np.repeat(np.arange(len(clips)), np.array([len(clip) for clip in clips], np.int64))
        return cls(**vars(chosen), clip_ids=ids, hidden=hidden)


class ClipData(DetectionData):
    """`DetectionData` in the order of clips and frames; with no `data`, generated clips.

    Without a validation split, whole clips are held out. With `balance_classes`, training has
    several copies of the clips that show rare classes.
    """

    def __init__(
        self,
        data: str | Path | None,
        val_data: Any = None,
        balance_classes: bool = False,
        **settings: Any,
    ) -> None:
        chosen = ReadSettings(**settings)
        # The scan would hold out single frames, whose neighbours would then be trained on.
        settings["val_fraction"] = float(chosen.val_fraction >= 1)
        super().__init__(demo_clips.folder() if data is None else data, val_data, **settings)
        self.is_demo = data is None
        self.findings = [replace(one, message=_for_clips(one.message)) for one in self.findings]
        self._balances = balance_classes
        self._frames: dict[str, Frames] = {}
        self._said: dict[str, list[str]] = {}
        if not self.val and chosen.val_fraction > 0:
            self._hold_out(chosen.val_fraction, chosen.split_seed)
        for name in ["train"] * bool(self.train) + [f"val/{n}" for n in self.val_names]:
            self.split(name)  # now, so that the notes are complete
        if not self.val_names:
            self.split("val")

    @classmethod
    def from_options(cls, options: Any) -> "ClipData":
        balance = getattr(options, "balance_classes", False)
        return cls(**given_in(options, "detection"), balance_classes=balance)

    def split(self, name: str) -> Frames:
        if name not in self._frames:
            images = super().split(name)
            clips = _clips(images)
            audit = _audit(name, images, clips)
            self.notes += audit.notes
            self.findings += audit.findings
            self._said[name] = [*audit.notes, *(finding.message for finding in audit.findings)]
            places = list(clips.values())
            if name == "train" and self._balances:
                places = self._balanced(images, places)
            self._frames[name] = Frames.of(images, places)
        return self._frames[name]

    def split_notices(self, name: str) -> Notices | None:
        if (notices := super().split_notices(name)) is None:
            return None
        own = [(line, "data") for line in self._said[name]]
        return [(_for_clips(message), kind) for message, kind in notices] + own

    def natural_size(self, limit: int) -> int:
        return demo_clips.SIDE if self.is_demo else super().natural_size(limit)

    def announce(
        self, notify: Callable[..., None], max_detections: int = 100, instances: int = 100
    ) -> None:
        super().announce(notify, sys.maxsize)  # its own warning does not see held-out clips
        most = max(int(np.diff(one.offsets).max(initial=0)) for one in self._frames.values())
        limits = {"max_detections": max_detections, "instances": instances}
        if low := [f"options.{name}={limit}" for name, limit in limits.items() if limit < most]:
            notify(
                f"A frame has {most:,} boxes, more than {' and '.join(low)} can hold, which caps "
                f"the score. Raise {'both' if len(low) > 1 else 'it'} to {most} or more.",
                kind="data",
            )

    def _hold_out(self, fraction: float, seed: int) -> None:
        images, clips = self.train, _clips(self.train)
        order = np.concatenate(list(clips.values()))
        if len(clips) > 1:
            held = np.repeat(hold_out(list(clips), fraction, seed), list(map(len, clips.values())))
            taken = f"whole clips are held out with seed {seed}"
        else:
            held = np.arange(len(order)) >= max(1, int(len(order) * (1 - fraction)))
            taken = "the end of the only clip is held out"
        if held.any():
            self.train, self.val = images.select(order[~held]), images.select(order[held])
            read = self.notes[0].rpartition(": train ")[0]
            self.notes[:2] = [
                f"{read}: {len(images):,} images, {len(images.boxes):,} boxes.",
                f"Split: {taken}, as the data has no train and val pair (options.val_fraction).",
            ]

    def _balanced(self, images: Annotations, clips: list[list[int]]) -> list[list[int]]:
        """A class in `k` times fewer frames than the commonest has its clips `sqrt(k)` times."""
        shows = np.zeros((len(images), len(self.classes)), bool)
        shows[images.image_of_each_box(), images.labels] = True
        factors = np.sqrt(shows.sum(0).max() / shows.sum(0).clip(min=1)).round()
        copies = [int(factors[shows[clip].any(0)].max(initial=1)) for clip in clips]
        if min(copies) == max(copies):
            self.notes.append(
                "options.balance_classes changes nothing: no clip has much rarer classes than "
                "another."
            )
            return clips
        repeated = counted(sum(count > 1 for count in copies), "clip")
        self.notes.append(
            f"Balancing the classes: an epoch repeats {repeated} with rare classes, up to "
            f"{max(copies)} times."
        )
        return [clip for clip, count in zip(clips, copies, strict=True) for _ in range(count)]


def _audit(split: str, images: Annotations, clips: dict[str, list[int]]) -> Audit:
    if not (lengths := [len(places) for places in clips.values()]):
        return Audit()
    note = (
        f"Clips in {split} ({len(clips):,}, of {min(lengths):,} to {max(lengths):,} frames; "
        f"* is the frame number): {listed(list(clips), 3)}."
    )
    findings = []
    short = [name for name, places in clips.items() if len(places) < _SHORTEST_USEFUL_CLIP]
    if len(short) > len(clips) / 2:
        message = f"Most clips in {split} have one or two frames, too few for a memory to help."
        findings.append(Finding("short_clip", f"{message} {_LAYOUT}", short))
    if mixed := [name for name, places in clips.items() if np.ptp(images.sizes[places], 0).any()]:
        message = f"Clips in {split} have frames of several sizes, so they may not be clips."
        findings.append(Finding("mixed_clip", f"{message} {_LAYOUT}", mixed))
    return Audit([note], findings=findings)


def _clips(images: Annotations) -> dict[str, list[int]]:
    """Named relative to the folder that they share, so that a moved data set splits alike."""
    files = list(images.files)
    root = os.path.commonpath([os.path.dirname(file) for file in files]) if files else ""
    clips = find_clips(file.removeprefix(root).lstrip("/") for file in files)
    return clips if len(clips) != 1 else {f"{Path(root).name}/{n}": v for n, v in clips.items()}


def _for_clips(message: str) -> str:
    """What the scan says of difficult boxes does not hold here."""
    return message.replace("trained on, and ignored in scoring", "taken as hidden, and scored")
