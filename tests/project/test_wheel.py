"""The built wheel carries the configs and the recipes, wherever it is used from."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from once import made_once

ROOT = Path(__file__).parents[2]
TINY = ["options.backbone=test_resnet", "options.image_size=32", "options.val_fraction=0.02"]
TINY += ["train.steps=2", "data.workers=0", "log.report=false"]
LOCATE = """
import importlib.util
from robusttrain.config.locate import find_config
print(importlib.util.find_spec("robusttrain.recipes.deeplab").origin, find_config("deeplab"))
"""


def install_wheel(folder):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"robusttrain"}
        wheel.extractall(folder)
    (folder / "bin").mkdir()
    (folder / "bin/locate").write_text(LOCATE)
    (folder / "bin/robusttrain").write_text((folder / "robusttrain/__main__.py").read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return made_once(tmp_path_factory, "site", install_wheel)[0]


def run(site, folder, script, *arguments):
    """A script leaves the working directory off the path, as the `robusttrain` command does."""
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, site / "bin" / script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("in_checkout", [False, True])
def test_the_demo_trains_from_the_wheel(site, tmp_path, in_checkout):
    folder = ROOT if in_checkout else tmp_path
    assert run(site, folder, "locate").count(str(site)) == 2
    fit = ["robusttrain", "fit", "configs/deeplab.yaml", f"run.dir={tmp_path / 'run'}"]
    run(site, folder, *fit, *TINY)
    assert (tmp_path / "run/model.safetensors").exists()
    run(site, folder, "robusttrain", "init", tmp_path / "mine", "--template", "detector")
