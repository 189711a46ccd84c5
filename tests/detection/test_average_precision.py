"""COCO AP, the results file and the confusion matrix."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from box_sets import SCENES, Scene, coco_content, voc_text, write, write_set
from faster_coco_eval import COCO, COCOeval_faster

from robusttrain.vision import Boxes, DetectionData, score_detections


def score(data, per_image, run_dir, **settings):
    run_dir.mkdir(exist_ok=True)
    trainer = SimpleNamespace(run_dir=run_dir, step=0, log_image=lambda name, picture: None)
    return score_detections(trainer, data, enumerate(per_image), **settings)


def perfect(part):
    objects = [part.objects(index) for index in range(len(part))]
    return [Boxes(each.xyxy, each.labels, np.ones(len(each))) for each in objects]


def test_perfect_predictions_on_chess(shared_data, tmp_path):
    data = DetectionData(shared_data / "chess", val_split="test")
    assert len(data.val) == 29
    assert score(data, perfect(data.val), tmp_path)["map"] == 1.0


def test_the_results_file_scores_alike_against_the_datas_own_file(tmp_path):
    random = np.random.default_rng(0)
    corners = np.sort(random.integers(0, 200, (8, 6, 2, 2)), axis=2).reshape(8, 6, 4)
    corners[..., 2:] += 2
    scenes = [
        Scene(str(index), [(row % 2, *box) for row, box in enumerate(boxes.tolist())], (204, 204))
        for index, boxes in enumerate(corners)
    ]
    write_set(tmp_path / "data", "coco", scenes)
    content = coco_content(scenes)
    for entry in content["images"] + content["categories"]:
        entry["id"] = 100 - 7 * entry["id"]
    for box in content["annotations"]:
        box.update({key: 100 - 7 * box[key] for key in ("image_id", "category_id")})
        box.update(iscrowd=int(box["id"] % 7 == 0), area=box["bbox"][2] * box["bbox"][3] / 2)
    write(tmp_path / "data/annotations/instances_.json", json.dumps(content))
    data = DetectionData(tmp_path / "data", val_fraction=1)
    guesses = [
        Boxes(
            each.xyxy + random.normal(0, 2, each.xyxy.shape),
            each.labels,
            random.integers(1, 4, len(each)) / 4,
        )
        for each in perfect(data.val)
    ]
    ours = score(data, guesses, tmp_path / "run")

    truth = COCO(content)
    scorer = COCOeval_faster(truth, truth.loadRes(str(tmp_path / "run/detections.json")), "bbox")
    scorer.run()
    names = "map", "map50", "map75", "map_small", "map_medium", "map_large"
    expected = np.where(scorer.stats[:6] < 0, np.nan, scorer.stats[:6])
    np.testing.assert_allclose([ours[name] for name in names], expected, atol=1e-9)
    assert 0.2 < ours["map"] < 0.9
    assert ours["map"] == pytest.approx((ours["ap/cat"] + ours["ap/dog"]) / 2)


def test_difficult_boxes_are_neither_missed_nor_false(tmp_path):
    write_set(tmp_path / "data", "voc", SCENES[:2])
    text = voc_text(SCENES[1]).replace("<difficult>0", "<difficult>1")
    write(tmp_path / "data/Annotations/b.xml", text)
    data = DetectionData(tmp_path / "data", val_fraction=1)
    plain, difficult = perfect(data.val)
    plain.scores[:] = 0.5
    assert score(data, [plain, difficult], tmp_path / "run")["map"] == 1.0
    assert score(data, [plain, difficult[:0]], tmp_path / "run")["map"] == 1.0
    # Any box inside a crowd is ignored. On a difficult object, only a matching box is.
    inside = Boxes([20, 20, 25, 25], [1], [0.9])
    assert score(data, [plain, inside], tmp_path / "run")["ap/dog"] == 0.5


def test_confusions_and_the_worst_image(tmp_path):
    data = DetectionData(write_set(tmp_path / "data", "yolo"), val_fraction=1)
    first, second, _ = perfect(data.val)
    second.labels[:] = 0
    score(data, [first[:1], second, Boxes([1, 1, 9, 9], [1], [1])], tmp_path / "run")
    record = json.loads((tmp_path / "run/evaluation.json").read_text())
    assert record["confusion"] == [[1, 0, 0], [1, 0, 1], [0, 1, 0]]
    scores = {example["name"]: example["score"] for example in record["examples"]}
    assert scores == {"a.png": pytest.approx(2 / 3), "b.png": 0, "c.png": 0}


def test_no_detections_score_zero_and_nan_boxes_are_dropped(tmp_path):
    data = DetectionData(write_set(tmp_path / "data", "coco"), val_fraction=1)
    guesses = [Boxes([], [], []), Boxes([np.nan] * 4, [0], [1]), Boxes([], [], [])]
    assert score(data, guesses, tmp_path / "run")["map"] == 0
    assert json.loads((tmp_path / "run/detections.json").read_text()) == []
