"""scripts/slurm.sbatch, with real signals and stand-ins for Slurm's commands."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness import faults

SBATCH = Path(__file__).parents[2] / "scripts/slurm.sbatch"
SCONTROL = """
case "$1 $2" in
  "show hostnames") echo 127.0.0.1 ;;
  "show job") echo "   PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=$PREEMPT_TIME" ;;
  *) echo "$@" > asked ;;
esac
"""
TORCHRUN = 'while [ "$1" != torchrun ]; do shift; done; shift; '
TORCHRUN += 'exec "$PYTHON" -m torch.distributed.run "$@"'


def submit(space, step, *overrides, **environment):
    commands = {
        "scontrol": SCONTROL,
        "srun": f'echo $$ > step.pid; echo "$@" > step.arguments; {step}',
        "scancel": 'kill -TERM "$(cat step.pid)"',
    }
    for name, body in commands.items():
        space.write(name, f"#!/bin/sh\n{body}\n")
        (space.folder / name).chmod(0o755)
    return space.launch(
        ["bash", SBATCH, "config.yaml", *overrides],
        env={
            "PATH": f"{space.folder}{os.pathsep}{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PORT": "0",
            "PREEMPT_TIME": "None",
            "SLURM_JOB_ID": "7",
            "SLURM_NNODES": "1",
            "SLURM_JOB_NODELIST": "first",
            **environment,
        },
    )


def test_it_saves_and_requeues_before_the_time_limit(space):
    job = submit(space, TORCHRUN, "run.devices=auto", faults("gate@step:4:0"))
    job.wait_at_gate()
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for_text("closing signal SIGTERM")
    job.open_gate()
    assert "the same command resumes" in job.finish(1)
    assert space.saved_steps() == [5]
    assert (space.folder / "asked").read_text() == "requeue 7\n"


@pytest.mark.parametrize(
    ("preempt_time", "status", "requeued"),
    [("2026-01-01T11:00:00", 1, True), ("2026-01-01T11:00:00", 0, False), ("None", 1, False)],
    ids=["pre-empted", "finished in the grace time", "failed or cancelled"],
)
def test_only_an_unfinished_preempted_job_is_requeued(space, preempt_time, status, requeued):
    submit(space, f"exit {status}", PREEMPT_TIME=preempt_time).finish(status)
    assert (space.folder / "asked").exists() == requeued


@pytest.mark.parametrize(
    ("cores", "start"), [("32", "--cpus-per-task=32 torchrun "), ("", "torchrun ")]
)
def test_srun_is_told_the_cores(space, cores, start):
    submit(space, "exit 0", SLURM_CPUS_PER_TASK=cores).finish()
    assert (space.folder / "step.arguments").read_text().startswith(start)
