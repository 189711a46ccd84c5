"""docs/examples.md runs as it stands."""

import json
import re
import shlex
from pathlib import Path

import torch
from harness import PYTHON
from report.tracked import QUIET

PAGE = (Path(__file__).parents[2] / "docs/examples.md").read_text("utf-8")
FIT_ALL = """
import json, sys, project, robusttrain
quick = ["log.report=false", "log.tensorboard=false"]
runs = {n: robusttrain.load_config("project.yaml", [f"run.dir={n}", *quick]) for n in sys.argv[1:]}
metrics = {name: getattr(project, name)(config).fit() for name, config in runs.items()}
print(json.dumps(metrics), file=open("metrics.json", "w"), flush=True)
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def write_project(space):
    space.write("project.py", "\n\n".join(blocks("python")))
    for text in blocks("yaml"):
        space.write(text.split()[1], text)


def losses(metrics):
    return [value for name, value in metrics.items() if name.endswith("/loss")] or [0]


def test_each_trainer_trains(space):
    write_project(space)
    space.write("fit_all.py", FIT_ALL)
    names = re.findall(r"^class (\w+)\(Classifier\)", PAGE, re.M)
    output = space.launch([PYTHON[0], "fit_all.py", *names]).finish()
    metrics = json.loads((space.folder / "metrics.json").read_text())
    assert len(names) == 7
    assert all(0 < value < 3 for name in names for value in losses(metrics[name]))
    assert {"val/clean/loss", "val/noisy/loss"} <= metrics["ThreeSets"].keys()
    assert "the budget is spent" in output


def test_each_command_works(space):
    write_project(space)
    theirs = {"module.body.weight": torch.ones(8, 4), "module.body.bias": torch.ones(8)}
    torch.save({"epoch": 9, "state_dict": theirs}, space.folder / "theirs.pth")
    commands = [shlex.split(line, comments=True) for line in blocks("sh")[0].splitlines()]
    outputs = [space.launch([*PYTHON, *words[1:]], env=QUIET).finish() for words in commands]
    assert "test/loss" in outputs[3]
    assert "Finished at step 20" in outputs[4]
    assert "Loaded 2 of 4 tensors" in outputs[5]
    assert len(list(space.folder.glob("runs/*"))) == 4
