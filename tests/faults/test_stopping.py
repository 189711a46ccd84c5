"""Signals, closed terminals and a killed launcher."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from harness import PYTHON, faults, torchrun, waits

GATE = faults("gate@step:4:0")
SCRIPT = """
import sys
from robusttrain import TrainingStopped, load_config
from subjects import Faulty
try:
    Faulty(load_config("config.yaml", sys.argv[1:])).fit()
except TrainingStopped as stop:
    print("raised", stop.exit_status)
"""


def release_once_told(job):
    """Open the gate after the stop request has had time to reach the ranks."""
    time.sleep(1)
    job.open_gate()


@pytest.mark.parametrize(
    ("number", "to_group", "status"),
    [(signal.SIGTERM, False, 75), (signal.SIGINT, True, 130), (signal.SIGHUP, True, 75)],
)
def test_a_signal_saves_and_the_resume_is_identical(space, clean, number, to_group, status):
    job = space.start(GATE, "data.workers=1")
    job.wait_at_gate()
    (os.killpg if to_group else os.kill)(job.process.pid, number)
    release_once_told(job)
    output = job.finish(status)
    assert "Traceback" not in output
    assert "the same command resumes" in output
    assert 5 <= space.saved_steps()[-1] < 10
    space.fit(GATE)
    space.assert_same_as(clean)


def test_a_stop_during_evaluation_makes_it_up_on_resuming(space, clean):
    stop = faults("SIGUSR1@eval:6:1")
    space.fit(stop, status=75)
    assert space.saved_steps() == [6]
    space.fit(stop)
    space.assert_same_as(clean)


def test_a_stop_during_start_up_is_prompt(space):
    job = space.start(faults("gate@build:0:1"))
    job.wait_at_gate()
    job.process.terminate()
    assert "No step is saved yet" in job.finish(75)


def test_a_stop_does_not_wait_for_a_stuck_rank(space):
    space.environment |= waits(stop=4)
    job = space.start(GATE)
    job.wait_at_gate()
    job.process.terminate()
    job.finish(75)
    assert space.saved_steps() == [4]


def test_fit_raises_rather_than_exits(space):
    space.write("train.py", SCRIPT)
    command = [sys.executable, "train.py", "run.devices=1", faults("SIGINT@step:4")]
    assert "raised 130" in space.launch(command).finish()
    assert space.saved_steps() == [5]


def test_sigterm_under_torchrun(space):
    job = space.launch([*torchrun(2), "-m", "robusttrain", "fit", "config.yaml", GATE])
    job.wait_at_gate()
    job.process.terminate()
    release_once_told(job)
    assert "the same command resumes" in job.finish(1)  # torchrun's own status
    assert space.saved_steps() == [5]


def test_nohup_goes_on(space, clean):
    job = space.launch(["nohup", *PYTHON, "fit", "config.yaml", GATE, "data.workers=1"])
    job.wait_at_gate()
    os.killpg(job.process.pid, signal.SIGHUP)
    release_once_told(job)
    job.finish()
    space.assert_same_as(clean)


@pytest.mark.parametrize("user_prints", [False, True])
def test_a_closed_pipe_saves(space, user_prints):
    specs = ["gate@step:4:0", *["print@step:5:1"] * user_prints]
    job = space.start(faults(*specs), stdout=subprocess.PIPE)
    job.wait_at_gate()
    job.process.stdout.close()
    job.open_gate()
    job.finish(75)
    assert "pipe was closed" in space.events("stopped")[0]["message"]
    assert space.saved_steps()[-1] >= 5


def test_a_terminal_gets_one_bar_and_closing_it_saves(space):
    ours, theirs = pty.openpty()
    job = space.start(GATE, "train.steps=5000", stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    job.wait_at_gate()
    screen = os.read(ours, 2**16).decode()
    assert "0/5000" in screen
    assert "s/step\r\n" not in screen
    os.close(ours)
    job.open_gate()
    job.finish(75)
    assert space.saved_steps()[-1] >= 5


@pytest.mark.cold
def test_a_killed_launcher_leaves_a_checkpoint_and_no_process(space, clean):
    job = space.start(GATE, "data.workers=1")
    job.wait_at_gate()
    job.process.kill()
    release_once_told(job)
    job.finish(-9)
    assert space.saved_steps() == [5]
    space.fit(GATE)
    space.assert_same_as(clean)


def test_a_killed_launcher_takes_a_stuck_rank_with_it(space):
    space.environment |= waits(orphan=3)
    job = space.start(GATE, "data.workers=1", "run.devices=1")
    job.wait_at_gate()
    job.process.kill()
    job.wait_until_gone()
