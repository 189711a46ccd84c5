"""Our own helpers fail: the fork servers, the watcher and its temporary folder."""

import errno
import fcntl
import os
import shutil
import signal
import sys
import tempfile

import psutil
import pytest
from harness import faults, line_of, wait_until, waits

from robusttrain.errors import TrainingFailed
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import read_heartbeat

GATE = "gate@step:4:0"
HANG = line_of("# the line that hangs")
SCRIPT = """
import sys
from robusttrain import load_config
from subjects import Faulty
Faulty(load_config("config.yaml", ["run.devices=1", "guards.hang_timeout=3", *sys.argv[1:]])).fit()
"""
WITH_OWN_DATASET = """
import sys
from robusttrain import load_config
from subjects import Faulty, Squares

class Own(Squares):
    pass

class Mine(Faulty):
    def build_dataset(self, split):
        return Own(26, True) if split == "train" else Own(7, False)

if __name__ == "__main__":
    Mine(load_config("config.yaml", sys.argv[1:])).fit()
"""


@pytest.fixture
def scratch(space):
    """The TMPDIR of the jobs."""
    folder = space.folder / "scratch"
    folder.mkdir()
    space.environment["TMPDIR"] = str(folder)
    space.write("train.py", SCRIPT)
    return folder


def rank_zero(scratch):
    (beat,) = scratch.glob("robusttrain-*/rank-0.beat")
    return psutil.Process(read_heartbeat(beat).pid)


def fork_server_of_workers(scratch):
    beats = map(read_heartbeat, scratch.glob("robusttrain-*/worker-*.beat"))
    return psutil.Process(next(filter(None, beats)).pid).parent()


def watcher_of(rank):
    (watcher,) = (child for child in rank.children() if os.getsid(child.pid) == child.pid)
    return watcher


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_both_fork_servers_may_fail(space, scratch, clean, number):
    specs = faults(GATE)
    job = space.start(specs, "run.devices=1", "data.workers=1", "checkpoint.every_steps=2")
    job.wait_at_gate()
    servers = [fork_server_of_workers(scratch), rank_zero(scratch).parent()]
    for server in servers:
        server.send_signal(number)
    if number == signal.SIGSTOP:
        job.wait_for(lambda: job.output.count("was stopped by a signal") == 2, "both to go on")
    job.open_gate()
    output = job.finish()
    assert ("was killed. Starting another" in output) == (number == signal.SIGKILL)
    assert len(space.events("restart")) == (number == signal.SIGKILL)
    space.assert_same_as(clean, tolerance=1e-9)


def test_the_workers_get_a_new_fork_server(space, scratch, clean):
    space.write("train.py", WITH_OWN_DATASET)
    job = space.launch([sys.executable, "train.py", faults(GATE), "data.workers=1"])
    job.wait_at_gate()
    fork_server_of_workers(scratch).kill()
    job.open_gate()
    assert "A fork server" in job.finish()
    assert not space.events("restart") and not space.events("fallback")
    space.assert_same_as(clean)


def test_a_fork_server_that_hangs_does_not_keep_the_command_from_ending(space):
    """The ranks' modules are preloaded for a restart, and this one blocks the server for ever."""
    space.write(
        "train.py",
        "import sys\nfrom robusttrain.cli.main import main\n"
        "from robusttrain.process.fork_server import ForkServer\n"
        "preload = ForkServer.preload\n"
        "ForkServer.preload = lambda self, _: preload(self, ['blocking'])\n"
        "sys.exit(main(['fit', 'config.yaml', 'run.devices=1', sys.argv[1]]))\n",
    )
    space.write("blocking.py", "import time\nopen('blocked', 'w')\ntime.sleep(3600)\n")
    command = [sys.executable, "train.py", faults(GATE)]
    job = space.launch(command, env=waits(exit=1, interrupt=1))
    job.wait_for((space.folder / "blocked").exists, "the server to block")
    job.open_gate()
    assert job.finish().count("does not exit") == 1


def test_a_killed_and_then_a_stopped_watcher_still_end_a_stall_in_a_hook(space, scratch):
    job = space.launch([sys.executable, "train.py", faults("gate@build:0", "hang@hook:5")])
    job.wait_at_gate()
    watcher_of(rank_zero(scratch)).kill()
    job.wait_for_text("was killed by SIGKILL (signal 9). Starting another")
    watcher_of(rank_zero(scratch)).suspend()
    job.open_gate()
    output = job.finish(1)
    assert "Step 5 has made no progress for 3 s" in output and HANG in output
    assert space.saved_steps() == [5]
    assert not list(scratch.glob("robusttrain-*"))


def test_a_run_goes_on_when_tmpdir_is_cleared(space, scratch, clean):
    specs = faults(GATE, "hang@step:7:1")
    job = space.start(specs, "guards.hang_timeout=4", "data.workers=1")
    job.wait_at_gate()
    shutil.rmtree(scratch, ignore_errors=True)
    job.open_gate()
    assert "set TMPDIR" in job.finish()
    (restart,) = space.events("restart")
    assert (restart["step"], restart["rank"]) == (7, 1) and HANG in restart["message"]
    space.assert_same_as(clean)


def test_a_script_finishes_when_tmpdir_is_cleared(space, scratch):
    job = space.launch([sys.executable, "train.py", faults(GATE)])
    job.wait_at_gate()
    shutil.rmtree(scratch, ignore_errors=True)
    job.open_gate()
    assert "Finished at step 10" in job.finish()
    wait_until(lambda: not list(scratch.glob("robusttrain-*")), "the files to be removed", 10)


def test_a_tmpdir_without_locks_is_passed_over_or_named(tmp_path, monkeypatch):
    lockless, flock = [str(tmp_path)], fcntl.flock

    def failing(descriptor, operation):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(tuple(lockless)):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", failing)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    control = ControlDir.create()
    control.remove()
    assert str(control.path.parent) == "/dev/shm"
    lockless.append("/dev/shm")
    with pytest.raises(TrainingFailed, match=r"flock fails in .*set TMPDIR"):
        ControlDir.create()
    assert not list(tmp_path.iterdir())
