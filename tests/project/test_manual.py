"""The manual's examples run as they stand, and its references hold."""

import dataclasses
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from harness import PYTHON, assert_close, torchrun
from safetensors.torch import load_file

from robusttrain.config.schema import Config
from robusttrain.rundir.folder import experiment

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page):
    return re.findall(r"```(?:python|yaml)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def test_the_subclassing_example_learns(space):
    for name, text in zip(["my.py", "my.yaml"], blocks("docs/subclassing.md"), strict=True):
        space.write(name, text)
    output = space.launch([sys.executable, "my.py"]).finish()
    assert float(re.search(r"'val/accuracy': ([\d.]+)", output)[1]) > 0.95


def test_the_ports_end_on_the_same_weights(space):
    names = ["parts.py", "plain.py", "module.py", "ported.py", "ported.yaml"]
    for name, text in zip(names, blocks("docs/porting.md"), strict=True):
        space.write(name, text)
    space.launch([*PYTHON, "fit", "ported.yaml"]).finish()
    ported = load_file(space.folder / "runs/ported/model.safetensors")
    originals = [[*torchrun(2), "plain.py"], [sys.executable, "module.py"]]
    for command in originals[: 1 + bool(importlib.util.find_spec("lightning"))]:
        space.launch(command, env={"GLOO_SOCKET_IFNAME": "lo"}).finish()
        assert_close(ported, dict(torch.load(space.folder / "before.pt")), 1e-6)
        (space.folder / "before.pt").unlink()


def test_the_config_page_has_every_key_and_marks_those_that_may_change():
    page = (ROOT / "docs/config.md").read_text("utf-8")
    cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.M))
    listed = {key: bool(mark) for key, mark in re.findall(r"`(\w+\.\w+)`( †)?", cells)}
    fixed = experiment(Config())
    keys = [
        f"{section.name}.{key.name}"
        for section in dataclasses.fields(Config)
        if section.init and dataclasses.is_dataclass(section.type)
        for key in dataclasses.fields(section.type)
    ]
    assert listed == {key: key not in fixed for key in keys}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
