"""The benchmark still runs. Its figures are not tested: they belong to a quiet machine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_a_measure_gives_figures(tmp_path):
    flags = ["--only", "checkpoint", "--rounds", "1", "--json", tmp_path / "figures.json"]
    command = [sys.executable, "-m", "scripts.benchmark", *flags]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert json.loads((tmp_path / "figures.json").read_text())["checkpoint"]["pause / torch.save"]
