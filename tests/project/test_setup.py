"""scripts/setup.sh, with stand-ins for nvidia-smi, pip and the torch that pip installs."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses shell scripts as stand-ins")

SETUP = Path(__file__).parents[2] / "scripts/setup.sh"
AMPERE = "580.65.06, 8.6, GPU-1, RTX 3090"
PASCAL = "580.65.06, 6.1, GPU-1, GTX 1080"
CU126 = "--index-url https://download.pytorch.org/whl/cu126"
PIP = """
import importlib.util, json, os, pathlib, re, shutil, sys, sysconfig
words = " ".join(word for word in sys.argv[2:] if word[:4] not in ("--qu", "--di"))
with open(os.environ["PIP_CALLS"], "a") as file:
    file.write(json.dumps(words) + "\\n")
asked = re.search(r"torch==(\\S+\\+\\w+)", words)
if asked and "--index-url" in words and os.environ.get("INDEX_IS_DOWN"):
    sys.exit(1)
if "--index-url" in words or not importlib.util.find_spec("torch"):
    site = pathlib.Path(sysconfig.get_path("purelib"))
    version = asked[1] if asked else "2.14.1+cu130"
    (site / "torch.py").write_text(f"__version__ = {version!r}" + os.environ["TORCH_SOURCE"])
    (site / "torchvision.py").touch()
    (site / "torch.dist-info").mkdir(exist_ok=True)
    (site / "torch.dist-info/METADATA").write_text(f"Name: torch\\nVersion: {version}\\n")
"""
TORCH = """
import os
from types import SimpleNamespace as Names
build = __version__.split("+")[1]
version = Names(hip=None, cuda=None if build == "cpu" else f"{build[2:4]}.{build[4:]}")
cuda = Names(
    is_available=lambda: True,
    init=lambda: None,
    device_count=lambda: 1,
    get_device_name=lambda _: "Card",
    get_device_capability=lambda _: tuple(map(int, os.environ["CARD"].split(",")[1].split("."))),
    get_arch_list=lambda: ["sm_80", "sm_120" if build >= "cu128" else "sm_60"],
)
"""


class Host:
    def __init__(self, folder):
        self.folder, self.calls = folder, folder / "calls"
        (folder / "pip.py").write_text(PIP)
        (folder / "nvidia-smi").write_text('#!/bin/sh\necho "$CARD"\n')
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "libnvidia-ml.so.1").touch()  # hides a real one
        self.environment = {
            "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(folder),
            "PYTHONPATH": str(folder),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PIP_CALLS": str(self.calls),
            "TORCH_SOURCE": TORCH,
            "VENV": "env",
        }

    def make(self, name, torch=None):
        venv.create(self.folder / name, symlinks=True)
        python = self.folder / name / "bin/python"
        if torch:
            install = [python, "-m", "pip", "install", f"torch=={torch}"]
            subprocess.run(install, env=self.environment, check=True)
        return str(python)

    def setup(self, card="", status=0, **settings):
        """What it printed, and what it asked of pip."""
        self.calls.write_text("")
        done = subprocess.run(
            ["bash", "-euc", f"source {SETUP}; echo active in $VIRTUAL_ENV"],
            cwd=self.folder,
            env={**self.environment, "CARD": card, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        assert (f"active in {self.folder}/env" in done.stdout) == (status == 0)
        return done.stdout, list(map(json.loads, self.calls.read_text().splitlines()))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_without_a_gpu_it_installs_the_pins_and_the_project_once(host):
    host.make("env")
    settings = {"PINS": "torch==2.14.1 numpy==2.2", "EXTRAS": "[dev]"}
    output, calls = host.setup(**settings)
    assert calls == ["torch==2.14.1 numpy==2.2 --editable .[dev]"]
    assert "GPU" not in output
    assert host.setup(**settings)[1] == []


@pytest.mark.parametrize(
    ("card", "index", "reason"),
    [
        (AMPERE, None, "default build of torch: it fits"),
        (PASCAL, "cu126", "has no kernels for GTX 1080 (compute capability 6.1)"),
        ("570.133.07, 12.0, GPU-1, RTX 5090", "cu128", "needs driver 580"),
        ("515.65.01, 8.0, GPU-1, A100", "cu118", "needs driver 580"),
    ],
)
def test_a_new_environment_gets_the_build_that_fits(host, card, index, reason):
    host.make("env")
    output, calls = host.setup(card)
    assert reason in output
    assert "can use 1 x" in output
    assert [call.rpartition("/")[2] for call in calls] == [index] * bool(index) + ["--editable ."]


@pytest.mark.parametrize("torch", ["2.14.1+cu130", "2.13.0+cpu"])
def test_a_torch_that_does_not_fit_is_replaced_once(host, torch):
    host.make("env", torch)
    host.setup()  # as on a cluster's login node
    output, calls = host.setup(PASCAL, INDEX_IS_DOWN="1")
    assert CU126 in output
    assert "can use" not in output

    output, calls = host.setup(PASCAL)
    assert calls[0].startswith("--force-reinstall torch==")
    assert calls[0].endswith(CU126)
    assert "+cu126 can use 1 x GTX 1080" in output
    assert host.setup(PASCAL)[1] == []


def test_a_torch_that_works_is_kept(host):
    host.make("env", "2.6.0+cu124")
    assert host.setup(AMPERE)[1] == ["--editable ."]


def test_from_wheels_it_borrows_torch_and_never_replaces_it(host):
    python = host.make("parent", "2.11.0+cu130")
    before = set((host.folder / "parent").rglob("*"))
    (host.folder / "wheels").mkdir()
    (host.folder / "wheels/timm-1-py3-none-any.whl").touch()
    output, calls = host.setup(PASCAL, PYTHON=python, WHEELS="wheels", PINS="torch==2.14.1")

    offline = f"--no-index --find-links {host.folder}/wheels"
    assert calls == [f"{offline} torch==2.11.0+cu130 --editable ."]
    assert CU126 in output
    assert not list((host.folder / "env").rglob("torch*"))
    assert set((host.folder / "parent").rglob("*")) == before


def test_wheels_that_cannot_work_are_explained(host):
    settings = {"PYTHON": host.make("parent"), "WHEELS": "."}
    assert "holds no wheels" in host.setup(**settings, status=2)[0]
    (host.folder / "timm-1-py3-none-any.whl").touch()
    assert "Name a Python that has torch" in host.setup(**settings, status=1)[0]
    assert not (host.folder / "env").exists()
