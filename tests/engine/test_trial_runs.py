"""`fit --dry-run` and `data.overfit_samples`."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import faults, torchrun
from subjects import Squares, Toy
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from robusttrain import ConfigError, Sequences, Trainer, load_config
from robusttrain.config.loading import run_dir_of
from robusttrain.recipes.detector import Detector
from robusttrain.vision import Boxes


def left_in(space):
    ours = ("output-", "spent-", "at-gate", "config.yaml")
    return [file.name for file in space.folder.iterdir() if not file.name.startswith(ours)]


def test_a_dry_run_is_short_and_real_and_leaves_the_run_alone(space, clean):
    shutil.copytree(clean.run, space.run)
    before = {file: file.stat().st_mtime_ns for file in space.run.rglob("*")}
    settings = "train.steps=5000", "options.val_size=100", "log.mlflow=trial"
    output = space.fit("--dry-run", *settings, "log.tensorboard=false", faults("SIGKILL@step:1:1"))
    assert "it took 3 steps of 5,000 on 2 ranks" in output
    assert "val/seen 16 " in output
    assert "Restarting" in output
    assert "does not use the run in run" in output
    assert "dry-run-" not in output
    assert left_in(space) == ["run"]
    assert {file: file.stat().st_mtime_ns for file in space.run.rglob("*")} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_dry_run_that_is_interrupted_leaves_nothing(space, number):
    settings = "run.devices=1", "run.dir=runs/a", "log.tensorboard=false"
    job = space.start("--dry-run", *settings, faults("gate@step:1"))
    job.wait_at_gate()
    assert left_in(space)
    os.killpg(job.process.pid, number)
    space.write("open-gate", "")
    output = job.finish(130 if number == signal.SIGINT else -number)
    assert left_in(space) == ["open-gate"]
    assert "resumes" not in output


def test_a_dry_run_that_fails_under_torchrun_names_the_line_and_no_deleted_file(space):
    command = [*torchrun(2), "-m", "robusttrain", "fit", "config.yaml", "--dry-run"]
    output = space.launch([*command, "log.tensorboard=false", faults("raise@eval:3:1")]).finish(1)
    assert "the user's own mistake" in output
    assert "The dry run did not pass" in output
    assert "dry-run-" not in output
    assert not left_in(space)


class Noise(torch.utils.data.Dataset):
    """Nothing can be learnt from it, unless a sample is the same each time."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.randn(16), index % 5


class Memorizing(Trainer):
    def build_model(self):
        return nn.Linear(16, 5)

    def build_dataset(self, split):
        return Noise()

    def build_sampler(self, dataset):
        return torch.utils.data.WeightedRandomSampler([1.0] * 1000, 1000)

    def compute_losses(self, model, batch):
        return F.cross_entropy(model(batch[0].mul_(2)), batch[1])

    def eval_batch(self, model, batch):
        return {"hits": (model(batch[0]).argmax(1) == batch[1]).sum(), "seen": len(batch[1])}

    def summarize(self, totals):
        return {"accuracy": totals["hits"] / totals["seen"], "seen": totals["seen"]}


def test_overfitting_learns_fixed_samples_by_heart_with_no_alarm(space, make, capsys):
    settings = "data.overfit_samples=11", "train.steps=100", "optim.lr=0.1"
    metrics = make(*settings, kind=Memorizing).fit()
    assert (metrics["val/accuracy"], metrics["val/seen"]) == (1, 11)
    assert metrics["train/loss"] < 0.01
    announced, about_sampler = capsys.readouterr().err.splitlines()
    assert "11 fixed samples" in announced
    assert "sampler is not used" in about_sampler
    with pytest.raises(ConfigError, match="For a new run"):
        make(*settings[1:], kind=Memorizing).fit()
    assert run_dir_of(load_config(None, settings)) != run_dir_of(load_config())


def test_overfitting_is_the_same_on_two_ranks_and_through_a_kill(space, make):
    settings = "data.overfit_samples=3", "log.tensorboard=false"
    make(*settings, "run.dir=alone").fit()
    assert "Resuming" in space.fit(*settings, "data.workers=1", faults("SIGKILL@step:5:1"))
    alone = type(space)(space.folder)
    alone.run = Path("alone")
    space.assert_same_as(alone, 1e-9)
    assert space.rows()[-1]["val/seen"] == 3


def test_overfitting_takes_a_stream_and_refuses_sequences(make):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Squares(5, True).__getitem__, range(5))

    class Own(Toy):
        data = Stream()

        def build_dataset(self, split):
            return self.data if split == "train" else None

    assert make("data.overfit_samples=9", kind=Own).fit()["val/seen"] == 5
    Own.data = Sequences(Squares(8, False), [0] * 8)
    with pytest.raises(ConfigError, match="the same few sequences"):
        make("data.overfit_samples=2", "run.dir=other", kind=Own).fit()


def test_a_detector_is_scored_against_the_boxes_of_the_images_that_it_overfits(make):
    class Perfect(Detector):
        def build_model(self):
            return nn.Linear(1, 1)

        def count_items(self, batch):
            return {}

        def compute_losses(self, model, batch):
            return model.bias.square().sum()

        def eval_batch(self, model, batch):
            ends = batch.box_counts.cumsum()[:-1]
            parts = zip(np.split(batch.boxes, ends), np.split(batch.labels, ends), strict=True)
            found = [Boxes(boxes, labels, np.ones(len(labels))) for boxes, labels in parts]
            return {"detections": list(zip(batch.indices, found, strict=True))}

    data = Path(__file__).parents[1] / "project/release-0.1/data/boxes"
    settings = f"options.data={data}", "options.image_size=64", "options.augment.flip=1"
    trainer = make(*settings, "data.overfit_samples=3", "train.steps=1", kind=Perfect)
    assert trainer.fit()["val/map"] == 1
