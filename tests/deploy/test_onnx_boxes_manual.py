"""The ONNX example for boxes in docs/deploying.md runs as it stands, and agrees with Predictor."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robusttrain.vision import Predictor
from robusttrain.vision.detection.sizing import Sizing

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

MANUAL = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
(EXAMPLE,) = [text for text in MANUAL.split("```")[1::2] if "pet.jpg" in text]
# As FCOS and YOLO resize, as RT-DETR does, and as DETR does.
SIZINGS = [Sizing(64), Sizing(50, stretch=True), Sizing(100, shorter_side=56)]


def set_sizing(path, sizing):
    """The graph takes any size, so one export serves for each way to resize."""
    model = onnx.load(path)
    (entry,) = [entry for entry in model.metadata_props if entry.key == "robusttrain"]
    facts = json.loads(entry.value)
    assert facts["description"]["sizing"].keys() == asdict(sizing).keys()
    facts["description"]["sizing"] = asdict(sizing)
    entry.value = json.dumps(facts)
    onnx.save(model, path)


def test_the_example_gives_the_predictors_boxes(detector, command):
    assert command("export", detector.run, "-o", "runs/pets/model.onnx").status == 0
    assert not re.search("import (torch|robusttrain)", EXAMPLE)
    predictor = Predictor.load(detector.run, device="cpu")
    picture = Image.open(detector.data / "val/images/21.png")
    for sizing in SIZINGS:
        predictor.model.spec.sizing = sizing
        set_sizing("runs/pets/model.onnx", sizing)
        for size, orientation in (((211, 157), 1), ((203, 149), 6)):
            exif = Image.Exif()
            exif[0x0112] = orientation
            picture.resize(size).save("pet.jpg", exif=exif)
            names = {}
            exec(EXAMPLE.partition("\n")[2], names)

            assert names["pixels"].shape == predictor.prepare(np.array(names["image"])).shape
            expected = predictor("pet.jpg", threshold=0)[:2]
            assert len(expected) == 2
            assert names["labels"][:2].tolist() == expected.labels.tolist()
            # Pillow and torch round a resized pixel differently, by at most one level.
            np.testing.assert_allclose(names["boxes"][:2], expected.xyxy, atol=0.5)
            np.testing.assert_allclose(names["scores"][:2], expected.scores, atol=0.01)
