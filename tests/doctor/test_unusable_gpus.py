"""On simulated GPUs: a torch that cannot use them, and the doctor's NCCL probe."""

import json
import sys

import pytest
from harness import PYTHON, torchrun

COMMAND = "+cu126 --index-url https://download.pytorch.org/whl/cu126\n"
OLD_DRIVER = {"SIM_OLD_DRIVER": "1"}, "needs NVIDIA driver 580"
PASCAL = {"SIM_CAPABILITY": "61"}, "(compute capability 6.1): it has kernels only for"
FIT = ["fit", "config.yaml"]
FROM_PYTHON = """
import robusttrain, subjects
try:
    subjects.Faulty(robusttrain.load_config("config.yaml", ["run.devices=1"])).fit()
except robusttrain.TrainingFailed as error:
    raise SystemExit(str(error))
"""


@pytest.fixture
def cuda_13(gpus):
    import torch

    if not torch.version.cuda.startswith("13."):
        pytest.skip("older builds fit the simulated old driver and card")
    return gpus


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ([*PYTHON, *FIT], OLD_DRIVER),
        ([*PYTHON, "eval", "config.yaml"], PASCAL),
        ([sys.executable, "-c", FROM_PYTHON], PASCAL),
        ([*torchrun(2), "-m", "robusttrain", *FIT], OLD_DRIVER),
        ([*PYTHON, "predict", "model.safetensors", "image.png"], OLD_DRIVER),
        ([*PYTHON, "doctor", "--timeout=200"], PASCAL),
    ],
    ids=["fit", "eval", "python", "torchrun", "predict", "doctor"],
)
def test_one_message_gives_the_command(cuda_13, command, fault):
    settings, cause = fault
    cuda_13.write("model.safetensors", "")
    cuda_13.write("image.png", "")
    output = cuda_13.launch(command, env=settings).finish(1)
    assert cause in " ".join(output.split())
    assert output.count(COMMAND) == 1
    assert 'CUDA_VISIBLE_DEVICES=""' in output
    if "torch.distributed.run" in command:  # torchrun adds a warning and a traceback of its own
        assert "[rank" not in output and "robusttrain/engine" not in output
    else:
        assert "Traceback" not in output and "Warning" not in output
    assert cuda_13.saved_steps() == []


def nccl_result(gpus, *flags, status):
    output = gpus.launch([*PYTHON, "doctor", "--json", *flags]).finish(status)
    return next(row for row in json.loads(output)["results"] if row["topic"] == "nccl")


def test_the_nccl_probe_passes_on_two_gpus(gpus):
    result = nccl_result(gpus, "--timeout=200", status=0)
    assert result["finding"].startswith("An all-reduce over 2 ranks gave the right values")


@pytest.mark.slow
def test_the_default_time_is_enough_to_find_the_cure_for_a_connect_hang(gpus):
    gpus.environment["SIM_INIT_HANG"] = "1"
    result = nccl_result(gpus, status=1)
    assert "was still in an all-reduce" in result["finding"]
    assert result["fix"].startswith("It works with: export NCCL_P2P_DISABLE=1\n")
