"""What a release stored opens in every later one. Never make `format-1` again: add another."""

import json
import shutil
from pathlib import Path

import torch
from harness import PYTHON

from robusttrain.checkpoint.weights import read_weights

STORED = Path(__file__).with_name("format-1")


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
