"""Valid but unusual user code, which a trainer could easily handle wrongly."""

import multiprocessing
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_close, faults
from safetensors.torch import load_file
from subjects import Faulty
from torch.nn.utils.rnn import pack_sequence

from robusttrain import ConfigError
from robusttrain.data.transport import Payload, receive
from robusttrain.engine.transfer import moved_by

MINE = """
import sys, torch
from PIL import ImageFile
from robusttrain import load_config
from subjects import Faulty, Squares, strike

SHIFT = 0

class Scaled(Squares):
    scale = 1

    def __getitem__(self, index):
        if index == 3:
            raise OSError("unreadable")
        image, *rest = super().__getitem__(index)
        return image * self.scale + SHIFT + ImageFile.LOAD_TRUNCATED_IMAGES, *rest

class Settings(Faulty):
    def build_dataset(self, split):
        global SHIFT
        Scaled.scale, SHIFT, ImageFile.LOAD_TRUNCATED_IMAGES = 3, 2, True
        return Scaled(26, True)

class Shrinking(Faulty):
    calls = 0

    def on_step_end(self):
        self.calls += 1
        list(strike(self.options.faults, "counted", self.step, self.rank))
        with torch.no_grad():
            self.model.head.weight.mul_(1 - self.calls / 100)
        super().on_step_end()

    def on_save_state(self):
        return {"calls": self.calls}

    def on_load_state(self, state):
        self.calls = state["calls"]

class TorchsSyncBN(Faulty):
    def build_model(self):
        model = super().build_model()
        model.pooled = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model.pooled)
        return model

if __name__ == "__main__":
    Settings(load_config("config.yaml", sys.argv[1:])).fit()
"""


@pytest.fixture(autouse=True)
def mine(space):
    space.write("mine.py", MINE)


def test_settings_in_classes_and_modules_reach_the_workers_however_the_run_starts(space):
    space.fit("trainer=mine:Settings", "run.devices=1", "run.dir=here")
    expected = load_file(space.folder / "here/model.safetensors")
    starts = {
        "command": ["-m", "robusttrain", "fit", "config.yaml", "trainer=mine:Settings"],
        "script": ["mine.py", "run.devices=1"],
        "notebook": ["-c", MINE],
    }
    for name, start in starts.items():
        output = space.launch(
            [sys.executable, *start, "data.workers=1", f"run.dir={name}"]
        ).finish()
        assert "without workers" not in output
        assert name == "notebook" or "in __getitem__ at mine.py:" in output
        assert_close(load_file(space.folder / name / "model.safetensors"), expected, 1e-9)


def test_a_hook_that_raises_half_way_is_not_applied_twice(space):
    space.fit("trainer=mine:Shrinking", "run.dir=clean")
    specs = ["raise@counted:3:0", "raise@hook:6:0"]
    assert "Restarts: 2" in space.fit("trainer=mine:Shrinking", faults(*specs))
    assert_close(space.weights(), load_file(space.folder / "clean/model.safetensors"), 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_torchs_own_sync_batch_norm_runs_on_the_cpu(space, clean, ranks):
    space.fit("trainer=mine:TorchsSyncBN", f"run.devices={ranks}")
    space.assert_same_as(clean, tolerance=1e-9)


def test_a_datasets_mapped_files_are_opened_again_and_not_copied(tmp_path):
    np.save(tmp_path / "all.npy", np.arange(200_000).reshape(400, 500))
    whole = np.load(tmp_path / "all.npy", mmap_mode="r")
    views = [whole, whole[::-3, 7:], np.asarray(whole).T]
    payload = Payload(views, receiver_knows_main=True, is_dataset=True)
    assert (payload.file, len(payload.data) < 2000) == (None, True)
    ours, theirs = multiprocessing.Pipe()
    payload.send(ours)
    np.testing.assert_equal(receive(theirs), views)


def test_whatever_can_be_moved_is_moved():
    batch = {"spaced": [SimpleNamespace(x=torch.ones(1))], "packed": pack_sequence([torch.ones(2)])}
    moved = moved_by(lambda value: value.to("meta"), {**batch, "name": "a.png"})
    assert (moved["spaced"][0].x.is_meta, moved["packed"].data.is_meta) == (True, True)
    assert (moved["packed"].batch_sizes.is_cpu, moved["name"]) == (True, "a.png")


def test_only_the_optimizers_gradients_count_for_the_norm(make, space):
    class HeadOnly(Faulty):
        def build_optimizer(self, model):
            return torch.optim.SGD(model.head.parameters(), lr=0.1)

        def on_step_end(self):
            self.norm = torch.nn.utils.get_total_norm(p.grad for p in self.model.head.parameters())

    trainer = make(kind=HeadOnly)
    trainer.fit()
    assert space.rows()[-1]["grad_norm"] == pytest.approx(trainer.norm.item())


def test_a_buffer_that_is_resized_is_rolled_back_too(make, space):
    class Growing(Faulty):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("history", torch.zeros(1))
            return model

        def compute_losses(self, model, batch):
            model.history.resize_(len(model.history) + 1).fill_(self.step)
            return super().compute_losses(model, batch)

    make(faults("nan@step:9"), "optim.ema_decay=null", kind=Growing).fit()
    assert space.weights()["history"].tolist() == [8] * 10


def test_a_training_set_that_changes_its_length_is_refused(make):
    class Curriculum(Faulty):
        def build_dataset(self, split):
            self.data = super().build_dataset(split) if split == "train" else self.data
            return self.data if split == "train" else None

        def on_epoch_start(self, epoch):
            self.data.files += ["new.png"] * epoch

    with pytest.raises(ConfigError, match="from 26 samples to 27"):
        make(kind=Curriculum).fit()
