import dataclasses
import json
import shutil
import socket

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from robusttrain import DataError
from robusttrain.checkpoint.weights import read_weights, write_weights
from robusttrain.vision import Predictor


def read_index(folder):
    return json.loads((folder / "predictions.json").read_text("utf-8"))


def rewritten(run, path, **changes):
    facts = dataclasses.asdict(
        dataclasses.replace(read_weights(run / "best.safetensors"), **changes)
    )
    del facts["path"]
    write_weights(path, facts.pop("tensors"), **facts)
    return path


def test_masks_reproduce_the_evaluations_score(segmenter, command, tmp_path):
    val = segmenter.data / "val"
    assert command("predict", segmenter.run, val / "images", "-o", "out").status == 0

    confusion = np.zeros((3, 3))
    for entry in read_index(tmp_path / "out")["images"]:
        truth = np.array(Image.open(val / "masks" / entry["file"]))
        mask = np.array(Image.open(tmp_path / "out" / entry["mask"]))
        assert Image.open(tmp_path / "out" / entry["overlay"]).size == truth.shape[::-1]
        np.add.at(confusion, (truth, mask), 1)
    right = np.diag(confusion)
    miou = np.mean(right / (confusion.sum(0) + confusion.sum(1) - right))
    assert right.all()
    assert miou == pytest.approx(segmenter.metrics["val/miou"], abs=2e-4)


def test_boxes_reproduce_the_evaluations_score(detector, command, tmp_path):
    val = detector.data / "val"
    assert command("predict", detector.run, val / "images", "--threshold", 0).status == 0

    index, results = read_index(tmp_path / "predictions"), []
    for entry in index["images"]:
        for box in entry["boxes"]:
            x, y, right, bottom = box["xyxy"]
            ids = {"category_id": {"red": 3, "青": 7}[box["class"]]}
            ids["image_id"] = int(entry["file"].removesuffix(".png"))
            results.append({**ids, "bbox": [x, y, right - x, bottom - y], "score": box["score"]})
    truth = COCO(str(val / "annotations.json"))
    scoring = COCOeval_faster(truth, truth.loadRes(results), "bbox")
    scoring.run()
    assert scoring.stats[0] > 0.05
    assert scoring.stats[0] == pytest.approx(detector.metrics["val/map"], abs=1e-4)


@pytest.mark.parametrize("task", ["segmenter", "detector"])
def test_a_weights_file_works_alone_and_offline(task, request, tmp_path, monkeypatch):
    trained = request.getfixturevalue(task)
    picture = trained.data / "val/images/20.png"
    expected = Predictor.load(trained.run)(picture, threshold=0)
    alone = rewritten(trained.run, tmp_path / "alone.safetensors", options={"data": "gone"})
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("went online"))
    state = torch.get_rng_state()
    predictor = Predictor.load(alone)

    assert torch.equal(torch.get_rng_state(), state)
    for form in (picture, Image.open(picture), np.array(Image.open(picture))):
        result = predictor(form, threshold=0)
        np.testing.assert_array_equal(
            getattr(result, "xyxy", result), getattr(expected, "xyxy", expected)
        )
    with pytest.raises(DataError, match="uint8"):
        predictor(np.zeros((40, 40, 3)))


def test_tiles_see_a_mosaic_at_the_scale_of_training(segmenter):
    predictor = Predictor.load(segmenter.run)
    piece = np.array(Image.open(segmenter.data / "val/images/20.png"))[:60, :60]
    mosaic = np.tile(piece, (3, 4, 1))
    expected = np.tile(predictor(piece), (3, 4))

    np.testing.assert_array_equal(predictor(mosaic, tile=60, overlap=0), expected)
    assert (predictor(mosaic) != expected).mean() > 0.02


def test_a_folder_as_people_have_it(segmenter, command, tmp_path):
    picture = Image.open(segmenter.data / "val/images/20.png").crop((0, 0, 60, 50))
    folder = tmp_path / "我的 photos"
    (folder / "deep").mkdir(parents=True)
    picture.save(folder / "a.png")
    picture.convert("CMYK").save(folder / "A.JPG")
    picture.save(folder / "deep" / "really png.v2.jpg", "PNG")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:900])
    (folder / "._a.png").write_bytes(b"litter")
    done = command("predict", segmenter.run, folder, "-o", "out")

    assert done.status == 2
    assert "cut.png: is truncated" in done.text
    index = read_index(tmp_path / "out")
    assert [entry["file"] for entry in index["unreadable"]] == ["cut.png"]
    masks = {e["mask"]: np.array(Image.open(tmp_path / "out" / e["mask"])) for e in index["images"]}
    same = ["masks/a_png.png", "masks/deep/really png.v2.png", "masks/turned.png"]
    assert list(masks) == ["masks/A_JPG.png", *same]
    assert {mask.shape for mask in masks.values()} == {(50, 60)}
    assert all((masks[name] == masks[same[0]]).all() for name in same)


def test_results_inside_the_input_folder_are_not_predicted_again(segmenter, command, tmp_path):
    shutil.copy(segmenter.data / "val/images/20.png", tmp_path)
    for _ in range(2):
        assert command("predict", segmenter.run, ".").status == 0
    assert [entry["file"] for entry in read_index(tmp_path / "predictions")["images"]] == ["20.png"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("nowhere val/images", "nowhere: does not exist"),
        ("val val/images", "holds no best.safetensors"),
        ("val/masks/20.png val/images", "not a whole safetensors file"),
        ("RUN nowhere", "no such file or folder"),
        ("RUN empty", "holds no images"),
        ("RUN val/images -o val", "is not from predict"),
        ("RUN val/images -o val/images", "is the input folder"),
        ("RUN val/images -o val/masks/20.png", "is a file"),
        ("RUN val/images --tile 3", "at least 32"),
        ("RUN val/images --threshold 50", "from 0 to 1"),
        ("RUN val/images --overlap nan", "from 0 to 0.9"),
        ("RUN val/images --device gpu", "Try cpu"),
        ("RUN val/images --trainer absent", "module:Class"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(segmenter, command, tmp_path, arguments, said):
    shutil.copytree(segmenter.data / "val", tmp_path / "val")
    (tmp_path / "empty").mkdir()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    done = command("predict", *[segmenter.run if a == "RUN" else a for a in arguments.split()])

    assert done.status == 2
    assert said in done.text
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_code_that_a_weights_file_names_runs_only_when_asked(segmenter, command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "open('imported', 'w').close()\n"
        "from robusttrain.recipes.deeplab import DeepLab\n"
        "class Mine(DeepLab): pass\n"
    )
    picture = segmenter.data / "val/images/20.png"
    description = read_weights(segmenter.run / "best.safetensors").description
    file = tmp_path / "w.safetensors"

    rewritten(segmenter.run, file, trainer="mine:Mine")
    assert command("predict", file, picture).status == 0
    for change in ({"task": "mine:Mine"}, {"model_class": "mine.Net"}, {"classes": ["one"]}):
        rewritten(segmenter.run, file, trainer="mine:Mine", description=description | change)
        refused = command("predict", file, picture)
        assert refused.status == 2
        assert "--trainer mine:Mine" in refused.text
    assert not (tmp_path / "imported").exists()

    rewritten(segmenter.run, file, description=description | {"model_class": "mine.Net"})
    assert command("predict", file, picture, "--trainer", "mine.py:Mine").status == 0
    assert (tmp_path / "imported").exists()
