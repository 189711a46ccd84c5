"""The project that `init` writes, and the examples of docs/deploying.md, run as they stand."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robusttrain import load_config
from robusttrain.launch.job import import_trainer

MANUAL = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
THREE_LINES, WITH_ONNX, *_, SPOTS = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


def fit_here(config, *settings):
    loaded = load_config(config, [*settings, "data.workers=0", "run.devices=1"])
    return import_trainer(loaded)(loaded).fit()


def test_the_minimal_project_learns_and_deploys(command, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    assert command("init", "my project").status == 0
    monkeypatch.chdir(tmp_path / "my project")
    assert command("check", "config.yaml", "--samples", 20).status == 0
    assert fit_here("config.yaml", "run.dir=run", "train.steps=150")["val/accuracy"] > 0.9
    runpy.run_path("test_trainer.py")["test_a_few_steps_train_and_evaluate"](tmp_path)

    shapes = runpy.run_path("trainer.py")["Shapes"](range(9000, 9001), 32)
    image, label = shapes[0]
    Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save("shape.png")
    refused = command("predict", "run", "shape.png")
    assert (refused.status, "--trainer trainer:MyTrainer" in refused.text) == (2, True)
    assert command("predict", "run", "shape.png", "--trainer", "trainer:MyTrainer").status == 0
    (entry,) = json.loads(Path("predictions/predictions.json").read_text())["images"]
    assert entry["prediction"] == shapes.classes[label]
    assert command("export", "run", "--trainer", "trainer:MyTrainer").status == 0


@pytest.mark.parametrize("template", ["deeplab", "detector", "rtdetr", "yolo"])
def test_a_copied_recipe_is_the_projects_own_and_accepts_its_settings(template, command, tmp_path):
    assert command("init", ".", "--template", template).status == 0
    config = load_config("config.yaml")
    trainer = import_trainer(config)
    test = runpy.run_path("test_trainer.py")

    assert trainer.__module__ == "trainer"
    assert trainer(load_config("config.yaml", test["QUICK"])).options.pretrained is False
    if template == "deeplab":
        test["test_a_few_steps_train_and_evaluate"](tmp_path)


def test_init_replaces_nothing(command, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert command("init", ".").status == 0
    (tmp_path / "trainer.py").write_text("mine")
    assert command("init", ".").status == command("init", "README.md").status == 2
    assert (tmp_path / "README.md").read_text() == (tmp_path / "trainer.py").read_text() == "mine"


def test_the_manuals_python_and_onnx_examples_agree(segmenter, command, tmp_path):
    pytest.importorskip("onnxruntime")
    (tmp_path / "runs/cells").mkdir(parents=True)
    shutil.copy(segmenter.run / "best.safetensors", "runs/cells")
    Image.open(segmenter.data / "val/images/21.png").resize((131, 77)).save("cell.jpg")
    assert command("export", "runs/cells").status == 0
    names = {}
    exec(THREE_LINES + WITH_ONNX, names)

    assert len(np.unique(names["mask"])) == len(names["classes"]) == 3
    assert (names["onnx_mask"] == names["mask"]).mean() > 0.999


def test_the_manuals_own_trainer_serves_every_command(command, tmp_path):
    pytest.importorskip("onnxruntime")
    Path("spots.py").write_text(SPOTS)
    Path("spots.yaml").write_text("trainer: spots:SpotFinder")
    spot = np.zeros((48, 64), np.uint8)
    spot[16:32, 16:48] = 1
    Image.fromarray(50 + 150 * spot).save("cell.jpg")
    for line in re.findall(r"^robusttrain (.*spots.*)$", MANUAL, re.M):
        name, *arguments = shlex.split(line)
        if name == "fit":
            assert fit_here(*arguments)["val/accuracy"] > 0.99
        else:
            done = command(name, *arguments)
            assert done.status == 0, done.text

    np.testing.assert_array_equal(Image.open("predictions/masks/cell.png"), spot)
    assert Path("runs/spots/report.html").read_text("utf-8").count("<img") == 24
    assert Path("runs/spots/model.onnx").exists()
    assert Path("runs/spots/check.png").exists()
