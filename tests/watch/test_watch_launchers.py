"""`robusttrain watch` under the launchers that people use."""

import re
import socket
import sys
from pathlib import Path

import pytest
from harness import PYTHON, TORCHRUN
from watching import JOB_PYTHON, JOBS, at, first_to_be_named, reports_in, row, watch, worlds

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def plain_ddp(launcher, fault):
    ranks = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [JOB_PYTHON, "-m", *launcher, *ranks, JOBS / "plain_ddp.py", fault]


def last_report(job):
    output = job.finish(1)
    assert output.rstrip().splitlines()[-1].startswith("All stacks: ")
    return reports_in(output)[-1]


def test_a_skipped_all_reduce_under_torchrun(space):
    report = last_report(watch(space, "--kill-after=8", "--", *plain_ddp(TORCHRUN[2:], "skip")))
    assert "all_reduce of float32[] (call 16, batch 4)" in row(report, "rank 0")
    assert row(report, "rank 0").endswith(at("SKIPPED", "plain_ddp.py"))
    assert "barrier (call 16, batch 4)" in row(report, "rank 1")
    assert row(report, "rank 1").endswith(at("WENT ON", "plain_ddp.py"))
    assert "They parted at call 16, where rank 1 left the order" in report


def test_a_stuck_sample_under_the_old_launcher(space):
    command = plain_ddp(["torch.distributed.launch", "--use_env"], "loader")
    report = last_report(watch(space, "--kill-after=8", *command))
    assert first_to_be_named(report) == "rank 1"
    assert (
        row(report, "rank 1") == f"loading sample 13, in read_mask at {at('STUCK', 'plain_ddp.py')}"
    )
    assert row(report, "rank 0").startswith("waiting for rank 1")
    stacks = Path(report.rpartition("All stacks: ")[2]).read_text()
    assert re.search(r"--- rank 1's loader worker .*\n.*\n.*line 17 in read_mask", stacks)
    assert "--- rank 0 (process" in stacks and "QueueFeederThread" in stacks


def test_slow_steps_from_a_shell_script_raise_no_alarm(space):
    script = f"""
        export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}
        RANK=0 "$@" & RANK=1 "$@" && wait $!
    """
    command = ["sh", "-c", script, "sh", JOB_PYTHON, JOBS / "plain_ddp.py", "slow"]
    assert not re.search(
        "The job|Start-up|robusttrain", watch(space, "--kill-after=8", *command).finish()
    )


def test_under_lightning(space):

    job = watch(space, "--kill-after=10", sys.executable, JOBS / "lightning_job.py")
    report = last_report(job)
    assert "barrier" in row(report, "rank 0")
    assert at("SAVES", "lightning_job.py") in row(report, "rank 0")
    assert at("FITS", "lightning_job.py") in row(report, "rank 1")
    assert "The likely cause is validation or saving on one rank" in report


def test_under_accelerate(gpus):

    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launcher += ["--num_processes=2", f"--main_process_port={free_port()}"]
    report = last_report(watch(gpus, "--kill-after=10", *launcher, JOBS / "accelerate_job.py"))
    assert "all_gather" in row(report, "rank 0")
    assert at("GATHERS", "accelerate_job.py") in row(report, "rank 0")
    assert at("BACKWARD", "accelerate_job.py") in row(report, "rank 1")
    assert "meets a peer's all_gather" in gpus.take_violations()


@pytest.mark.cold
def test_results_and_compiled_graphs_are_the_same_bit_for_bit(space):
    def digests():
        files = sorted(space.folder.glob("digest-*"))
        texts = [file.read_text() for file in files]
        for file in [*files, *space.folder.glob("store-*")]:
            file.unlink()
        return texts

    words = worlds("cpu", "results", ["digests"])
    space.launch(words[1:], env={"GLOO_SOCKET_IFNAME": "lo"}).finish()
    alone = digests()
    assert "robusttrain" not in watch(space, *words).finish()
    assert len(set(alone)) == 2 and digests() == alone


def test_our_own_trainer_runs_under_it_too(space, clean):
    output = watch(space, *PYTHON, "fit", "config.yaml").finish()
    space.assert_same_as(clean)
    assert not re.search("The job|cannot see", output)
