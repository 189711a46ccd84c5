"""A change that a hook makes to the training set reaches the loader workers."""

import contextlib
import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from robusttrain import Trainer
from robusttrain.data.transport import Payload, receive

OFFSET = 0


class Marked(Dataset):
    """Each sample shows the settings that it was read with, and the process that read it."""

    level = 0

    def __init__(self):
        self.mark, self.large = 0, np.zeros(10_000)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([self.mark, self.level, OFFSET, self.large[-1], os.getpid(), index])


class MarkedStream(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (self.inner[index] for index in range(24))


class Watching(Trainer):
    """Three steps an epoch."""

    def build_model(self):
        self.seen = []
        return nn.Linear(1, 1)

    def build_dataset(self, split):
        if split == "train":
            self.data = Marked()
            return self.wrapped(self.data)

    def wrapped(self, data):
        return data

    def compute_losses(self, model, batch):
        self.seen.append(batch.long())
        return model(torch.ones(1)).square().sum()

    def column(self, number):
        return [set(batch[:, number].tolist()) for batch in self.seen]


@pytest.mark.parametrize("wrap", [lambda data: data, MarkedStream], ids=["map", "stream"])
def test_each_kind_of_change_in_on_epoch_start_reaches_the_workers(make, monkeypatch, wrap):
    class Changing(Watching):
        wrapped = staticmethod(wrap)

        def on_epoch_start(self, epoch):
            if epoch == 1:
                self.data.mark = 1
            elif epoch == 2:
                monkeypatch.setattr(Marked, "level", 1)
            elif epoch == 3:
                monkeypatch.setitem(globals(), "OFFSET", 1)
            elif epoch == 4:
                self.data.large[-1] = 1

    trainer = make("data.workers=1", "train.steps=15", kind=Changing)
    trainer.fit()
    for column in range(4):
        assert trainer.column(column) == [{int(step // 3 > column)} for step in range(15)]
    readers = set.union(*trainer.column(4))
    assert os.getpid() not in readers
    assert len(readers) == 1 or wrap is MarkedStream


@pytest.mark.parametrize("steps", [{2, 3, 7}, range(1, 11)], ids=["sometimes", "always"])
def test_a_change_after_a_step_is_used_at_the_next_by_the_same_workers(make, steps):
    class Changing(Watching):
        def on_step_end(self):
            if self.step in steps:
                self.data.mark = self.step

    trainers = [make(f"data.workers={n}", f"run.dir={n}w", kind=Changing) for n in (0, 2)]
    for trainer in trainers:
        trainer.fit()
    marks = [{max(one for one in (0, *steps) if one <= step)} for step in range(10)]
    assert trainers[0].column(0) == trainers[1].column(0) == marks
    assert trainers[0].column(5) == trainers[1].column(5)
    assert len(set.union(*trainers[1].column(4)) - {os.getpid()}) == 2


def test_a_stream_that_changes_at_every_step_goes_on_in_the_rank(make, space):
    class Changing(Watching):
        wrapped = MarkedStream

        def on_step_end(self):
            self.data.mark = self.step

    trainer = make("data.workers=1", "train.batch_size=3", kind=Changing)
    trainer.fit()
    assert trainer.column(0) == [{step} for step in range(10)]
    assert torch.cat(trainer.seen)[:, 5].tolist() == [*range(24), *range(6)]
    (fallback,) = space.events("fallback")
    assert (fallback["step"], "keep changing" in fallback["message"]) == (4, True)


def test_a_dataset_that_holds_its_trainer_sees_what_on_eval_end_set(make):
    class Holding(Marked):
        def __getitem__(self, index):
            self.mark = self.trainer.level
            return super().__getitem__(index)

    class Holder(Watching):
        level = 0

        def build_dataset(self, split):
            data = Holding()
            data.trainer = self
            return data

        def eval_batch(self, model, batch):
            return {"level": batch[:, 0].sum()}

        def on_eval_end(self, metrics):
            self.level = metrics["val/level"] / 24 + 1

    trainer = make("data.workers=1", "eval.every_steps=4", kind=Holder)
    trainer.fit()
    assert trainer.column(0) == [{step // 4} for step in range(10)]
    assert os.getpid() not in set.union(*trainer.column(4))


def test_a_hook_that_changes_nothing_keeps_the_workers_and_their_prefetch(make):
    class Counting(Marked):
        def __getitem__(self, index):
            self.mark += 1  # a new copy would start again at 0
            return super().__getitem__(index)

    class Idle(Watching):
        def wrapped(self, data):
            return Counting()

        def on_epoch_start(self, epoch):
            self.latest = epoch

    trainer = make("data.workers=1", kind=Idle)
    trainer.fit()
    assert torch.cat(trainer.seen)[:, 0].tolist() == list(range(1, 81))


def test_unchanged_large_arrays_are_not_copied_again():
    def inode(payload):
        return os.fstat(payload.file.fileno()).st_ino

    data = {"first": np.arange(70_001.0), "second": torch.arange(50_000), "mark": 0}
    ours, theirs = multiprocessing.Pipe()
    with contextlib.ExitStack() as stack:

        def pack(earlier):
            payload = stack.enter_context(contextlib.closing(Payload(data, True, True, earlier)))
            payload.send(ours)
            torch.testing.assert_close(receive(theirs), data, rtol=0, atol=0)
            return payload

        same = pack(first := pack(None))
        data["mark"] = 1
        marked = pack(same)
        data["second"][-1] = 0
        edited = pack(marked)
        assert [one.has_changed for one in (same, marked, edited)] == [False, True, True]
        assert inode(first) == inode(marked) != inode(edited)
