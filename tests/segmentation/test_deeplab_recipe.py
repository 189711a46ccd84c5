"""The recipe from a folder to predictions."""

import json
import shutil

import numpy as np
import pytest
import torch
from mask_sets import COLORS, write_set
from PIL import Image
from safetensors.torch import load_file

from robusttrain import ConfigError, DataError, load_config
from robusttrain.recipes.deeplab import DeepLab
from robusttrain.vision import Predictor

TINY = [
    "options.backbone=test_resnet",
    "options.pretrained=false",
    "options.image_size=32",
    "train.batch_size=4",
    "run.devices=1",
    "data.workers=0",
    "log.report=false",
]


def trainer(*overrides, config="configs/deeplab.yaml"):
    return DeepLab(load_config(config, [*TINY, *overrides]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Colour masks, and validation images of several sizes, one of them long enough for tiles."""
    root = tmp_path_factory.mktemp("scenes")
    write_set(root / "train", seeds=range(12), encode=lambda mask, _: COLORS[mask])
    for seed, height, width in ((20, 48, 64), (21, 75, 53), (22, 40, 130)):
        size = {"height": height, "width": width}
        write_set(root / "val", seeds=[seed], encode=lambda mask, _: COLORS[mask], **size)
    return root


@pytest.mark.parametrize("resize", ["true", "false"])
def test_predict_reproduces_the_score_from_the_weights_alone(folder, tmp_path, resize):
    run = tmp_path / "run"
    overrides = [f"options.data={folder}", f"run.dir={run}", f"options.resize={resize}"]
    metrics = trainer(*overrides, "train.steps=40", "eval.every_steps=40").fit()
    assert metrics["val/miou"] > 0.6
    predictor = Predictor.load(shutil.copy(run / "model.safetensors", tmp_path), device="cpu")
    predicted, truth = [], []
    for path in sorted((folder / "val/images").iterdir()):
        predicted.append(COLORS[predictor(path)].reshape(-1, 3))
        truth.append(np.asarray(Image.open(folder / "val/masks" / path.name)).reshape(-1, 3))
    ious = []
    for color in COLORS:
        a, b = ((np.concatenate(pixels) == color).all(axis=1) for pixels in (predicted, truth))
        ious.append((a & b).sum() / (a | b).sum())
    assert metrics["val/miou"] == pytest.approx(np.mean(ious), abs=1e-9)
    assert metrics["val/iou/#FEDD3A"] == pytest.approx(ious[2], abs=1e-9)
    details = json.loads((run / "evaluation.json").read_text())
    assert np.sum(details["confusion"]) == sum(map(len, truth))
    assert len(details["examples"]) == 3


def test_two_ranks_make_the_update_of_one(folder, tmp_path, cli):
    overrides = [f"options.data={folder}", "train.steps=2", "optim.name=sgd", "optim.lr=0.1"]
    overrides += ["options.class_weights=balanced", "options.loss=focal+dice"]
    overrides += ["train.precision=fp32"]
    trainer(*overrides, f"run.dir={tmp_path / 'one'}").fit()
    two = [*TINY, *overrides, f"run.dir={tmp_path / 'two'}", "run.devices=2"]
    result = cli("fit", "configs/deeplab.yaml", *two, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("read as colours") == 1
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-4)


def test_the_demo_is_learnt_without_a_download(tmp_path):
    overrides = ["options.pretrained=true", "options.image_size=auto", "train.steps=60"]
    metrics = trainer(*overrides, "eval.every_steps=60", f"run.dir={tmp_path / 'run'}").fit()
    assert metrics["val/miou"] > 0.5
    assert "val/iou/triangle" in metrics


def test_weights_that_cannot_be_fetched_stop_the_run(folder, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    overrides = [*TINY, f"options.data={folder}", "options.pretrained=true"]
    result = cli("fit", "configs/deeplab.yaml", *overrides, cwd=tmp_path)
    assert result.returncode == 2
    assert "options.pretrained=false" in result.stdout
    assert "Traceback" not in result.stdout


def test_a_folder_of_validation_images_is_scored_but_not_trained_on(tmp_path):
    write_set(tmp_path / "data/val")
    overrides = [f"options.data={tmp_path / 'data'}"]
    assert "val/miou" in trainer(*overrides, f"run.dir={tmp_path / 'scored'}").evaluate()
    with pytest.raises(DataError, match="training set is empty"):
        trainer(*overrides, f"run.dir={tmp_path / 'trained'}").fit()


def test_class_weights_must_match_the_classes(folder):
    with pytest.raises(ConfigError, match="a weight for each of the 3 classes"):
        trainer(f"options.data={folder}", "options.class_weights=[1,2]").build_dataset("train")


@pytest.mark.parametrize(
    ("name", "image", "mask", "classes"),
    [
        ("voc", "JPEGImages/{}.jpg", "SegmentationClass/{}.png", 21),
        ("cityscapes", "leftImg8bit/{}_leftImg8bit.png", "gtFine/{}_gtFine_labelTrainIds.png", 19),
    ],
)
def test_the_published_configs_train(tmp_path, name, image, mask, classes):
    data = write_set(tmp_path / "data", image, mask)
    overrides = [f"options.data={data}", "train.steps=1", f"run.dir={tmp_path / 'run'}"]
    recipe = trainer(*overrides, config=f"configs/deeplab_{name}.yaml")
    assert 0 <= recipe.fit()["val/miou"] <= 1
    assert len(load_file(tmp_path / "run/model.safetensors")["classifier.bias"]) == classes
