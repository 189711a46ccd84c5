"""The temporal recipe from end to end: real ranks, a kill, what it learns, and its deployment."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import PYTHON, Workspace, assert_close
from once import made_once

from robusttrain import ConfigError, load_config
from robusttrain.recipes.temporal import Temporal
from robusttrain.vision import Predictor
from robusttrain.vision.datasets.boxes.demo_clips import write_clips

QUIET = ["data.workers=0", "log.tensorboard=false", "train.precision=fp32", "run.dir=run"]
QUIET += ["options.image_size=96"]
# Adam would blow up the rounding errors of gradients that are nearly zero.
SHORT = ["train.steps=12", "train.batch_size=4", "optim.name=sgd", "log.every_steps=1"]
SHORT += ["log.report=false", "options.augment.color=0.5", "data.shuffle=false"]
SHORT += ["optim.lr=0.0002"]  # or the first steps would lower all scores, and empty the memory


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    def write(folder):
        write_clips(folder / "few", {"train": 4, "val": 2})
        write_clips(folder / "many", {"train": 20, "val": 5})

    return made_once(tmp_path_factory, "clips", write)[0]


def fit(space, data, *settings, trainer="Watched"):
    shutil.copy(Path(__file__).with_name("clip_trainers.py"), space.folder)
    own = [f"trainer=clip_trainers:{trainer}", f"options.data={data}", *QUIET, *settings]
    return space.launch([*PYTHON, "fit", "temporal", *own]).finish()


def shared(tmp_path_factory, name, *arguments):
    def train(folder):
        with contextlib.closing(Workspace(folder)) as space:
            fit(space, *arguments)

    return Workspace(made_once(tmp_path_factory, f"temporal-{name}", train)[0])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, clips):
    return shared(tmp_path_factory, "two", clips / "few", *SHORT, "run.devices=2")


def seen(space, rank):
    lines = (space.folder / f"seen-{rank}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_ranks_with_different_loss_keys_compute_the_update_of_one(two_ranks, clips, space):
    keys = [
        (a["keys"], b["keys"]) for a, b in zip(*(seen(two_ranks, r) for r in (0, 1)), strict=True)
    ]
    empty, full = ["class", "proposal_class"], ["box", "class", "proposal_box", "proposal_class"]
    assert (empty, full) in keys or (full, empty) in keys
    assert (empty, empty) in keys
    assert (full, full) in keys

    fit(space, clips / "few", *SHORT, "run.devices=1")
    space.assert_same_as(two_ranks, 1e-4)
    assert_close(space.weights(), two_ranks.weights(), 1e-6)


def test_the_memory_survives_a_kill(two_ranks, clips, space):
    fit(space, clips / "few", *SHORT, "run.devices=2", trainer="Killed")
    assert space.events("restart")
    assert seen(space, 1)[9] == {**seen(two_ranks, 1)[9], "step": 9, "remembered": True}
    space.assert_same_as(two_ranks)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, clips):
    settings = ["train.steps=250", "optim.lr=0.008", "run.devices=1"]
    return shared(tmp_path_factory, "learnt", clips / "many", *settings)


@pytest.mark.slow
def test_memory_beats_none_on_hidden_objects(learnt, clips, space):
    # The baseline goes on from the same weights. That is quick, and only helps it.
    settings = [f"train.init_from={learnt.run}", "train.steps=32", "optim.lr=0.001"]
    fit(space, clips / "many", *settings, "options.memory=false", "run.devices=1")
    with_memory, alone = learnt.rows()[-1], space.rows()[-1]
    assert alone["val/map50"] > 0.5  # it has learnt what can be seen
    assert with_memory["val/map50_hidden"] > alone["val/map50_hidden"] + 0.08
    assert (learnt.run / "report.html").read_text("utf-8").count("<img") == 24


def test_predict_follows_each_clip_as_evaluation_does(learnt, clips, cli, tmp_path):
    labels = json.loads((clips / "many/val.json").read_text())
    ids = {}
    for image in labels["images"]:
        _, clip, frame = image["file_name"].removesuffix(".png").split("/")
        if clip in ("000", "001"):
            name = f"clip{clip}_{int(frame)}.png"  # in the alphabet, 10 comes before 2
            (tmp_path / "frames").mkdir(exist_ok=True)
            shutil.copy(clips / "many" / image["file_name"], tmp_path / "frames" / name)
            ids[name] = image["id"]
    done = cli("predict", learnt.run / "model.safetensors", "frames", "--threshold", 0)
    assert (done.returncode, "follows 2 clips" in done.stdout) == (0, True), done.stdout

    scored = json.loads((learnt.run / "detections.json").read_text())
    images = json.loads((tmp_path / "predictions/predictions.json").read_text())["images"]
    assert len(images) == len(ids)
    for image in images:
        wanted = [row["score"] for row in scored if row["image_id"] == ids[image["file"]]]
        np.testing.assert_allclose([box["score"] for box in image["boxes"]], wanted, atol=1e-3)


def test_what_would_lose_the_memory_is_refused(two_ranks):
    predictor = Predictor.load(two_ranks.run, device="cpu")
    with pytest.raises(ConfigError, match="robusttrain predict"):
        predictor.exported()
    with pytest.raises(ConfigError, match="Leave out the tile"):
        predictor(np.zeros((96, 96, 3), np.uint8), tile=64)


@pytest.mark.parametrize(
    ("setting", "said"), [("width=40", "multiple of 16"), ("pretrained=a.pth", "options.backbone")]
)
def test_wrong_options_name_the_fix(clips, setting, said):
    config = load_config("temporal", [f"options.data={clips / 'few'}", f"options.{setting}"])
    with pytest.raises(ConfigError, match=said):
        Temporal(config).build_model()


def test_the_template_trains(clips, cli, tmp_path):
    assert cli("init", ".", "--template", "temporal").returncode == 0
    assert "robusttrain export" not in (tmp_path / "README.md").read_text()
    done = cli("fit", "config.yaml", f"options.data={clips / 'few'}", "train.steps=2", *QUIET)
    assert (done.returncode, "map_hidden" in done.stdout) == (0, True), done.stdout
