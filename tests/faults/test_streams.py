"""Iterable datasets."""

import json

import pytest
from harness import assert_close, faults
from safetensors.torch import load_file

SUBCLASSES = """
import torch
import torch.distributed as dist
from subjects import Faulty, Squares

class Stream(torch.utils.data.IterableDataset):
    def __init__(self, sizes, augment, sharded):
        self.sizes, self.source, self.sharded = sizes, Squares(1000, augment), sharded

    def __iter__(self):
        worker, rank = torch.utils.data.get_worker_info(), dist.get_rank()
        start = 100 * rank * self.sharded
        indices = range(start, start + self.sizes[rank])
        for index in indices[worker.id :: worker.num_workers] if worker else indices:
            yield self.source[index]

class Streaming(Faulty):
    sharded = augment = True

    def build_dataset(self, split):
        sizes = [13, 22] if split == "train" else [5, 2]
        return Stream(sizes, self.augment and split == "train", self.sharded)

class Unsharded(Streaming):
    sharded = augment = False

class UnshardedAndAugmented(Streaming):
    sharded = False
"""
EPOCHS = ["trainer=mine:Streaming", "train.epochs=3"]


@pytest.fixture(autouse=True)
def subclasses(space):
    space.write("mine.py", SUBCLASSES)


def test_unequal_streams_end_together_and_the_rest_is_counted(space):
    output = space.fit(*EPOCHS)
    assert "Epoch 0 ends after 3 steps" in output
    assert [event["left_over"] for event in space.events("stream")] == [[1, 10]] * 3
    assert [row["step"] for row in space.rows()] == list(range(1, 10))
    assert [(row["step"], row["val/seen"]) for row in space.rows() if "val/seen" in row] == [
        (3, 7),
        (6, 7),
        (9, 7),
    ]
    assert "same first" not in output


@pytest.mark.slow
def test_a_stream_is_replayed_after_a_kill_and_only_on_the_same_ranks(space):
    settings = ["trainer=mine:Streaming", "data.workers=2"]
    space.fit(*settings, "run.dir=undisturbed")
    settings.append(faults("SIGKILL@step:3:0", "SIGTERM@step:6:1"))
    space.fit(*settings, status=75)
    assert "Set run.devices=2" in space.fit(*settings, "run.devices=1", status=2)
    space.fit(*settings)
    assert_close(space.weights(), load_file(space.folder / "undisturbed/model.safetensors"), 0)
    rows = (space.folder / "undisturbed/metrics.jsonl").read_text().splitlines()
    assert space.rows() == [json.loads(row) for row in rows]


@pytest.mark.parametrize(
    ("name", "what"), [("Unsharded", "batch"), ("UnshardedAndAugmented", "sample")]
)
def test_a_stream_that_is_not_sharded_gets_a_warning(space, name, what):
    output = space.fit(f"trainer=mine:{name}", "train.steps=2")
    assert f"The stream gave ranks 0,1 the same first {what}" in output
