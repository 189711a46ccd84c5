"""The doctor, with real probe processes. A sitecustomize module breaks torch inside them."""

import json
import os
import resource
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from robusttrain.doctor import nccl, quick
from robusttrain.doctor.examine import all_reduce_result, examine
from robusttrain.doctor.gpu import kernel_problem, wrong_result
from robusttrain.doctor.running import Probe
from robusttrain.watch.resources import MemoryState

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux limits and signals")

BROKEN_LINK = """
import os, time, torch.distributed as dist
working = dist.all_reduce
def all_reduce(values):
    if os.environ.get("NCCL_P2P_DISABLE") == "1" or values.numel() < 2**22:
        return working(values)
    {fault}
dist.all_reduce = all_reduce
"""


@pytest.fixture
def inject(tmp_path, monkeypatch):
    def write(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return write


def probes_alive(marker):
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_probe = "robusttrain.doctor.probe" in (process.info["cmdline"] or [])
        if is_probe and (process.info["environ"] or {}).get("PYTHONPATH", "").startswith(marker):
            found.append(process)
    return psutil.wait_procs(found, timeout=5)[1]


def test_a_healthy_machine_passes_and_is_left_as_it_was(cli, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent9")
    monkeypatch.setenv("PYTORCH_HUB_TOKEN", "do-not-print")
    done = cli("doctor", "--json", "--timeout", "120", cwd=scratch, timeout=150)

    assert done.returncode == 0, done.stdout
    results = {row["topic"]: row for row in json.loads(done.stdout)["results"]}
    assert {results[topic]["level"] for topic in ("torch", "torchvision", "gloo")} == {"ok"}
    assert torch.__version__ in results["torch"]["finding"]
    assert {"memory", "disk", "/dev/shm", "open files"} <= set(results)
    assert "absent9" in results["network"]["finding"]
    assert "do-not-print" not in done.stdout
    assert [path for path in scratch.rglob("*") if not path.is_dir()] == []


def test_wrong_values_are_caught_and_the_setting_that_mends_them_is_found(inject):
    inject(
        "sitecustomize", BROKEN_LINK.format(fault="working(values); values[7] += dist.get_rank()")
    )
    result = all_reduce_result("gloo", 2, nccl.FALLBACKS, time.monotonic() + 200)

    assert result.level == "problem"
    assert "Rank 1 got 1 of 4,194,304 values wrong" in result.finding
    assert "Rank 0" not in result.finding
    assert "export NCCL_P2P_DISABLE=1\n" in result.fix
    assert "ACS" in result.fix


def test_a_hung_all_reduce_listens_on_loopback_only_and_is_killed(inject, tmp_path):
    reached = tmp_path / "reached"
    inject("sitecustomize", BROKEN_LINK.format(fault=f"open('{reached}', 'w'); time.sleep(999)"))
    with Probe("gloo", 2, 120) as probe:
        while not reached.exists():
            assert probe._process.poll() is None
            time.sleep(0.05)
        ranks = psutil.Process(probe._process.pid).children()
        sockets = [each for rank in ranks for each in rank.net_connections("tcp")]
        assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})
        probe._deadline = time.monotonic() + 1
        outcome = probe.outcome()

    assert "was still in an all-reduce of 4,194,304 values after" in outcome.failure
    assert probes_alive(str(tmp_path)) == []


def test_a_crashed_rank_is_named_and_not_those_that_wait_for_it(inject):
    fault = "os.kill(os.getpid(), 11) if dist.get_rank() else time.sleep(999)"
    inject("sitecustomize", BROKEN_LINK.format(fault=fault))
    result = all_reduce_result("gloo", 2, [], time.monotonic() + 200)

    assert result.finding.endswith("failed. Rank 1 died of SIGSEGV.")
    assert "run.devices=1" in result.fix


@pytest.mark.parametrize(
    ("source", "seconds", "said"),
    [
        ("raise ImportError('libcudnn.so.9: not found')", 60, "libcudnn.so.9: not found"),
        ("import time; time.sleep(999)", 1, "was still importing torch"),
    ],
)
def test_a_torch_that_cannot_be_imported_is_a_finding(inject, tmp_path, source, seconds, said):
    inject("torch", source)
    *_, last = examine(tmp_path, seconds)

    assert (last.topic, last.level) == ("torch", "problem")
    assert said in last.finding
    assert probes_alive(str(tmp_path)) == []


def test_the_kernel_check_notices_a_wrong_convolution(monkeypatch):
    assert wrong_result("cpu") is None
    working = torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *given: working(*given).roll(1, -1))
    assert "convolution" in wrong_result("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU that cannot run")
def test_a_card_without_kernels_gets_the_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    assert "cannot use GPU 0, GTX 1080 (compute capability 6.1)" in kernel_problem(0)
    assert kernel_problem(0).endswith("/cu126")


@pytest.mark.gpu
def test_a_working_gpu_has_no_problem():
    assert kernel_problem(0) is None


def test_every_fallback_has_a_cause_of_its_own():
    assert len({nccl.likely_cause(settings) for settings in nccl.FALLBACKS}) == len(nccl.FALLBACKS)


def test_the_quick_part_imports_no_torch_and_sees_real_limits(tmp_path):
    def lower_limits():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))

    script = (
        "import sys, pathlib; from robusttrain.doctor.quick import host_findings\n"
        "print(*host_findings(pathlib.Path('not/made/yet'), 2)); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, preexec_fn=lower_limits, text=True)

    assert "only 64 files" in output
    assert "ulimit -n 1024" in output
    assert "ulimit -v unlimited" in output
    assert os.listdir(tmp_path) == []


def test_a_small_host_gets_a_fix_for_each_shortage(tmp_path, monkeypatch):
    monkeypatch.setattr(quick.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26))
    monkeypatch.setattr(
        quick, "memory_state", lambda: MemoryState(2**29, 2**30, "the cgroup limit")
    )
    monkeypatch.setattr(quick, "has_nvidia_driver", lambda: True)
    memory, disk, shared = quick.host_findings(tmp_path, 4)

    assert "cgroup" in memory
    assert "run.dir" in disk
    assert "--shm-size" in shared
    assert not any("/dev/shm" in finding for finding in quick.host_findings(tmp_path, 1))
