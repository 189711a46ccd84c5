import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from robusttrain.errors import RobustTrainError
from robusttrain.vision import MaskPredictor, Predictor
from robusttrain.vision.deploy.comparison import Comparison, Mismatch

onnxruntime = pytest.importorskip("onnxruntime")

from robusttrain.vision.deploy.examples import example_images  # noqa: E402
from robusttrain.vision.deploy.exporting import export_onnx  # noqa: E402


def test_an_exported_detector_gives_the_predictors_boxes_on_a_new_size(detector, command, tmp_path):
    done = command("export", detector.run, "-o", "new/d.onnx")
    assert done.status == 0, done.text
    assert "validation pictures" in done.text

    session = onnxruntime.InferenceSession(tmp_path / "new/d.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["red", "青"]
    picture = np.array(Image.open(detector.data / "train/images/1.png").resize((64, 29)))
    boxes, scores, labels = session.run(None, {"image": picture.transpose(2, 0, 1)[None]})
    expected = Predictor.load(detector.run)(picture, threshold=0)[:5]
    assert len(expected) > 0
    np.testing.assert_allclose(boxes[:5], expected.xyxy, atol=0.01)
    np.testing.assert_allclose(scores[:5], expected.scores, atol=1e-4)
    assert labels[:5].tolist() == expected.labels.tolist()


class Sly(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image):
        return self.function(image.float())


def export(function, path):
    predictor = MaskPredictor(Sly(function), {"classes": list("rgb")})
    return export_onnx(predictor, example_images([], path.parent)[0], path, {})


def test_a_graph_that_bakes_in_a_value_is_not_written(tmp_path, monkeypatch):
    """torch.export does not finish this one in useful time."""
    monkeypatch.setattr("robusttrain.vision.deploy.exporting._EXPORT_SECONDS", 2)
    with pytest.raises(RobustTrainError, match=r"(?s)none was written.*differ by.*not finish"):
        export(
            lambda image: image * float(np.array(image.tolist())[0, 0, 0, 0]), tmp_path / "m.onnx"
        )
    assert list(tmp_path.iterdir()) == []


def test_a_graph_that_bakes_in_a_size_is_fixed_to_that_size(tmp_path):
    def by_width(image):
        return image * (zlib.crc32(bytes(int(image.shape[3]))) % 1000)

    exported = export(by_width, tmp_path / "m.onnx")
    assert "differ by" in exported.fallback
    (image,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()
    assert image.shape == [1, 3, 288, 384]


def test_boxes_agree_in_any_order_but_not_when_moved_relabelled_or_lost():
    corners = np.random.default_rng(0).uniform(0, 100, (20, 4))
    scores, labels = np.linspace(0.9, 0.1, 20), np.arange(20) % 3
    comparison = Comparison()
    comparison.add_boxes([corners, scores, labels], [corners[::-1], scores[::-1], labels[::-1]])
    assert comparison.matched_boxes == 20
    for wrong in (
        [corners + 1, scores, labels],
        [corners, scores * 0.9, labels],
        [corners, scores, labels + 1],
        [corners[:15], scores[:15], labels[:15]],
        [corners[:0], scores[:0], labels[:0]],
        [corners * np.nan, scores, labels],
    ):
        with pytest.raises(Mismatch):
            Comparison().add_boxes([corners, scores, labels], wrong)


def test_tensors_disagree_on_shape_value_and_nan():
    right = np.ones((2, 3), np.float32)
    for wrong in (right[:1], right * 1.01, right * np.nan):
        with pytest.raises(Mismatch):
            Comparison().add_tensors([right], [wrong])


def test_the_output_cannot_replace_the_weights(segmenter, command):
    done = command("export", segmenter.run, "-o", segmenter.run / "best.safetensors")
    assert done.status == 2
    assert "ends in .onnx" in done.text
