"""Count what a scan repairs or leaves out, and say what each kind means."""

from collections import Counter, defaultdict
from typing import Any

# For each kind: what was found, how often, and what was done about it.
_WARNINGS = {
    "skipped_path": "Links or folders that cannot be opened: {}; left out.",
    "unreadable": "Images that cannot be read: {}; left out.",
    "unreadable_labels": "Label files that cannot be read: {}; their images are left out.",
    "missing_image": "Labels whose image is not in the folder: {}; left out.",
    "unpaired_image": "Images without labels: {}; left out. If they show no objects, set "
    "options.unlabelled=empty to train on them.",
    "assumed_empty": "Images without labels: {}; taken to show no objects. If they are not "
    "labelled yet, set options.unlabelled=skip.",
    "unknown_list_entry": "Entries of split lists that name no labelled image: {}; left out.",
    "no_split": "Labelled images that are in no split: {}; left out.",
    "split_without_boxes": "Splits in which no image has a box: {}; nothing can be learnt or "
    "scored there. Check the labels and options.classes.",
    "in_both_splits": "Images in both train and val: {}; kept, so scores are too high.",
    "repeated_image": "Images that one file lists twice: {}; their boxes are merged.",
    "size_mismatch": "Images whose declared size is wrong: {}; boxes are taken as pixels of the "
    "real image. If the images were resized after labelling, set options.declared_size=rescale.",
    "rescaled": "Images that were resized after labelling: {}; boxes are scaled from the declared "
    "size. To take them as written, set options.declared_size=ignore.",
    "turned_image": "Images whose boxes fit only when turned by 90 degrees, with no EXIF tag to "
    "say which way: {}; left out. Restore the original images.",
    "exif_assumed": "Images with an EXIF rotation, whose labels do not show which way up they "
    "were drawn: {}; taken as upright. If the boxes do not line up, set "
    "options.exif_boxes=stored.",
    "empty_box": "Boxes with no area: {}; left out.",
    "invalid_box": "Boxes with missing or non-finite values: {}; left out.",
    "inverted_box": "Boxes with their corners swapped: {}; put in order.",
    "clipped_box": "Boxes that reach outside their image: {}; clipped.",
    "outside_box": "Boxes wholly outside their image: {}; left out.",
    "orphan_box": "Annotations of an image or category that is not listed: {}; left out.",
    "not_a_region": "Points and lines: {}; left out, since they make no box.",
    "repeated_class": "Class names with several ids: {}; read as one class.",
    "similar_classes": "Class names that differ only in case or spacing: {}; kept apart. If they "
    "are one class, correct the labels.",
}
_NOTES = {
    "unlabelled_folder": "Images in folders where none has labels: {}; not used.",
    "empty_image": "Images with no objects: {}; kept, as examples of background.",
    "foreign_path": "Paths from another machine: {}; the images were found by name.",
    "stale_name": "Label files that name another image than their own name does: {}; paired by "
    "their own name.",
    "exif_upright": "Images with an EXIF rotation: {}; labelled upright, and read so.",
    "exif_stored": "Images with an EXIF rotation, labelled as stored: {}; boxes are turned "
    "upright with them.",
    "duplicate_box": "Boxes that repeat another exactly: {}; kept.",
    "polygon": "Polygons and circles: {}; read as the boxes around them.",
    "scored_row": "Rows with a sixth value: {}; taken as a confidence, which is not used.",
    "crowd": "Crowd boxes: {}; not trained on, and ignored in scoring.",
    "difficult": "Boxes marked difficult: {}; trained on, and ignored in scoring.",
    "zero_id": "Files whose category or annotation ids start at 0: {}; scored correctly.",
    "other_class": "Boxes of classes that are not in options.classes: {}; left out.",
    "unused_class": "Classes with no boxes: {}; kept, and left out of the mean AP.",
    "unused_category": "Unused categories that are only the parent of others: {}; not made "
    "classes.",
}


class Findings:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, kind: str, place: str, count: int = 1) -> None:
        if count:
            self._counts[kind] += count
            self._places[kind][place] = None

    def count(self, kind: str) -> int:
        return self._counts[kind]

    def first(self, kind: str) -> str:
        return next(iter(self._places[kind]))

    def as_json(self) -> list[dict[str, Any]]:
        """The fields of one `Finding` per kind."""
        return [
            {
                "kind": kind,
                "message": message.format(f"{self._counts[kind]:,}"),
                "files": list(self._places[kind]),
                "count": self._counts[kind],
                "level": "note" if kind in _NOTES else "warning",
            }
            for kind, message in (_WARNINGS | _NOTES).items()
            if self._counts[kind]
        ]
