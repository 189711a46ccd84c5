"""The benchmark still runs. Its figures are not tested: they belong to a quiet machine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from warm import launching

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_a_measure_gives_figures(tmp_path):
    flags = ["--only", "checkpoint", "guards", "--ranks=1", "--quick", "--rounds=1"]
    flags += ["--json", tmp_path / "figures.json"]
    command = [sys.executable, "-m", "scripts.benchmark", *flags]
    with launching.warm():
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["checkpoint"]["pause / torch.save"]
    assert figures["guards"]["1 rank(s): state"]["samples"][0] > 0


def test_two_ranks_take_turns_on_simulated_gpus(gpus):
    flags = ["--only", "overhead", "--ranks=2", "--peers", "--rounds=2", "--json=figures.json"]
    gpus.launch([sys.executable, "-m", "scripts.benchmark", *flags]).finish()
    figures = json.loads((gpus.folder / "figures.json").read_text())["overhead"]
    assert list(figures) == ["2 rank(s): bare loop", "2 rank(s): robusttrain adds"]
    assert [len(figure["samples"]) for figure in figures.values()] == [2, 2]
