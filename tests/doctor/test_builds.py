"""Finding the cards without torch, and choosing the build of torch that fits them."""

import shutil
import subprocess
import sys
import time
from importlib import metadata

import pytest
import torch

from robusttrain.doctor import builds, cards, quick
from robusttrain.doctor.builds import NoBuildFits, choose_build, has_kernels
from robusttrain.doctor.cards import Card, Machine, find_machine
from robusttrain.doctor.gpu import require_usable_gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses shell scripts as stand-ins")

TWO_CARDS = "echo '535.104.05, 6.1, GPU-aa11, GTX 1080'; echo '535.104.05, 8.6, GPU-bb22, RTX 3090'"
NVML = """
#include <string.h>
int nvmlInit_v2(void) { return INIT; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = COUNT; return 0; }
int nvmlSystemGetDriverVersion(char* text, int size) { strcpy(text, "470.256.02"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, void** card) { *card = &index; return 0; }
int nvmlDeviceGetName(void* card, char* text, int size) { strcpy(text, "Tesla V100"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void* card, int* a, int* b) { *a = 7; *b = 0; return 0; }
"""
FIND = """
import pathlib, sys
from robusttrain.doctor import cards
cards._DEVICE_FILES = pathlib.Path(sys.argv[1])
print(cards.find_machine())
"""


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cards, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(cards, "_has_nvml", lambda: False)

    def write(body):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


def machine(driver, *capabilities):
    return Machine(tuple(Card("Card", capability) for capability in capabilities), driver)


@pytest.mark.parametrize(
    ("found", "build"),
    [
        (machine("580.65.06", (8, 9)), "cu130"),
        (machine("610.10", (13, 0)), "cu130"),
        (machine("575.57", (9, 0)), "cu126"),
        (machine("525.60.13", (7, 5)), "cu126"),
        (machine("580.65.06", (7, 0)), "cu126"),
        (machine("580.65.06", (8, 6), (6, 1)), "cu126"),
        (machine("570.133", (12, 0)), "cu128"),
        (machine("520.61", (8, 0)), "cu118"),
        (machine("470.256", None), "cu118"),
    ],
    ids=str,
)
def test_the_newest_build_that_fits_is_chosen(found, build):
    assert choose_build(found).name == build


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (machine("440.33", (7, 0)), "Update the driver to 450"),
        (machine("470.256", (3, 5)), "for other builds"),
        (machine("580.65", (12, 0), (6, 1)), "CUDA_VISIBLE_DEVICES"),
        (machine("540.4", (8, 7)), "JetPack"),
    ],
    ids=str,
)
def test_where_no_build_fits_the_advice_says_what_to_change(found, advice):
    with pytest.raises(NoBuildFits, match=advice):
        choose_build(found)


def test_a_build_that_has_no_wheel_for_this_python_is_not_advised(monkeypatch):
    monkeypatch.setattr(builds.sys, "version_info", (3, 14, 0))
    with pytest.raises(NoBuildFits, match=r"needs Python 3\.13 or older"):
        choose_build(machine("470.256", (7, 0)))


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((8, 9), ["sm_80", "sm_86"], True),
        ((12, 1), ["sm_90", "sm_120"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((9, 0), ["sm_90a"], True),
        ((10, 3), ["sm_100f"], True),
        ((9, 4), ["gfx942"], True),
        ((8, 0), ["sm_75", "sm_86"], False),
        ((12, 0), ["sm_50", "sm_86", "sm_90"], False),
        ((10, 3), ["sm_100a"], False),
        ((12, 0), ["compute_100f"], False),
        ((6, 1), ["sm_75", "compute_120"], False),
    ],
)
def test_which_kernels_run_on_which_cards(capability, built_for, runs):
    assert has_kernels(capability, built_for) == runs


@pytest.mark.parametrize(
    ("setting", "names"),
    [("1", ["RTX 3090"]), ("GPU-aa", ["GTX 1080"]), ("0,7,1", ["GTX 1080"]), ("", []), ("-1", [])],
)
def test_only_the_visible_cards_count(nvidia_smi, monkeypatch, setting, names):
    nvidia_smi(TWO_CARDS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [card.name for card in find_machine().visible().cards] == names


def test_an_nvidia_smi_that_hangs_is_given_up(nvidia_smi, tmp_path):
    nvidia_smi("exec sleep 100")
    (tmp_path / "nvidia0").touch()
    started = time.monotonic()
    found = find_machine(seconds=0.2)
    assert time.monotonic() - started < 50
    assert (len(found.cards), "no answer" in found.trouble) == (1, True)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc for a stand-in NVML")
@pytest.mark.parametrize(
    ("init", "count", "files", "said"),
    [
        (0, 2, [], "2 x Tesla V100 (compute capability 7.0), driver 470.256.02"),
        (0, 0, ["nvidia0"], ""),
        (9, 0, ["nvidiactl"], ""),
        (18, 0, ["nvidia0"], "1 x NVIDIA GPU"),
    ],
    ids=["old driver", "a job without GPUs", "a library but no device", "version mismatch"],
)
def test_nvml_is_asked_when_nvidia_smi_fails(
    nvidia_smi, tmp_path, monkeypatch, init, count, files, said
):
    nvidia_smi("""echo 'Field "compute_cap" is not a valid field to query.'; exit 2""")
    gcc = ["gcc", "-w", "-shared", "-fPIC", f"-DINIT={init}", f"-DCOUNT={count}", "-xc", "-"]
    subprocess.run([*gcc, "-o", tmp_path / "libnvidia-ml.so.1"], input=NVML.encode(), check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    for name in files:
        (tmp_path / name).touch()
    found = subprocess.check_output([sys.executable, "-c", FIND, tmp_path], text=True)
    assert found.strip() == said


def test_a_cpu_build_warns_only_where_there_are_gpus_to_use(nvidia_smi, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    warnings = []
    nvidia_smi("echo 'No devices were found'; exit 6")
    require_usable_gpus(warnings.append)
    assert warnings == []

    nvidia_smi(TWO_CARDS)
    require_usable_gpus(warnings.append)
    (warning,) = warnings
    assert "THIS RUNS ON THE CPU" in warning
    assert f"{sys.executable} -m pip install torch==" in warning
    assert "--index-url https://download.pytorch.org/whl/cu126\n" in warning

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    require_usable_gpus(warnings.append)
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("python", "version", "named"),
    [("3.10.4", "2.6.0", None), ("3.10.4", "2.100.0+cu140", "torch"), ("3.99.0", "2.9", "Python")],
)
def test_only_a_newer_version_gets_a_notice(monkeypatch, python, version, named):
    monkeypatch.setattr(sys, "version", f"{python} (main)")
    monkeypatch.setattr(metadata, "version", lambda _: version)
    notice = quick.version_notice()
    assert (notice and notice.split(": ")[1].split()[0]) == named
