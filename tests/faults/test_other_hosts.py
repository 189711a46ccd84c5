"""Hosts unlike this one: several GPUs, Slurm, no fork or pipes, a compiler."""

import os
import signal
import sys
from pathlib import Path

from harness import faults

SBATCH = Path(__file__).parents[2] / "scripts/slurm.sbatch"
GATE = faults("gate@step:4:0")
TWO_GPUS = """
import sys
from robusttrain.cli.main import main
from robusttrain.launch.supervisor import Supervisor
Supervisor._census = lambda self: 2
sys.exit(main())
"""
BROKEN_PEER_TO_PEER = """
import os, torch.distributed as dist
from subjects import Faulty

if not os.environ.get("NCCL_P2P_DISABLE"):
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *rest, **named: all_reduce(tensor.zero_(), *rest, **named)

class Mine(Faulty):
    pass
"""
NO_PIPES = """
import os
from subjects import Faulty as Mine

if os.environ.get("RANK") == "1":
    os.mkfifo = lambda *_: os.mkdir(".")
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
    from robusttrain.launch import nursery
    nursery.CAN_FORK = False
"""
SLURM = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > asked; fi',
    "srun": 'echo $$ > step.pid; shift; exec "$PYTHON" -m torch.distributed.run "$@"',
    "scancel": 'kill -TERM "$(cat step.pid)"',
}


def test_a_fallback_that_mends_the_first_collective_is_announced(space, clean):
    space.write("mine.py", BROKEN_PEER_TO_PEER)
    command = [sys.executable, "-c", TWO_GPUS, "fit", "config.yaml", "trainer=mine:Mine"]
    output = space.launch(command).finish()
    assert "trying again with NCCL_P2P_DISABLE=1" in output
    assert "The ranks work with NCCL_P2P_DISABLE=1" in space.events("fallback")[0]["message"]
    space.assert_same_as(clean)


def test_without_fork_ranks_and_workers_are_spawned_and_a_notice_says_so(space, clean):
    space.write("sitecustomize.py", WITHOUT_FORK)
    path = os.pathsep.join([str(space.folder), os.environ["PYTHONPATH"]])
    output = space.start("run.devices=1", "data.workers=1", env={"PYTHONPATH": path}).finish()
    assert "This is not Linux" in output
    assert not space.events("worker_restart")
    space.assert_same_as(clean, tolerance=1e-9)


def test_the_slurm_script_saves_and_requeues_before_the_time_limit(space):
    for name, body in SLURM.items():
        space.write(name, f"#!/bin/sh\n{body}\n")
        (space.folder / name).chmod(0o755)
    job = space.launch(
        ["bash", SBATCH, "config.yaml", "run.devices=auto", GATE],
        env={
            "PATH": f"{space.folder}{os.pathsep}{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PORT": "0",
            "SLURM_JOB_ID": "7",
            "SLURM_NNODES": "1",
            "SLURM_JOB_NODELIST": "first",
        },
    )
    job.wait_at_gate()
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for_text("closing signal SIGTERM")
    job.open_gate()
    assert "the same command resumes" in job.finish(1)
    assert space.saved_steps() == [5]
    assert (space.folder / "asked").read_text() == "requeue 7\n"


def test_where_one_rank_cannot_make_pipes_all_use_gloo(space, clean):
    space.write("mine.py", NO_PIPES)
    assert "No pipes between the ranks" in space.fit("trainer=mine:Mine")
    space.assert_same_as(clean)


def test_the_guards_survive_compilation(space, clean):
    space.write("mine.py", COMPILED)
    settings = ["trainer=mine:Mine", "train.compile=true", "guards.hang_timeout=5"]
    output = space.fit(*settings, faults("SIGKILL@step:5:1"))
    assert output.count("restarting (") == 1
    assert (space.folder / "compiled").exists()
    space.assert_same_as(clean, tolerance=1e-9)
