"""The table of all that the readers repair, leave out or assume, and the count of each."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robusttrain.vision.datasets.audit import NOT_READY, Finding
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.wording import listed

# For each kind: what was found, how often ({n}), and what was done about it.
_WARNINGS = {
    NOT_READY: "Training on this data would be wasted: {detail}.",
    "skipped_path": "Links or folders that cannot be opened: {n}; left out.",
    "unreadable": "Images or masks that cannot be read: {n}; left out. The first {detail}",
    "unreadable_labels": "Label files that cannot be read: {n}; their images are left out. The "
    "first {detail}",
    "not_a_mask": "Masks that cannot be used: {n}; left out. The first {detail}",
    "mask_shape": "Masks that do not fit their image: {n}; left out. The first {detail}",
    "mask_resized": "Masks of their image's shape but another size: {n}; scaled to fit.",
    "black_image": "Images that are black or of one colour, as the model gets them: {n}; kept. "
    "Check options.images and options.bands.",
    "mask_as_image": "Images that look like masks: {n}; kept. If the photographs are in another "
    "folder, name it in options.images.",
    "unread_bands": "Images with {detail} bands: {n}; the first three are used, or the first of "
    "two. Choose one or three, counted from 1, as in options.bands=[3,2,1].",
    "unread_pages": "TIFF pages after the first: {n}; not read, as they have no labels of their "
    "own. If the pages are bands, choose with options.bands=[1,2,3].",
    "missing_image": "Labels whose image is not in the folder: {n}; left out.",
    "unpaired_image": "Images without labels: {n}; left out.{detail}",
    "assumed_empty": "Images without labels: {n}; taken to show no objects. If they are not "
    "labelled yet, set options.unlabelled=skip.",
    "stated_name": "Label files that name another image than their own name does: {n}; paired "
    "with the image that they name, whose size they state. If not, set options.match_by=name.",
    "stray_pair": "Pairs that lie apart from all others, like a README's figure: {n}; left out. "
    "To use them, move them to the others.",
    "class_folders": "Masks lie in several folders that the images do not have; read as one set. "
    "If each folder is a class, set options.masks='{detail}'.",
    "unknown_list_entry": "Entries of split lists that name no labelled image, or several: {n}; "
    "passed over. Where names repeat, write each with its folder.",
    "no_split": "Labelled images that are in no split: {n}; left out.",
    "loose_images": "Labelled images that are in no split: {n}; trained on, beside the train "
    "split. To leave them out, set options.train_split=train.",
    "unused_file": "Files that are named for a split, but cannot be used as labels: {n}.",
    "listed_twice": "Images in both train and val: {n}; used for validation only.",
    "in_both_splits": "Images in both train and val: {n}; kept, so scores are too high.",
    "copies_in_both_splits": "Validation images with a copy of the same photograph in train, by "
    "the name before .rf.: {n}; kept, so scores are too high. Move all copies to one split.",
    "no_training": "Every image is for validation or testing. To train, add a train split, or "
    "divide one with options.train_split={detail}.",
    "no_validation": "There are no validation images, so nothing is scored. Set options.val_data.",
    "split_without_boxes": "Splits in which no image has a box: {n}; nothing can be learnt or "
    "scored there. Check the labels and options.classes.",
    "all_ignored": "Every pixel of the {detail} masks is ignored. See options.ignore_value.",
    "repeated_image": "Images that one file lists twice: {n}; their labels are merged.",
    "size_mismatch": "Images whose declared size is wrong: {n}; labels are taken as pixels of the "
    "real image. If the images were resized after labelling, set options.declared_size=rescale.",
    "rescaled": "Images that were resized after labelling: {n}; labels are scaled from the "
    "declared size (options.declared_size=rescale). To take them as written, set it to ignore.",
    "turned_image": "Images whose labels fit only when turned by 90 degrees, with no EXIF tag to "
    "say which way: {n}; left out. Restore the original images.",
    "exif_assumed": "Images with an EXIF rotation, whose labels do not show which way up they "
    "were drawn: {n}; taken as upright. If the labels do not line up, set {frame}=stored.",
    "exif_ambiguous": "Images with an EXIF rotation, whose size does not show which way up the "
    "mask is: {n}. The masks are taken to fit the {detail}.",
    "empty_box": "Boxes with no area: {n}; left out.",
    "invalid_box": "Boxes with missing or non-finite values: {n}; left out.",
    "inverted_box": "Boxes with their corners swapped: {n}; put in order.",
    "clipped_box": "Boxes that reach outside their image: {n}; clipped.",
    "outside_box": "Boxes wholly outside their image: {n}; left out.",
    "orphan_box": "Annotations of an image or category that is not listed: {n}; left out.",
    "unnamed_object": "Objects without a class: {n}; left out.",
    "no_class_column": "No column is named as a class, so all boxes are of one class. If one of "
    "these holds it, name it in options.class_field: {detail}.",
    "not_a_region": "Points, lines and other labels that enclose no region: {n}; left out.",
    "empty_shape": "Shapes that cover no pixel of their image: {n}; left out.",
    "hidden_class": "Classes that have shapes but no pixel, since others cover them: {detail}.",
    "clipped_shape": "Shapes of which much lies outside their image: {n}; clipped. Were the images "
    "resized after labelling?",
    "unused_name": "The options name classes that no label has: {detail}. Check their spelling.",
    "box_as_mask": "Objects with a box and no outline: {n}; drawn as rectangles.",
    "crowd_as_object": "Masks marked iscrowd, as CVAT marks all brush masks: {n}; read as single "
    "objects, which are trained on and scored.",
    "repeated_class": "Class names with several ids: {n}; read as one class.",
    "similar_classes": "Class names that differ only in case or spacing: {detail}; kept apart. "
    "options.label_map can join them.",
    "numbered_objects": "The values of each mask count up from 1, as if they numbered objects. "
    "{detail}",
    "guessed_order": "The names of {detail}. The colours are in rising order, which may not be "
    "yours. To be sure, give each colour its name in options.label_map.",
    "blurred_masks": "JPEG or smoothing has blurred the masks. Each pixel takes the nearest "
    "class{detail}",
    "stray_value": "Stray mask values are ignored: {detail}. To train on them, name them in "
    "options.label_map.",
    "unused_label_map": "Not used: {detail}",
}
_NOTES = {
    "named_by_order": "The names of {detail}. See that the legend of `robusttrain check`'s contact "
    "sheet agrees. options.label_map names each value.",
    "unused_labels": "Labels in another format are not used. To read them, set "
    "options.format={detail}.",
    "unlabelled_folder": "Images in folders where none has labels: {n}; not used.",
    "empty_image": "Images with no objects: {n}; kept, as examples of background.",
    "read_as_classes": "Each folder of masks is read as a class: {detail}. If they are versions of "
    "one mask, name one in options.masks.",
    "absent_class": "Masks missing from a class's folder: {n}; that class is taken to be absent.",
    "stack": "TIFF stacks: {n}; each page is an image, and a stack stays in one split if it can.",
    "image_mode": "Images in Pillow's mode {detail}: {n}; read as 8-bit RGB.",
    "foreign_path": "Paths from another machine: {n}; the images were found by name.",
    "stale_name": "Label files that name another image than their own name does: {n}; paired by "
    "their own name, as after renaming. options.match_by=stated pairs them as they say.",
    "exif_upright": "Images with an EXIF rotation: {n}; labelled upright, and read so.",
    "exif_stored": "Images with an EXIF rotation, labelled as stored: {n}; labels are turned "
    "upright with them.",
    "exif_rotation": "Images with an EXIF rotation: {n}; turned upright, with their masks on them.",
    "duplicate_box": "Boxes that repeat another exactly: {n}; kept.",
    "polygon": "Polygons, masks and turned boxes: {n}; read as the boxes around them.",
    "scored_row": "Rows with a sixth value: {n}; taken as a confidence, which is not used.",
    "crowd": "Crowd boxes: {n}; not trained on, and ignored in scoring.",
    "difficult": "Boxes marked difficult: {n}; trained on, and ignored in scoring.",
    "dont_care": "Regions marked as no object, such as DontCare: {n}; left out.",
    "zero_id": "Files whose category or annotation ids start at 0: {n}; scored correctly.",
    "other_class": "Objects of classes that the options do not name: {n}; left out.",
    "unused_class": "Classes with no boxes: {n}; kept, and left out of the mean AP.",
    "unused_category": "Unused categories that are only the parent of others: {n}; not made "
    "classes.",
    "palettes_differ": "The palettes differ from file to file, so the masks are read by colour. If "
    "the indices are the classes, name them in options.label_map.",
}
# Scripts know these kinds by other names for mask images, and for labelme in segmentation.
_NAMES_FOR_MASKS = {
    **dict.fromkeys(["skipped_path", "unreadable_labels"], "unreadable"),
    **dict.fromkeys(["mask_shape", "mask_resized"], "size_mismatch"),
    "missing_image": "unpaired_mask",
    "unknown_list_entry": "missing_file",
    "no_split": "unlisted",
    "similar_classes": "similar_labels",
}
_WITH_CAUSE = ("unreadable", "unreadable_labels", "not_a_mask", "mask_shape")


@dataclass
class Findings:
    """For each kind: its count, its places and its details. All of it fits into JSON."""

    kinds: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, kind: str, place: str = "", count: Any = 1, detail: str = "") -> None:
        """For the kinds that come from an error, `place` is its message."""
        if count:
            entry = self.kinds.setdefault(kind, {"count": 0, "places": {}, "details": {}})
            entry["count"] += int(count)
            entry["places"][place] = entry["details"][detail] = None

    def add_each(self, kind: str, places: Iterable[str], detail: str = "") -> None:
        for place in places:
            self.add(kind, place, detail=detail)

    def merge(self, other: "Findings", prefix: str = "") -> None:
        for kind, theirs in other.kinds.items():
            entry = self.kinds.setdefault(kind, {"count": 0, "places": {}, "details": {}})
            entry["count"] += theirs["count"]
            entry["places"] |= {place and prefix + place: None for place in theirs["places"]}
            entry["details"] |= theirs["details"]

    def count(self, *kinds: str) -> int:
        return sum(self.kinds[kind]["count"] for kind in kinds if kind in self.kinds)

    def first(self, kind: str) -> str:
        return next(iter(self.kinds[kind]["places"])) if kind in self.kinds else ""

    def listed(self, settings: ReadSettings, root: Path, as_masks: bool) -> list[Finding]:
        """Segmentation gives whole paths, and detection gives them within `root`."""
        found = []
        for kind, text in (_WARNINGS | _NOTES).items():
            if not (entry := self.kinds.get(kind)):
                continue
            files: list[Any] = [place for place in entry["places"] if place]
            detail = listed([text for text in entry["details"] if text], 6, separator="; ")
            if kind in _WITH_CAUSE:
                detail = files[0].partition(": ")[2]
                files = [file.partition(": ")[0] for file in files] if settings.draws else files
            if settings.draws and kind != "similar_classes":
                files = [root / file for file in files]
            is_settled = kind == "exif_ambiguous" and settings.mask_frame != "auto"
            found.append(
                Finding(
                    _NAMES_FOR_MASKS.get(kind, kind) if as_masks else kind,
                    text.format(n=f"{entry['count']:,}", detail=detail, frame=settings.frame_key),
                    files,
                    entry["count"],
                    "note" if kind in _NOTES or is_settled else "warning",
                )
            )
        return found


def note_similar_classes(findings: Findings, names: list[str]) -> None:
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"[\s_-]", "", name.casefold()) if len(name) > 1 else name].append(name)
    for alike in spellings.values():
        findings.add("similar_classes", " / ".join(alike), len(alike) > 1, str(alike))


def announce(notify: Callable[..., Any], notes: Sequence[str], found: Sequence[Finding]) -> None:
    for line in notes:
        notify(line, kind="data")
    for finding in found:
        where = f" First: {finding.files[0]}" if finding.files else ""
        notify(finding.message + where, kind="data" if finding.level == "note" else "warning")
