"""docs/examples.md runs as it stands."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from harness import PYTHON
from report.tracked import QUIET

PAGE = (Path(__file__).parents[2] / "docs/examples.md").read_text("utf-8")
TRAINERS = set(re.findall(r"^class (\w+)\(Classifier\)", PAGE, re.M))


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def write_project(space):
    space.write("project.py", "\n\n".join(blocks("python")))
    for text in blocks("yaml"):
        space.write(text.split()[1], text)


@pytest.mark.parametrize("name", sorted(TRAINERS - {"ThreeSets"}))  # the commands train that one
def test_each_trainer_trains(space, name):
    write_project(space)
    command = [*PYTHON, "fit", "project.yaml", f"trainer=project:{name}", "run.dir=run"]
    space.launch([*command, "log.report=false", "log.tensorboard=false"]).finish()
    last = space.rows()[-1]
    assert last["step"] == (5 if name == "Budgeted" else 10)
    assert 0 < last["val/loss"] < 3


def test_each_command_works(space):
    write_project(space)
    theirs = {"module.body.weight": torch.ones(8, 4), "module.body.bias": torch.ones(8)}
    torch.save({"epoch": 9, "state_dict": theirs}, space.folder / "theirs.pth")
    commands = [shlex.split(line, comments=True) for line in blocks("sh")[0].splitlines()]
    outputs = [space.launch([*PYTHON, *words[1:]], env=QUIET).finish() for words in commands]
    assert "val/noisy/loss" in outputs[2]
    assert "test/loss" in outputs[3]
    assert "Finished at step 20" in outputs[4]
    assert "Loaded 2 of 4 tensors" in outputs[5]
    assert len(list(space.folder.glob("runs/*"))) == 4
