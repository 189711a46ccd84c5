"""What `check` and `predict` make of the data: the verdict, the legend, bands and pages."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from robusttrain import load_config
from robusttrain.recipes.deeplab import DeepLab
from robusttrain.vision import Predictor, fonts
from robusttrain.vision.drawing import class_colors

TINY = ["configs/deeplab.yaml", "options.data=data", "options.backbone=test_resnet", "run.dir=run"]
TINY += ["options.pretrained=false", "options.image_size=32", "options.bands=[5,4,3]"]


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """Five bands, of which the first two are black."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 5), np.uint8)
    values[..., :2] = 0
    for folder in ("images", "masks"):
        Path("data", folder).mkdir(parents=True)
    for number, bands in enumerate(values):
        tifffile.imwrite(
            f"data/images/{number}.tif", bands, photometric="minisblack", planarconfig="contig"
        )
        Image.fromarray(np.tri(32, dtype=np.uint8)).save(f"data/masks/{number}.png")
    return values


def test_black_images_are_not_ready_to_train(scenes, command):
    assert "Ready to train" in command("check", *TINY).text
    done = command("check", *TINY, "options.bands=[1]")
    assert done.status == 0
    assert "Not ready to train" in done.text and "Ready to train" not in done.text
    assert '"ready": false' in command("check", *TINY, "options.bands=[1]", "--json").text


def test_the_legend_has_each_class_in_its_colour_and_script(scenes, command):
    if not fonts.has_font("море суша"):
        pytest.skip("no font with Cyrillic letters is installed")
    legends = []
    for names in ("море,суша", "мора,суша", "море,\U00016fe4"):
        done = command("check", *TINY, f"options.classes=[{names}]")
        legends.append(np.array(Image.open("run/check.png"))[-24:])
    assert "by their order: 0 = море" in done.text
    assert ("No installed font" in done.text) != fonts.has_font("\U00016fe4")
    assert (legends[0] != legends[1]).any()
    assert all((legends[0] == color).all(axis=2).any() for color in class_colors(2))


def test_predict_takes_the_bands_of_training_and_every_page(scenes, command):
    quick = ["train.steps=1", "train.batch_size=2", "run.devices=1", "data.workers=0"]
    DeepLab(load_config(TINY[0], [*TINY[1:], *quick, "log.tensorboard=false"])).fit()
    predictor, chosen = Predictor.load("run"), scenes[0][..., [4, 3, 2]]
    mask = predictor(chosen)
    np.testing.assert_array_equal(
        predictor.draw("data/images/0.tif", mask), predictor.draw(chosen, mask)
    )

    tifffile.imwrite("stack.tif", scenes, photometric="minisblack", planarconfig="contig")
    assert command("predict", "run", "stack.tif", "--output", "found").status == 0
    index = json.loads(Path("found/predictions.json").read_text())
    assert [one["file"] for one in index["images"]] == [
        "stack.tif",
        *(f"stack.tif#{n}" for n in (2, 3, 4)),
    ]
    for one, bands in zip(index["images"], scenes, strict=True):
        found = Image.open(Path("found", one["mask"]))
        np.testing.assert_array_equal(found, predictor(bands[..., [4, 3, 2]]))
