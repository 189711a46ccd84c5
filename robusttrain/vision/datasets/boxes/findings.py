"""Count what a scan repairs or leaves out, and say what each kind means."""

from collections import Counter, defaultdict
from typing import Any

# kind: (level, what was found, what was done about it)
_KINDS = {
    "skipped_path": ("warning", "Links or folders that cannot be opened", "left out"),
    "unreadable": ("warning", "Images that cannot be read", "left out"),
    "unreadable_labels": (
        "warning",
        "Label files that cannot be read",
        "their images are left out",
    ),
    "missing_image": ("warning", "Labels whose image is not in the folder", "left out"),
    "unpaired_image": (
        "warning",
        "Images without labels",
        "left out. If they show no objects, set options.unlabelled=empty to train on them",
    ),
    "unlabelled_folder": ("note", "Images in folders where none has labels", "not used"),
    "assumed_empty": (
        "warning",
        "Images without labels",
        "taken to show no objects. If they are not labelled yet, set options.unlabelled=skip",
    ),
    "empty_image": ("note", "Images with no objects", "kept, as examples of background"),
    "unknown_list_entry": (
        "warning",
        "Entries of split lists that name no labelled image",
        "left out",
    ),
    "no_split": ("warning", "Labelled images that are in no split", "left out"),
    "split_without_boxes": (
        "warning",
        "Splits in which no image has a box",
        "nothing can be learnt or scored there. Check the labels and options.classes",
    ),
    "in_both_splits": ("warning", "Images in both train and val", "kept, so scores are too high"),
    "repeated_image": ("warning", "Images that one file lists twice", "their boxes are merged"),
    "foreign_path": ("note", "Paths from another machine", "the images were found by name"),
    "stale_name": (
        "note",
        "Label files that name another image than their own name does",
        "paired by their own name",
    ),
    "size_mismatch": (
        "warning",
        "Images whose declared size is wrong",
        "boxes are taken as pixels of the real image. If the images were resized after "
        "labelling, set options.declared_size=rescale",
    ),
    "rescaled": (
        "warning",
        "Images that were resized after labelling",
        "boxes are scaled from the declared size. To take them as written, set "
        "options.declared_size=ignore",
    ),
    "turned_image": (
        "warning",
        "Images whose boxes fit only when turned by 90 degrees, with no EXIF tag to say which way",
        "left out. Restore the original images",
    ),
    "exif_upright": ("note", "Images with an EXIF rotation", "labelled upright, and read so"),
    "exif_assumed": (
        "warning",
        "Images with an EXIF rotation, whose labels do not show which way up they were drawn",
        "taken as upright. If the boxes do not line up, set options.exif_boxes=stored",
    ),
    "exif_stored": (
        "note",
        "Images with an EXIF rotation, labelled as stored",
        "boxes are turned upright with them",
    ),
    "empty_box": ("warning", "Boxes with no area", "left out"),
    "invalid_box": ("warning", "Boxes with missing or non-finite values", "left out"),
    "inverted_box": ("warning", "Boxes with their corners swapped", "put in order"),
    "clipped_box": ("warning", "Boxes that reach outside their image", "clipped"),
    "outside_box": ("warning", "Boxes wholly outside their image", "left out"),
    "duplicate_box": ("note", "Boxes that repeat another exactly", "kept"),
    "orphan_box": ("warning", "Annotations of an image or category that is not listed", "left out"),
    "not_a_region": ("warning", "Points and lines", "left out, since they make no box"),
    "polygon": ("note", "Polygons and circles", "read as the boxes around them"),
    "scored_row": ("note", "Rows with a sixth value", "taken as a confidence, which is not used"),
    "crowd": ("note", "Crowd boxes", "not trained on, and ignored in scoring"),
    "difficult": ("note", "Boxes marked difficult", "trained on, and ignored in scoring"),
    "zero_id": ("note", "Files whose category or annotation ids start at 0", "scored correctly"),
    "other_class": ("note", "Boxes of classes that are not in options.classes", "left out"),
    "unused_class": ("note", "Classes with no boxes", "kept, and left out of the mean AP"),
    "unused_category": (
        "note",
        "Unused categories that are only the parent of others",
        "not made classes",
    ),
    "repeated_class": ("warning", "Class names with several ids", "read as one class"),
    "similar_classes": (
        "warning",
        "Class names that differ only in case or spacing",
        "kept apart. If they are one class, correct the labels",
    ),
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
                "message": f"{what}: {self._counts[kind]:,}; {action}.",
                "files": list(self._places[kind]),
                "count": self._counts[kind],
                "level": level,
            }
            for kind, (level, what, action) in _KINDS.items()
            if self._counts[kind]
        ]
