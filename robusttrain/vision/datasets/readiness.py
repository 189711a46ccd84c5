"""Look at what will really be trained on. A fault or a guess in most of a set spoils it."""

from robusttrain.vision.datasets.alignment import LabelledImage
from robusttrain.vision.datasets.audit import NOT_READY
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.naming import count_mask_words
from robusttrain.vision.datasets.settings import ReadSettings


def judge(items: list[LabelledImage], settings: ReadSettings, findings: Findings) -> None:
    for item in items:
        facts, name = item.facts, str(item.record.image)
        if facts.look == "black" and "#" not in name:  # a volume begins and ends with empty slices
            findings.add("black_image", name)
        elif facts.look == "mask" or (facts.look == "flat" and count_mask_words(name)):
            findings.add("mask_as_image", name)
        if facts.bands or facts.pages > 1 or facts.mode != "RGB":
            findings.add("unread_bands", name, facts.bands > 0, str(facts.bands))
            findings.add("unread_pages", name, facts.pages - 1)
            findings.add("image_mode", name, settings.draws and facts.mode != "RGB", facts.mode)
    count = findings.count
    images = len(items) + count("unreadable", "turned_image")
    objects = sum(len(item.record.boxes) for item in items) + count("unnamed_object")
    is_dark = all(item.facts.look == "black" for item in items)
    # An option that the user has set confirms a guess.
    faults = [
        (images if is_dark else count("black_image"), images, "images are black, or of one colour"),
        (count("unreadable", "turned_image"), images, "images cannot be read"),
        (
            count("mask_as_image") * (not settings.images),
            images,
            "images look like masks; name the right ones, even these, in options.images",
        ),
        (
            count("assumed_empty") * (settings.unlabelled == "auto"),
            images,
            "images have no labels; if they show nothing, set options.unlabelled=empty",
        ),
        (
            count("rescaled") * (settings.declared_size == "auto"),
            images,
            "images seem resized; if they are, set options.declared_size=rescale",
        ),
        (
            count("unnamed_object", "empty_shape", "clipped_shape"),
            objects,
            "objects are lost or cut",
        ),
        (
            count("box_as_mask") * (settings.format == "auto"),
            objects,
            "objects are only boxes; to train on rectangles, set options.format",
        ),
    ]
    for found, total, fault in faults:
        if 2 * found > total > 0:
            findings.add(NOT_READY, detail=f"{found:,} of the {total:,} {fault}")
