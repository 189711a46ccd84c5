"""The detection recipes from end to end: real ranks, and then the deployed model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from box_sets import SCENES, Scene, coco_content, write, write_set
from PIL import Image
from safetensors.torch import load_file
from tiny_detectors import SMALL, save_tiny_checkpoint

from robusttrain import load_config
from robusttrain.launch.job import import_trainer
from robusttrain.vision import Predictor
from robusttrain.vision.datasets.boxes.demo import demo_folder

MODELS = ["fcos", "retinanet", "faster_rcnn", "rtdetr", "yolo"]
QUICK = ["data.workers=0", "log.every_steps=1", "log.tensorboard=false", "train.precision=fp32"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("detection_trainers.py"), tmp_path)
    monkeypatch.chdir(tmp_path)


def arguments(model, *more):
    """The config and its overrides for a tiny model."""
    if model == "rtdetr":
        save_tiny_checkpoint("tiny")
        own = ["configs/rtdetr.yaml", "options.model=tiny"]
    elif model == "yolo":
        own = ["configs/yolo.yaml"]
    else:
        own = ["configs/detector.yaml", f"options.model={model}"]
        own += [f"options.{key}={value}" for key, value in SMALL.items()]
    return [*own, "options.image_size=64", "run.dir=run", *QUICK, *more]


def trainer_for(config, *overrides):
    config = load_config(config, list(overrides))
    return import_trainer(config)(config)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("model", MODELS)
def test_ranks_without_boxes(model, cli, tmp_path):
    boxes = SCENES[0].boxes
    pairs = [boxes, [], [], boxes, [], [], boxes, boxes]
    write_set(
        tmp_path / "data",
        "coco",
        [Scene(str(n), each) for n, each in enumerate(pairs)],
        split="train",
    )
    write_set(tmp_path / "data", "coco", split="val")
    watched = {"rtdetr": "WatchedRTDETR", "yolo": "WatchedYOLO"}.get(model, "WatchedDetector")
    settings = [f"trainer=detection_trainers:{watched}", "options.data=data", "data.shuffle=false"]
    settings += ["run.devices=2", "train.batch_size=2", "train.steps=4", "guards.hang_timeout=60"]
    settings += ["options.augment.strong_until=0"] * (model == "yolo")  # a mosaic has partners
    result = cli("fit", *arguments(model, *settings), cwd=tmp_path)
    assert result.returncode == 0, result.stdout

    steps = list(zip(rows("seen-0.jsonl"), rows("seen-1.jsonl"), strict=True))
    has_boxes = [(first["boxes"] > 0, second["boxes"] > 0) for first, second in steps]
    assert has_boxes == [(True, False), (False, True), (False, False), (True, True)]
    logged = [row for row in rows("run/metrics.jsonl") if "train/loss" in row]
    assert np.isfinite([row["train/loss"] for row in logged]).sum() == 4
    assert not any(
        "skip" in row["kind"] or "restart" in row["kind"] for row in rows("run/events.jsonl")
    )
    if model == "rtdetr":
        with_boxes, without = (set(rank["keys"]) for rank in steps[0])
        assert with_boxes - without == {
            f"{t}_dn_{n}" for t in ("vfl", "bbox", "giou") for n in "01"
        }
        assert {f"train/{key}" for key in with_boxes} <= logged[0].keys()


def test_fcos_ends_on_the_same_weights_on_one_rank_and_on_two(cli, tmp_path):
    settings = ["trainer=detection_trainers:DoubleDetector", "train.batch_size=4", "train.steps=3"]
    settings += ["optim.name=sgd", "options.val_split=val"]
    trainer_for(*arguments("fcos", *settings, "run.dir=one", "run.devices=1")).fit()
    result = cli("fit", *arguments("fcos", *settings, "run.dir=two", "run.devices=2"), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    one, two = (load_file(f"{run}/model.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-9)


def test_yolo_with_mosaic_ends_on_the_same_weights_with_two_ranks_workers_and_a_kill(cli, tmp_path):
    settings = ["trainer=detection_trainers:DoubleYOLO", "train.batch_size=4", "train.steps=3"]
    settings += ["optim.name=sgd", "options.augment.mixup=0.5", "options.data=data"]
    write_set(tmp_path / "data", "coco", [Scene(name, SCENES[0].boxes) for name in "abcdefghij"])
    trainer_for(*arguments("yolo", *settings, "run.dir=one", "run.devices=1")).fit()
    two = arguments("yolo", *settings, "run.dir=two", "run.devices=2", "data.workers=1")
    result = cli("fit", *two, cwd=tmp_path)
    assert result.returncode == 0 and "Resuming from step 1" in result.stdout, result.stdout
    one, two = (load_file(f"{run}/model.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-9)


def test_the_coco_config_trains_on_a_folder_of_that_layout(tmp_path):
    for split in ("train2017", "val2017"):
        for scene in SCENES:
            scene.save(tmp_path / "coco" / split)
        file = tmp_path / f"coco/annotations/instances_{split}.json"
        write(file, json.dumps(coco_content(SCENES)))
    settings = ["trainer=detection_trainers:NarrowYOLO", "options.image_size=64", "run.devices=1"]
    settings += ["train.batch_size=2", "train.steps=2", "optim.warmup_steps=0", *QUICK]
    assert "val/ap/cat" in trainer_for("configs/yolo_coco.yaml", *settings).fit()


def test_nan_in_the_matcher_is_a_skipped_step(cli, tmp_path):
    write_set(tmp_path / "data", "coco", [Scene(name, SCENES[0].boxes) for name in "abcde"])
    settings = ["trainer=detection_trainers:PoisonedRTDETR", "options.data=data", "run.devices=2"]
    result = cli(
        "fit", *arguments("rtdetr", *settings, "train.batch_size=2", "train.steps=3"), cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout
    assert sum("skip" in row["kind"] for row in rows("run/events.jsonl")) == 1
    assert all(tensor.isfinite().all() for tensor in load_file("run/model.safetensors").values())


@pytest.mark.parametrize("devices", [1, 2])
def test_the_published_coco_result(devices, shared_data, tmp_path, monkeypatch):
    labels = Path(shutil.copy(shared_data / "coco-metrics/instances_val2014_100.json", tmp_path))
    for image in json.loads(labels.read_text())["images"]:
        Image.new("L", (image["width"], image["height"])).save(image["file_name"])
    results = shared_data / "coco-metrics/instances_val2014_fakebbox100_results.json"
    monkeypatch.setenv("REPLAYED_RESULTS", str(results))
    settings = [f"options.data={labels}", "options.val_split=val", "eval.batch_size=7"]
    settings += ["trainer=detection_trainers:Replay", f"run.devices={devices}"]
    metrics = trainer_for(*arguments("fcos", *settings)).evaluate()
    scores = [metrics[f"val/{name}"] for name in ("map", "map50", "map75")]
    assert scores == pytest.approx([0.504581, 0.696973, 0.572982], abs=1e-6)
    assert len(rows("run/detections.json")[0]) == len(json.loads(results.read_text()))


@pytest.mark.parametrize("model", MODELS)
def test_a_copied_weights_file_predicts_and_exports_what_eval_saw(model, tmp_path):
    pytest.importorskip("onnxruntime")
    from robusttrain.vision.deploy.exporting import export_onnx

    scenes = [
        *SCENES,
        Scene("tall", [(0, 10, 20, 40, 70)], (50, 90)),
        Scene("flat", [], (300, 140)),
    ]
    for split in ("train", "val"):
        write_set(tmp_path / "data", "coco", scenes, split=split)
    settings = ["options.data=data", "run.devices=1", "train.batch_size=5", "train.steps=5"]
    trainer_for(*arguments(model, *settings)).fit()
    (scored,) = rows("run/detections.json")
    weights = shutil.copy("run/model.safetensors", "alone.safetensors")
    for folder in ("run", "data", "tiny"):
        shutil.rmtree(folder, ignore_errors=True)

    predictor = Predictor.load(weights, device="cpu")
    for image_id, scene in enumerate(scenes, 1):
        found = predictor(scene.picture(), threshold=0)
        expected = [row for row in scored if row["image_id"] == image_id]
        np.testing.assert_allclose(found.scores, [row["score"] for row in expected], atol=1e-5)
        for row in expected[:3]:
            left, top, width, height = row["bbox"]
            same_class = found.xyxy[found.labels == row["category_id"] - 1]
            assert abs(same_class - [left, top, left + width, top + height]).max(1).min() < 0.01
    assert len(scored) > 10
    pictures = [np.array(scene.picture()) for scene in (scenes[0], scenes[3])]
    assert export_onnx(predictor, pictures, tmp_path / "model.onnx", {}).fallback is None


@pytest.mark.parametrize("model", ["fcos", "yolo"])
def test_the_demo_is_learnt_offline(model, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = [
        "options.pretrained=true",
        "run.devices=1",
        "train.steps=120",
        "eval.every_steps=120",
    ]
    trainer = trainer_for(*arguments(model, *settings))
    assert trainer.fit()["val/map50"] > 0.5
    assert trainer.data.path == demo_folder()
