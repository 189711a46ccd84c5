"""The walk-through of docs/segmentation.md, with a tiny backbone and a few steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robusttrain import load_config
from robusttrain.launch.job import import_trainer

MANUAL = (Path(__file__).parents[2] / "docs/segmentation.md").read_text("utf-8")
TINY = ["options.backbone=test_resnet", "options.pretrained=false", "train.steps=2"]
TINY += ["train.batch_size=4", "run.devices=1", "data.workers=0"]


def copy_with_grey_levels(source, target):
    for path in shutil.copytree(source, target).glob("masks/*"):
        Image.fromarray(np.array([0, 128, 255], np.uint8)[np.array(Image.open(path))]).save(path)


def test_every_command_of_the_page_runs(segmenter, command, tmp_path):
    pytest.importorskip("onnxruntime")
    copy_with_grey_levels(segmenter.data / "train", tmp_path / "cells")
    copy_with_grey_levels(segmenter.data / "val", tmp_path / "more_cells")
    shutil.copytree(segmenter.data / "val/images", "new_images")
    for line in re.findall(r"^robusttrain (.*)$", MANUAL.replace("\\\n", ""), re.M):
        name, *arguments = shlex.split(line, comments=True)
        if any("DATA" in argument for argument in arguments):  # the measurements, on public data
            continue
        if name in ("fit", "eval"):  # in this process, which has torch imported
            config = load_config(arguments[0], [*arguments[1:], *TINY])
            trainer = import_trainer(config)(config)
            assert "val/miou" in (trainer.fit() if name == "fit" else trainer.evaluate())
        else:
            done = command(name, *arguments, *(TINY if name == "check" else ()))
            assert done.status == 0, done.text

    run = Path("runs/deeplab-cells")
    said = [json.loads(line)["message"] for line in (run / "events.jsonl").read_text().splitlines()]
    assert re.search(r"^3 classes.*$", MANUAL, re.M)[0] in said
    assert {"check.png", "report.html", "model.onnx"} <= {path.name for path in run.iterdir()}
    assert len(list(Path("predictions/masks").iterdir())) == 5
    assert "val/iou/nucleus" in Path("runs/more-cells/metrics.jsonl").read_text()
