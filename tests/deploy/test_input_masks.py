"""`predict` passes over the masks in its input folder, and never over a photograph."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from robusttrain.vision.deploy.inputs import find_inputs


def photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))


def on_white():
    picture = Image.new("RGB", (96, 96), "white")
    picture.paste(photo().resize((30, 30)), (32, 32))
    return picture


def mask():
    picture = Image.new("L", (96, 96))
    ImageDraw.Draw(picture).ellipse((10, 20, 80, 70), fill=255)
    return picture


PICTURES = {
    "photo": photo,
    "grey": lambda: photo().convert("L"),
    "dark": lambda: photo().convert("L").point(lambda value: value // 12),
    "white": on_white,
    "drawing": mask,
    "mask": mask,
    "smooth-mask": lambda: mask().resize((200, 200), Image.Resampling.BILINEAR),
}
FOLDERS = {
    "by extension": "a.bmp=photo a.png=mask b.bmp=photo",
    "by ending": "x.png=grey x_mask.png=mask y.png=grey y_mask.png=smooth-mask",
    "jpeg masks": "images/1.jpg=photo masks/1.jpg=mask",
    "voc": "JPEGImages/1.jpg=photo SegmentationClass/1.png=mask SegmentationObject/1.png=mask",
    "cityscapes": "leftImg8bit/a_1_leftImg8bit.png=photo gtFine/a_1_gtFine_color.png=mask "
    "gtFine/a_1_gtFine_labelIds.png=mask",
    "two sets of masks": "images/1.png=photo masks/1.png=mask labels/1.png=mask",
    "a photo among masks": "images/1.jpg=photo images/2.jpg=photo masks/1.png=mask "
    "masks/2.png=photo",
    "face masks": "faces/1.jpg=photo faces/2.jpg=white masks/1.jpg=photo masks/2.jpg=white",
    "studio": "1.png=white 1_mask.png=white",
    "two formats": "a.jpg=photo a.png=photo b.jpg=white b.png=white",
    "greyscale": "a.jpg=photo a.png=grey b.jpg=photo b.png=dark",
    "nothing pairs": "cat.jpg=photo labels/barcode.png=drawing",
    "only masks": "masks/1.png=drawing masks/2.png=drawing",
}


def write(folder, files):
    kinds = dict(file.split("=") for file in files.split())
    for name, kind in kinds.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        PICTURES[kind]().save(folder / name)
    return kinds


@pytest.mark.parametrize("case", FOLDERS)
def test_masks_and_only_masks_are_passed_over(case, tmp_path):
    kinds = write(tmp_path / "in", FOLDERS[case])
    inputs = find_inputs(tmp_path / "in", tmp_path / "out", False, False)

    masks = {name for name, kind in kinds.items() if kind.endswith("mask")}
    assert set(inputs.passed_over["masks"]) == masks
    assert {item.name for item in inputs.images} == kinds.keys() - masks


def test_the_command_says_how_to_predict_them_anyway(segmenter, command, tmp_path):
    write(tmp_path / "in", FOLDERS["by extension"])

    def written():
        index = json.loads((tmp_path / "predictions/predictions.json").read_text())
        return [entry["mask"] for entry in index["images"]], index["passed_over"]["masks"]

    done = command("predict", segmenter.run, "in")
    assert done.status == 0
    assert "Passed over 1 mask" in done.text
    assert "--include-masks" in done.text
    assert written() == (["masks/a_bmp.png", "masks/b.png"], ["a.png"])

    assert "Passed over" not in command("predict", segmenter.run, "in", "--include-masks").text
    assert written() == (["masks/a_bmp.png", "masks/a_png.png", "masks/b.png"], [])
