"""Full disks, damaged checkpoints, blocked writers and low memory, all under small limits."""

import re
import subprocess

import pytest
from harness import PYTHON, faults

SUBCLASSES = """
import os, resource, signal, time, torch
from subjects import Faulty, Squares, strike

class FullDisk(Faulty):
    '''From step 4 on, no file can grow past 8 KiB.'''

    def on_step_end(self):
        if self.step == 4 and os.environ.get("FULL"):
            time.sleep(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        super().on_step_end()

class KilledMidSave(Faulty):
    def on_step_end(self):
        if self.step == 6 and self.rank == 0 and list(strike(["once@save:6"], "save", 6)):
            time.sleep(1)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

class StuckBoard(Faulty):
    '''The disk under TensorBoard blocks, or fails.'''

    def build_model(self):
        from tensorboard.compat.tensorflow_stub.io import gfile

        def write(*_):
            if os.environ["DISK"] == "blocks":
                time.sleep(3600)
            raise OSError(28, "No space left on device")

        gfile.GFile.write = write
        return super().build_model()

class LeakySquares(Squares):
    hoard = []

    def __getitem__(self, index):
        self.hoard.append(torch.ones(2**19))
        time.sleep(0.02)
        return super().__getitem__(index)

class Leaky(Faulty):
    def build_dataset(self, split):
        return LeakySquares(self.options.size, True) if split == "train" else None

class FillsSharedMemory(Faulty):
    def build_dataset(self, split):
        with open("/dev/shm/hoard", "wb") as file:
            file.write(bytes(2**20))
        time.sleep(1)
        return torch.utils.data.TensorDataset(torch.ones(16, 3, 128, 128).double())

    def count_items(self, batch):
        return {}

    def compute_losses(self, model, batch):
        return model(batch[0])[0].square().mean()

    eval_batch, summarize = Faulty.__mro__[2].eval_batch, Faulty.__mro__[2].summarize
"""
LEAK = ["trainer=mine:Leaky", "run.devices=1", "train.steps=80"]


@pytest.fixture(autouse=True)
def subclasses(space):
    space.write("mine.py", SUBCLASSES)


@pytest.mark.parametrize("disk", ["blocks", "fails"])
def test_tensorboards_disk_costs_only_its_events(space, clean, disk):
    output = space.start("trainer=mine:StuckBoard", env={"DISK": disk}).finish()
    assert "TensorBoard dropped 10 of 10 events" in output
    assert space.events("dropped")[0]["dropped"] == 10
    space.assert_same_as(clean)


def test_a_full_disk_keeps_the_last_good_checkpoint(space, clean):
    settings = ["trainer=mine:FullDisk", "checkpoint.every_steps=3", "checkpoint.keep=1"]
    output = space.start(*settings, faults("SIGTERM@step:7:0"), env={"FULL": "1"}).finish(1)
    assert re.search(r"checkpoint of step 6 was not written.*Training goes on", output)
    assert [file.name for file in space.run.glob("checkpoints/*")] == ["step-00000003.pt"]
    assert "Resuming from step 3" in space.fit(*settings, faults("SIGTERM@step:7:0"))
    space.assert_same_as(clean)


def test_a_kill_in_mid_save(space, clean):
    output = space.fit(
        "trainer=mine:KilledMidSave", "checkpoint.every_steps=3", faults("sleep1@step:7:0")
    )
    assert "rank 0 was killed by SIGXFSZ" in output
    assert not space.events("checkpoint_damaged")
    space.assert_same_as(clean)


def test_damaged_checkpoints_are_passed_over(space, clean):
    settings = ["checkpoint.every_steps=2", faults("SIGTERM@step:6:0")]
    space.fit(*settings, status=75)
    _, flipped, cut = sorted(space.run.glob("checkpoints/*.pt"))
    cut.write_bytes(cut.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[content.index(b"/data/0") + 200] ^= 1
    flipped.write_bytes(content)
    assert "Resuming from step 4" in space.fit(*settings)
    assert [event["step"] for event in space.events("checkpoint_damaged")] == [7, 6]
    assert len(list(space.run.glob("checkpoints/*.damaged"))) == 2
    space.assert_same_as(clean)


@pytest.mark.cold  # a warm fork shares much of its memory, so it would stay under the limit
def test_leaking_workers_are_recycled(space):
    output = space.fit(*LEAK, "data.workers=2", "guards.memory_limit_gb=1")
    assert re.search(r"Host memory is low.*rank 0's loader workers \d+ MB.*Recycling", output)


@pytest.mark.cold  # as above
def test_a_leaking_rank_saves_and_stops(space):
    output = space.fit(*LEAK, "guards.memory_limit_gb=1", status=75)
    assert re.search(r"Held by: rank 0 \d+ MB.*Saving and stopping", output)
    assert 0 < space.saved_steps()[-1] < 80


def test_full_shared_memory_is_named_and_the_loaders_do_not_need_it(space):
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if subprocess.run(["unshare", "-m", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    enter = ["unshare", "-m", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    settings = ["trainer=mine:FillsSharedMemory", "run.devices=1", "data.workers=2"]
    output = space.launch([*enter, *PYTHON, "fit", "config.yaml", *settings]).finish()
    assert "/dev/shm is nearly full: 0 MB free of 1 MB. Held by: hoard 1 MB" in output
    assert not space.events("fallback")
