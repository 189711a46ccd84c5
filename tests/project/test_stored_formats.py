"""What a release stored opens in every later one. Never make a fixture again: add another."""

import importlib
import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from harness import PYTHON, assert_close
from safetensors import safe_open
from safetensors.torch import load_file

from robusttrain.checkpoint.weights import read_weights
from robusttrain.vision import Boxes, Predictor

STORED = Path(__file__).with_name("format-1")
RELEASE = Path(__file__).with_name("release-0.1")
CLASSES = {"masks": ["0", "100", "200"], "boxes": ["apple", "pear"]}


def unpack(name, folder):
    shutil.copytree(RELEASE / name, folder, dirs_exist_ok=True)
    for packed in list(folder.rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()


def header_of(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return json.loads(file.metadata()["robusttrain"])


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_holds(actual, expected):
    """A later version may store more keys."""
    if not isinstance(expected, dict):
        assert actual == expected
        return
    assert expected.keys() <= actual.keys()
    for key, value in expected.items():
        assert_holds(actual[key], value)


def test_a_stopped_run_of_format_1_resumes_to_todays_result(space, clean):
    shutil.copytree(STORED, space.run)
    (space.folder / "spent-SIGTERM@step:4:0-4").touch()
    assert read_weights(space.run / "best.safetensors").step == 3
    assert "stopped" in space.launch([*PYTHON, "status", "run"]).finish()
    assert "Resuming from step 5" in space.launch([*PYTHON, "fit", "run"]).finish()
    space.assert_same_as(clean, tolerance=1e-9)


def test_what_a_later_release_stored_is_refused_and_left_alone(space):
    shutil.copytree(STORED, space.run)
    (checkpoint,) = space.run.glob("checkpoints/*")
    torch.save({"version": 2}, checkpoint)
    assert "newer robusttrain" in space.launch([*PYTHON, "fit", "run"]).finish(2)
    (space.run / "run.json").write_text(json.dumps({"version": 2}))
    assert "newer robusttrain" in space.launch([*PYTHON, "fit", "run"]).finish(2)
    assert checkpoint.exists()


def test_checkpoints_and_run_json_keep_their_keys(clean):
    old, new = (torch.load(max(run.glob("checkpoints/*.pt"))) for run in (STORED, clean.run))
    assert old.keys() <= new.keys()
    for part in ("progress", "average"):
        assert old[part].keys() <= new[part].keys()
    old, new = (json.loads((run / "run.json").read_text()) for run in (STORED, clean.run))
    assert_holds(new["first_start"], old["first_start"])
    assert old["experiment"].keys() <= new["experiment"].keys()


def test_tasks_that_a_checkpoint_names_as_pending_run_after_the_resume(space):
    shutil.copytree(STORED, space.run)
    for file in (space.run / "config.yaml", space.run / "run.json"):
        file.write_text(file.read_text().replace("SIGTERM@step:4:0", "sleep0@hook:5"))
    (checkpoint,) = space.run.glob("checkpoints/*")
    stored = torch.load(checkpoint)
    stored["progress"]["owed"] = ["hook", "evaluate", "log", "save"]
    torch.save(stored, checkpoint)
    assert "Resuming from step 5" in space.launch([*PYTHON, "fit", "run"]).finish()
    assert (space.folder / "spent-sleep0@hook:5-5").exists(), "the hook did not run"
    assert "val/accuracy" in [row for row in space.rows() if row["step"] == 5][-1]


def test_the_stored_state_of_each_rank_resumes_to_the_stored_result(space):
    stored = Path(__file__).with_name("state-1")
    shutil.copytree(stored / "run", space.run)
    (space.folder / "spent-SIGTERM@hook:6:0-6").touch()
    assert "Resuming from step 6" in space.launch([*PYTHON, "fit", "run"]).finish()
    assert_close(space.weights(), load_file(stored / "undisturbed.safetensors"), 1e-7)
    assert not space.events("warning")


@pytest.mark.parametrize(
    ("name", "step", "spent"), [("sampler", 8, "hook:8:0-8"), ("sequences", 6, "step:5:0-5")]
)
def test_a_stored_order_and_its_states_resume_to_the_stored_result(space, name, step, spent):
    stored = Path(__file__).with_name("everyday-1")
    shutil.copytree(stored / name, space.run)
    (space.folder / f"spent-SIGTERM@{spent}").touch()
    output = space.launch([*PYTHON, "fit", "run", "run.devices=1"]).finish()
    assert f"Resuming from step {step}" in output
    assert_close(space.weights(), load_file(stored / f"{name}.safetensors"), 1e-7)
    assert not space.events("changed") + space.events("fallback")


def test_one_on_save_state_for_all_ranks_reaches_each_of_them(space):
    shutil.copytree(STORED, space.run)
    (space.folder / "spent-SIGTERM@step:4:0-4").touch()
    (checkpoint,) = space.run.glob("checkpoints/*")
    extra = {"calls": [5], "mean": {"__numpy__": torch.ones(2)}}
    torch.save(torch.load(checkpoint) | {"extra": extra}, checkpoint)
    space.write(
        "mine.py",
        "import subjects\nclass Faulty(subjects.Faulty):\n"
        "    def on_load_state(self, state):\n        print(f'{self.rank} got {state}')\n",
    )
    output = space.launch([*PYTHON, "fit", "run", "trainer=mine:Faulty"]).finish()
    for rank in (0, 1):
        assert f"{rank} got {{'calls': [5], 'mean': array([1., 1.]" in output
    assert not space.events("fallback")


@pytest.mark.parametrize("model", ["deeplab", "fcos", "retinanet", "faster_rcnn", "rtdetr"])
def test_the_weights_of_each_recipe_load_and_predict(tmp_path, monkeypatch, model):
    monkeypatch.chdir(RELEASE / "data")
    unpack(f"{model}/finished", tmp_path)
    header = header_of(tmp_path)
    predictor = Predictor.load(tmp_path / "model.safetensors", device="cpu")
    assert predictor.classes == CLASSES[header["options"]["data"]]
    assert_close(predictor.model.state_dict(), load_file(tmp_path / "model.safetensors"), 0)
    result = predictor("boxes/0.png", threshold=0)
    assert result.shape == (64, 64) if model == "deeplab" else isinstance(result, Boxes)
    # The name in the header is what a config, or `--trainer`, must still find.
    module, name = header["trainer"].split(":")
    recipe = getattr(importlib.import_module(module), name)
    assert f"{recipe.__module__}:{recipe.__qualname__}" == header["trainer"]
    assert recipe({"options": header["options"]}).options.data == header["options"]["data"]


def test_stored_yolo_weights_give_the_stored_boxes():
    stored = Path(__file__).with_name("yolo-1")
    predictor = Predictor.load(stored / "model.safetensors", device="cpu")
    found = predictor(stored / "image.png", threshold=0)[:3]
    expected = json.loads((stored / "boxes.json").read_text())
    assert_close({name: values.tolist() for name, values in vars(found).items()}, expected, 1e-3)


@pytest.mark.parametrize(("model", "step"), [("deeplab", 4), ("fcos", 3)])
def test_a_stopped_recipe_run_resumes_with_its_split_and_classes(space, model, step):
    unpack("data", space.folder)
    unpack(model, space.folder)
    assert f"Resuming from step {step}" in space.launch([*PYTHON, "fit", "run"]).finish()
    finished = space.folder / "finished"
    evaluation = json.loads((space.run / "evaluation.json").read_text())
    assert {Path(example["name"]).stem for example in evaluation["examples"]} == {"1", "8"}
    for key in ("version", "trainer", "options", "description", "step"):
        assert_holds(header_of(space.run)[key], header_of(finished)[key])
    # The stored result is in float32, from another CPU.
    assert_close(space.weights(), load_file(finished / "model.safetensors"), 1e-4)
    for row, expected in zip(space.rows(), rows_of(finished), strict=True):
        assert row.keys() >= expected.keys()
        assert row["train/loss"] == pytest.approx(expected["train/loss"], abs=1e-4)


def test_a_stopped_run_keeps_its_micro_batch_planned_skip_and_replaced_sample(space):
    unpack("remedies", space.folder)
    # No fault happens again, so only what the run remembers can give the stored result.
    for fault in json.loads((space.run / "run.json").read_text())["experiment"]["options.faults"]:
        (space.folder / f"spent-{fault}-{fault.split(':')[1]}").touch()
    output = space.launch([*PYTHON, "fit", "run"]).finish()
    assert "Resuming from step 5" in output
    assert "Keeping train.micro_batch_size=2" in output
    assert [row["step"] for row in space.rows() if row.get("skipped")] == [6]
    assert (len(space.events("restart")), len(space.events("sample_stalled"))) == (3, 2)
    finished = space.folder / "finished"
    assert_close(space.weights(), load_file(finished / "model.safetensors"), 1e-9)
    assert_close(space.rows(), rows_of(finished), 1e-9)


@pytest.mark.parametrize("task", ["boxes", "masks"])
def test_a_run_keeps_the_reading_of_its_folder_and_a_new_run_gets_todays(space, task):
    shutil.copytree(Path(__file__).with_name("reading-1") / task, space.folder, dirs_exist_ok=True)
    finished = space.folder / "finished"
    output = space.launch([*PYTHON, "fit", "run"]).finish()
    assert "Resuming from step 3" in output and "keeps its rules" in output
    assert "data (its labels or samples) has changed" not in output
    assert_close(space.weights(), load_file(finished / "model.safetensors"), 1e-5)
    scores = {key: value for key, value in rows_of(finished)[-1].items() if "val/" in key}
    assert scores and {key: space.rows()[-1][key] for key in scores} == pytest.approx(scores, 1e-3)

    output = space.launch([*PYTHON, "fit", "run/config.yaml", "run.dir=new"]).finish()
    assert "8 images for training and 2 for validation, split by the folders' names" in output
    assert json.loads((space.folder / "new/run.json").read_text())["reading_rules"] == 2
