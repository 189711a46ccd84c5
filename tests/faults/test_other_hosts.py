"""Hosts unlike this one: several GPUs, no fork, a compiler."""

import os

import pytest
from harness import faults

BROKEN_PEER_TO_PEER = """
import os, torch.distributed as dist
from subjects import Faulty

if not os.environ.get("NCCL_P2P_DISABLE"):
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda values, **named: all_reduce(values.mul_(values.is_cpu), **named)

class Mine(Faulty):
    pass
"""
COMPILED = """
import functools, pathlib, torch
from subjects import Faulty as Mine

def without_a_compiler(graph, inputs):
    pathlib.Path("compiled").touch()
    return graph

torch.compile = functools.partial(torch.compile, backend=without_a_compiler)
"""
WITHOUT_FORK = """
import os, sys
if "JOB_TAG" in os.environ:
    from robusttrain.process import fork_server
    fork_server.CAN_FORK = False
"""


def test_a_fallback_that_mends_wrong_values_is_announced(gpus, clean):
    gpus.write("mine.py", BROKEN_PEER_TO_PEER)
    output = gpus.fit("trainer=mine:Mine")
    assert "(gradient group, nccl) returned wrong values" in output
    assert "trying again with NCCL_P2P_DISABLE=1" in output
    assert "The ranks work with NCCL_P2P_DISABLE=1" in gpus.events("fallback")[0]["message"]
    gpus.assert_same_as(clean, tolerance=1e-9)


@pytest.mark.slow
def test_without_fork_ranks_and_workers_are_spawned_and_a_notice_says_so(space, clean):
    space.write("sitecustomize.py", WITHOUT_FORK)
    path = os.pathsep.join([str(space.folder), os.environ["PYTHONPATH"]])
    output = space.start("run.devices=1", "data.workers=1", env={"PYTHONPATH": path}).finish()
    assert "This is not Linux" in output
    assert not space.events("worker_restart")
    space.assert_same_as(clean, tolerance=1e-9)


def test_the_guards_survive_compilation(space, clean):
    space.write("mine.py", COMPILED)
    settings = ["trainer=mine:Mine", "train.compile=true", "guards.hang_timeout=5"]
    output = space.fit(*settings, faults("SIGKILL@step:5:1"))
    assert output.count("restarting (") == 1
    assert (space.folder / "compiled").exists()
    space.assert_same_as(clean, tolerance=1e-9)
