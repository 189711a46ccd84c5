"""The user's own pools, forks, daemons and threads."""

import os
import signal
import sys

import cases
import psutil
import pytest
from harness import faults, torchrun, wait_until

TRAINERS = """
import multiprocessing, os, pathlib, subprocess, sys, time, torch
from concurrent.futures import ProcessPoolExecutor
from subjects import Faulty, FaultySquares

def note(pid):
    with open("pids", "a") as file:
        file.write(f"{pid}\\n")

def start_daemon():
    '''It has no parent, session or environment of ours, and ignores SIGTERM.'''
    script = "trap '' TERM; /bin/sleep 600 & echo $! >> pids"
    subprocess.run(["/bin/sh", "-c", script], env={}, preexec_fn=os.setsid, check=True)

class Spawning(FaultySquares):
    def __getitem__(self, index):
        if index == 0:
            with multiprocessing.Pool(1) as pool:
                pool.apply_async(time.sleep, [600])
                time.sleep(0.2)
            start_daemon()
        return super().__getitem__(index)

class Littering(Faulty):
    def build_dataset(self, split):
        return Spawning(26, True, []) if split == "train" else super().build_dataset(split)

    def build_model(self):
        self.executor = ProcessPoolExecutor(1)
        note(self.executor.submit(os.getpid).result())
        start_daemon()
        if not (pid := os.fork()):
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
        return super().build_model()

class Pooling(Faulty):
    def build_model(self):
        self.pool, self.executor = multiprocessing.Pool(1), ProcessPoolExecutor(1)
        self.loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        return super().build_model()

    def on_step_end(self):
        assert self.pool.apply(abs, [-1]) == self.executor.submit(abs, -1).result() == 1
        next(self.loader)

class Waiting(Faulty):
    def on_step_end(self):
        if self.step == 4 and self.rank == self.world_size - 1:
            subprocess.run("touch at-gate; sleep 600", shell=True, check=True)
"""
SCRIPT = """
import subprocess, sys
from robusttrain import TrainingStopped, load_config
import mine

def make():
    return getattr(mine, sys.argv[1])(load_config("config.yaml", ["run.devices=1", *sys.argv[2:]]))

earlier = subprocess.Popen(["/bin/sleep", "60"], env={}, start_new_session=True)
open("earlier", "w").write(str(earlier.pid))
try:
    first = make()
    first.fit()
    assert first.executor.submit(abs, -1).result() == 1
    make().fit()  # the first one's pool does not hold the lock
except TrainingStopped as stop:
    sys.exit(stop.exit_status)
"""
THREADS = """
import pathlib, threading, time
from robusttrain import ConfigError, load_config
from subjects import Faulty

def fit(*overrides):
    Faulty(load_config("config.yaml", ["run.devices=1", *overrides])).fit()

first = threading.Thread(target=fit, args=["options.faults=[gate@step:4]"])
first.start()
while not pathlib.Path("at-gate").exists():
    time.sleep(0.02)
try:
    fit("run.dir=second")
except ConfigError as error:
    print("refused:", error)
pathlib.Path("open-gate").touch()
first.join()
fit("run.dir=third", "train.steps=1")
"""


@pytest.fixture
def space(space):
    space.write("mine.py", TRAINERS)
    space.write("train.py", SCRIPT)
    yield space
    for process in alive(space) + alive(space, "earlier"):
        process.kill()


def alive(space, name="pids"):
    file = space.folder / name
    pids = set(map(int, file.read_text().split())) if file.exists() else set()
    found = psutil.process_iter(["status", "cwd"])
    return [p for p in found if p.pid in pids and p.info["cwd"] == str(space.folder)]


def assert_all_end(space, at_least):
    assert len((space.folder / "pids").read_text().split()) >= at_least
    wait_until(lambda: not alive(space), "the descendants to end", timeout=20, pause=0.1)


def test_a_pool_that_is_terminated_does_not_stop_the_run(space):
    space.write("config.yaml", cases.CONFIG)
    assert "Finished at step 4" in space.fit("trainer=cases:Pool", "train.epochs=1")


def test_descendants_end_with_their_rank_while_the_run_goes_on(space, clean):
    specs = faults("SIGKILL@step:3:1", "gate@step:4:1")
    job = space.start("trainer=mine:Littering", "data.workers=1", specs)
    job.wait_at_gate()
    old = {int(pid) for pid in (space.folder / "pids").read_text().split()[:4]}
    wait_until(lambda: not old & {p.pid for p in alive(space)}, "the old ones to end", 20)
    assert len(alive(space)) >= 4
    job.open_gate()
    assert "Traceback" not in job.finish()
    assert_all_end(space, at_least=10)
    assert len(space.events("restart")) == 1
    space.assert_same_as(clean)


def test_descendants_end_when_the_whole_group_is_killed_under_torchrun(space):
    command = [*torchrun(1), "-m", "robusttrain", "fit", "config.yaml", "trainer=mine:Littering"]
    job = space.launch([*command, faults("gate@step:4")])
    job.wait_at_gate()
    (rank,) = (p for p in psutil.Process(job.process.pid).children() if is_rank(p))
    os.killpg(rank.pid, signal.SIGKILL)
    job.finish(1)
    assert_all_end(space, at_least=3)


def is_rank(process):
    return any(file.path.endswith("rank-0.beat") for file in process.open_files())


@pytest.mark.parametrize(("specs", "status"), [([], 0), (["SIGKILL@step:4"], -9)])
def test_a_script_loses_only_what_fit_started_and_only_at_its_end(space, specs, status):
    space.launch([sys.executable, "train.py", "Littering", faults(*specs)]).finish(status)
    assert_all_end(space, at_least=3)
    assert alive(space, "earlier")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_signal_to_the_group_spares_the_pools(space, number, status):
    job = space.start("trainer=mine:Pooling", "run.devices=1", faults("gate@step:4"))
    job.wait_at_gate()
    os.killpg(job.process.pid, number)
    job.open_gate()
    assert "Traceback" not in job.finish(status)
    assert space.saved_steps() == [5]
    assert not space.events("warning")


@pytest.mark.parametrize("in_a_script", [False, True])
def test_an_error_that_the_stop_signal_caused_is_a_stop(space, in_a_script):
    script = [sys.executable, "train.py", "Waiting"]
    job = space.launch(script) if in_a_script else space.start("trainer=mine:Waiting")
    job.wait_at_gate()
    os.killpg(job.process.pid, signal.SIGTERM)
    assert "Traceback" not in job.finish(75)
    assert space.saved_steps() == [4]


def test_a_second_fit_in_one_process_is_refused(space, clean):
    space.write("train.py", THREADS)
    output = space.launch([sys.executable, "train.py"]).finish()
    assert "refused: Another fit() or evaluate() is running in this process" in output
    assert not (space.folder / "second").exists()
    space.assert_same_as(clean, tolerance=1e-9)
