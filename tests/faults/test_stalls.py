"""Ranks and workers that stop making progress, and healthy runs that only look like it."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from harness import PYTHON, faults, line_of, torchrun, waits

QUICK = "guards.hang_timeout=4"
HANG = line_of("# the line that hangs")


@pytest.mark.slow
def test_default_settings_explain_a_stall_and_status_shows_it(space, clean):
    job = space.start(faults("gate@step:4:1"))
    job.wait_for_text("All stacks: run/diagnosis.txt")
    (event,) = space.events("stall")
    assert "Step 4 has made no progress for 30 s" in event["message"]
    assert re.search(r"rank 1 +computing.*in act at .*subjects.py:\d+", job.output)
    assert re.search(r"rank 0 +waiting for rank 1", job.output)
    assert "threading.py" not in job.output
    assert "threading.py" in space.diagnosis()

    status = space.launch([*PYTHON, "status", "run"]).finish()
    assert "running, at step 4 of 10" in status
    assert re.search(r"rank 1 .*subjects.py:\d+; no progress for \d+ s", status)
    assert "another run is live" in space.fit(faults("gate@step:4:1"), status=2)
    connections = [c for process in job.processes() for c in process.net_connections()]
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    job.open_gate()
    assert "moving again" in job.finish()
    assert not (space.run / "diagnosis.txt").exists()
    space.assert_same_as(clean)
    assert "run: finished" in space.launch([*PYTHON, "status", "run"]).finish()


@pytest.mark.slow
def test_stalls_of_every_kind_are_named_and_cost_no_step(space, clean):
    specs = ["hang@step:2:1", "spin@step:4:0", "SIGSTOP@step:6:1", "hang@hook:8:0"]
    output = space.fit(QUICK, faults(*specs))
    restarts = space.events("restart")
    assert [(event["step"], event["rank"]) for event in restarts] == [
        (2, 1),
        (4, 0),
        (6, 1),
        (8, 0),
    ]
    assert [event["step"] for event in space.events("resume")] == [2, 4, 6, 8]
    assert HANG in restarts[0]["message"]
    assert line_of("holding the GIL") in restarts[1]["message"]
    assert "stopped by a signal" in restarts[2]["message"]
    assert "Restarts: 4" in output
    space.assert_same_as(clean)


def test_the_same_stall_twice_ends_the_run(space):
    output = space.fit(QUICK, "run.devices=1", faults("hang@step:3:always"), status=1)
    assert "twice at step 3" in output
    assert HANG in space.diagnosis()
    assert space.saved_steps() == [3]


@pytest.mark.slow
def test_start_up_evaluation_and_scoring_have_limits_of_their_own(space, clean):
    limits = ["guards.startup_timeout=20", "guards.eval_timeout=4"]
    space.fit(*limits, faults("hang@build:0:1", "hang@eval:3:1", "hang@score:6:0"))
    start_up, evaluation, scoring = (event["message"] for event in space.events("restart"))
    assert re.search(rf"Start-up has.*\n  rank 1 +building.*{HANG}", start_up)
    assert re.search(rf"Evaluation at step 3.*\n  rank 1 +evaluating.*{HANG}", evaluation)
    assert re.search(rf"rank 0 +scoring.*{HANG}", scoring)
    assert "guards.eval_timeout" in scoring
    space.assert_same_as(clean)


def test_a_stuck_exit_is_named_and_keeps_the_result(space):
    space.environment |= waits(exit_handlers=3)
    space.write(
        "lingering.py",
        "import threading, time\nfrom subjects import Toy\n"
        "def linger():\n    time.sleep(3600)\n"
        "class Lingering(Toy):\n    def build_writers(self):\n"
        "        threading.Thread(target=linger).start()\n        return []\n",
    )
    assert "in linger at lingering.py:4" in space.fit("trainer=lingering:Lingering")


def test_slow_phases_are_not_stalls(space, clean):
    specs = ["sleep8@build:0:0", "sleep8@step:0:1", "sleep8@score:3:0"]
    space.fit("guards.hang_timeout=3", faults(*specs))
    assert not space.events("restart")
    space.assert_same_as(clean)


@pytest.mark.parametrize("with_launcher", [True, False])
def test_a_suspended_job_is_not_a_stall(space, clean, with_launcher):
    job = space.start(QUICK, faults("gate@step:4:0"), "data.workers=1")
    job.wait_at_gate()
    held = [p for p in job.processes() if with_launcher or p.pid != job.process.pid]
    for process in held:
        process.suspend()
    job.open_gate()
    time.sleep(10)
    for process in held:
        process.resume()
    job.finish()
    assert not space.events("restart")
    space.assert_same_as(clean)


def test_a_debugger_is_not_a_stall(space, clean):
    job = space.start(QUICK, faults("debug@step:4:1"), stdin=subprocess.PIPE)
    job.wait_for_text("rank 1 in a debugger")
    time.sleep(8)
    job.process.communicate(b"continue\n")
    job.finish()
    assert not space.events("restart")
    space.assert_same_as(clean)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_stalls_or_crashes_once_is_tried_again(space, clean, workers):
    specs = faults("hang@sample:5", "SIGSEGV@sample:11", "spin@sample:17")
    output = space.fit(QUICK, f"data.workers={workers}", specs)
    assert re.search(rf"rank \d +loading sample 5 \(images/0005.png\), in act at .*{HANG}", output)
    assert re.search(r"SIGSEGV.*sample 11 \(images/0011.png\), in act at", output)
    assert len(space.events("restart")) == (0 if workers else 2)
    space.assert_same_as(clean)


def test_a_sample_that_always_stalls_is_replaced(space):
    output = space.fit(QUICK, "data.workers=1", "run.devices=1", faults("hang@sample:5:always"))
    assert len(space.events("worker_restart")) == 2
    assert re.search(r"sample 5 \(images/0005.png\) cannot be read, and is replaced", output)


def test_a_collective_on_one_rank_only(space):
    output = space.fit(QUICK, faults("stray@step:3:1:always"), status=1)
    for text in (output, space.diagnosis()):
        assert re.search(
            rf"rank 1 +waiting in its own.*all_reduce.*{line_of('stray collective')}", text
        )
        assert re.search(r"rank 0 +never came.*subjects.py:\d+", text)
        assert "Move the call out of the branch" in text
    assert not space.events("restart")
    assert space.saved_steps() == [3]


def test_a_batch_norm_layer_on_one_rank_only(space):
    space.fit(faults("extra_norm@step:3:0:always"), status=1)
    assert re.search(
        r"rank 0 +waits in SyncBN layer backbone.1.*subjects.py:\d+", space.diagnosis()
    )
    assert re.search(r"rank 1 +never came.*subjects.py:\d+", space.diagnosis())
    assert "train.sync_bn_exclude" in space.diagnosis()


def test_a_collective_times_out_by_itself_when_the_watcher_is_gone(space):
    job = space.start(QUICK, faults("gate@step:4:1"), "train.sync_bn=false")
    job.wait_at_gate()
    os.kill(job.process.pid, signal.SIGSTOP)
    job.wait_for(lambda: space.saved_steps() == [4], "the rescue checkpoint")
    os.kill(job.process.pid, signal.SIGCONT)
    job.open_gate()
    assert "rank 0's buffers timed out after 4 s (guards.hang_timeout)" in job.finish()


def test_under_torchrun_a_stall_is_named_and_the_restart_is_identical(space, clean):
    command = [*torchrun(2, "--max-restarts=2"), "-m", "robusttrain", "fit", "config.yaml"]
    output = space.launch([*command, QUICK, faults("hang@step:3:1", "SIGKILL@step:7:0")]).finish()
    assert re.search(rf"rank 1 +computing.*{HANG}", output)
    assert "rank 0 was killed" in output
    assert [event["step"] for event in space.events("resume")] == [3, 7]
    space.assert_same_as(clean)


def test_in_a_script_a_stall_raises(space):
    space.write("train.py", "from subjects import Faulty\nFaulty('own.yaml').fit()\n")
    space.write(
        "own.yaml",
        "run: {dir: run, devices: 1}\nguards: {hang_timeout: 3}\ntrain: {steps: 6, batch_size: 4}\n"
        "options: {faults: ['hang@step:3']}\n",
    )
    output = space.launch([sys.executable, "train.py"]).finish(1)
    assert re.search(rf"TrainingFailed: Step 3 has made no progress.*\n  rank 0.*{HANG}", output)
    assert space.saved_steps() == [3]


def test_a_rank_that_never_joins_is_named(space):
    space.write(
        "train.py",
        "import os, time\nfrom robusttrain import load_config\nfrom subjects import Toy\n"
        "if os.environ['RANK'] == '1':\n    time.sleep(3600)\n"
        "Toy(load_config('config.yaml', ['guards.startup_timeout=3'])).fit()\n",
    )
    assert "rank 1 never joined" in space.launch([*torchrun(2), "train.py"]).finish(1)


def test_a_slow_rank_and_slow_data_get_a_notice_and_are_left_alone(space):
    space.fit(QUICK, "train.steps=16", faults("sleep0.3@step:0+:1:always"))
    (event,) = space.events("slow_rank")
    assert re.search(r"lose \d+% of their time waiting for rank 1", event["message"])
    assert not space.events("slow_data")
    slow = faults("sleep0.05@sample:0+:always")
    output = space.fit(QUICK, "train.steps=16", "run.devices=1", "run.dir=other", slow)
    assert re.search(r"waits for data: rank 0 spends \d+%", output)
