"""Turn the problems that a scan found in a folder's files into findings."""

from pathlib import Path

import numpy as np

from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.masks.naming import split_of
from robusttrain.vision.datasets.masks.scan import FolderScan
from robusttrain.vision.datasets.walk import FileList


def file_findings(scan: FolderScan, files: FileList) -> list[Finding]:
    facts, root = scan.facts, files.root
    findings = []

    def add(kind: str, message: str, names: list[str], note: bool = False) -> None:
        if names:
            paths = [root / name for name in names]
            findings.append(Finding(kind, message, paths, level="note" if note else "warning"))

    for kind, messages in facts["problems"].items():
        cause = messages[0].partition(": ")[2]
        which = (
            "The pair is left out. It" if len(messages) == 1 else "Pairs are left out. The first"
        )
        add(kind, f"{which} {cause}", [message.partition(": ")[0] for message in messages])
    add("unreadable", "Links or folders cannot be opened, and are left out.", files.skipped)
    lone = [name for name in facts["lone_images"] if split_of(name.rpartition("/")[0]) != "test"]
    add("unpaired_image", "Images without a mask are left out.", lone)
    add("unpaired_mask", "Masks without an image are left out.", facts["lone_masks"])
    add(
        "missing_file",
        "Lines of a split's list are passed over: they name no image that has a mask, or several. "
        "Where names repeat, write each with its folder.",
        facts["listed_but_missing"],
    )
    add(
        "listed_twice",
        "Images are listed for both training and validation, and are used for validation only.",
        facts["listed_twice"],
    )
    add(
        "size_mismatch",
        "Masks have their image's shape but another size, and are scaled to fit.",
        [scan.masks[index] for index in np.flatnonzero(scan.pairs["resized"])],
    )
    oddities = dict(facts["oddities"])
    add(
        "empty_shape",
        "Shapes with too few points to cover anything are left out.",
        oddities.pop("empty_shape", []),
    )
    for mode, names in oddities.items():
        add("image_mode", f"Images in Pillow's {mode} are read as 8-bit RGB.", names, note=True)
    return findings


def mask_turns(scan: FolderScan, root: Path, frame: str) -> tuple[np.ndarray, list[Finding]]:
    """The EXIF orientation to apply to each mask, so that it fits its upright image.

    The sizes decide, except for square, upside-down or mirrored images. For those, `frame` does.
    With "auto" they follow the other images, or else the better fit of the mask's outlines.
    """
    pairs = scan.pairs
    rotated = pairs["orientation"] != 1
    unsure = pairs["frame"] == 0
    settled = set(pairs["frame"][rotated & ~unsure].tolist())
    if frame != "auto":
        stored, reason = frame == "stored", "as options.mask_frame says"
    elif len(settled) == 1:
        stored, reason = settled == {-1}, "as the other masks are"
    else:
        fit = pairs["stored_fit"][unsure]
        stored, reason = bool(fit.size and fit.mean() > np.log(1.25)), "judging by their outlines"
    turned = (pairs["frame"] == -1) | (unsure & stored)

    def paths(which: np.ndarray) -> list[Path]:
        return [root / scan.images[index] for index in np.flatnonzero(which)]

    findings = []
    if (sure := rotated & ~unsure).any():
        message = "Images have an EXIF rotation. They are turned upright, with their masks on them."
        findings.append(Finding("exif_rotation", message, paths(sure), level="note"))
    if unsure.any():
        chosen, other = ("stored", "upright") if stored else ("upright", "stored")
        message = (
            "Images have an EXIF rotation, and their size does not show which way up the mask is. "
            f"The masks are taken to fit the {chosen} image, {reason}. If they lie wrongly on the "
            f"contact sheet of `robusttrain check`, set options.mask_frame={other}."
        )
        level = "warning" if frame == "auto" else "note"
        findings.append(Finding("exif_ambiguous", message, paths(unsure), level=level))  # type: ignore[arg-type]
    return np.where(turned, pairs["orientation"], 1).astype(np.int8), findings
