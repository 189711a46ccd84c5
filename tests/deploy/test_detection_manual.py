"""The walk-through of docs/detection.md, with a tiny model and a few steps."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from robusttrain import load_config
from robusttrain.recipes.detector import Detector

PAGE = (Path(__file__).parents[2] / "docs/detection.md").read_text("utf-8")
WALK = PAGE.partition("## From a folder to a model")[2].partition("\n## ")[0]


def test_the_walk_through_runs(detector, command):
    pytest.importorskip("onnxruntime")
    tiny = [setting for setting in detector.arguments[3:] if "train.steps" not in setting]
    shutil.copytree(detector.data, "pets")
    Path("new-photos").mkdir()
    Image.open(detector.data / "val/images/21.png").save("new-photos/1.jpg")
    for line in re.findall(r"^robusttrain (.*)$", WALK, re.M):
        name, *arguments = shlex.split(line, comments=True)
        if name == "fit":  # in this process, which has torch imported
            config = load_config(arguments[0], [*arguments[1:], *tiny, "train.steps=10"])
            assert "val/map" in Detector(config).fit()
        else:
            done = command(name, *arguments, *(tiny if name == "check" else ()))
            assert done.status == 0, done.text
    names = {}
    exec(re.search(r"```python\n(.*?)```", WALK, re.S)[1], names)

    assert (names["boxes"].scores >= 0.5).all()
    assert Path("found/overlays/1.jpg").exists()
    assert Path("runs/detector-pets/model.onnx").exists()
