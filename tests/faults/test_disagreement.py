"""Ranks that differ in config, data or weights, and links that fail at the start."""

import re

import pytest
from harness import assert_close, faults, torchrun, waits

from robusttrain.checkpoint.weights import read_weights

SUBCLASSES = """
import os, time, torch
import torch.distributed as dist
from subjects import Toy

class Shorter(Toy):
    def build_dataset(self, split):
        dataset = super().build_dataset(split)
        del dataset.files[: self.rank]
        return dataset

class Unsorted(Toy):
    def build_dataset(self, split):
        dataset = super().build_dataset(split)
        dataset.files.sort(reverse=self.rank == 1)
        return dataset

class OtherWeights(Toy):
    def build_model(self):
        model = super().build_model()
        model.head.bias.data += self.rank
        return model

class FreezesAlone(Toy):
    def on_step_end(self):
        self.model.head.requires_grad_(self.rank == 0)

class FreezesAnotherOfOneSize(Toy):
    def on_step_end(self):
        norm = self.model.backbone[1]
        (norm.bias if self.rank else norm.weight).requires_grad_(False)

class BrokenLink(Toy):
    '''Stands in for hardware: the first all-reduce damages data, or never ends.'''

    def __init__(self, config):
        super().__init__(config)
        real = dist.all_reduce

        def all_reduce(tensor, **options):
            if os.environ["LINK"] == "wrong":
                tensor[7] += 1
            elif os.environ["RANK"] == "1":
                options["group"] = None
            return real(tensor, **options)

        dist.all_reduce = all_reduce
"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Shorter", r"length: rank 0 has 26, rank 1 has 25"),
        ("Unsorted", r"sample 0: rank 0 has 0000.png, rank 1 has 0025.png"),
        ("OtherWeights", r"head.bias: rank 0 has shape \[3\], mean .*, rank 1 has shape"),
    ],
)
def test_a_different_start_is_refused(space, name, expected):
    space.write("mine.py", SUBCLASSES)
    output = space.fit(f"trainer=mine:{name}", status=2)
    assert len(re.findall(expected, output)) == 1
    assert "Traceback" not in output


def test_a_different_config_is_refused(space):
    space.write(
        "train.py",
        "import os\nfrom robusttrain import load_config\nfrom subjects import Toy\n"
        "Toy(load_config('config.yaml', ['optim.lr=0.' + os.environ['RANK'] + '1'])).fit()\n",
    )
    output = space.launch([*torchrun(2), "train.py"]).finish(1)
    assert "optim.lr: rank 0 has 0.01, rank 1 has 0.11" in output


def test_a_rank_that_freezes_a_module_alone_is_stopped_before_any_sum_is_used(space):
    space.write("mine.py", SUBCLASSES)
    output = space.fit("trainer=mine:FreezesAlone", status=1)
    assert "Freeze and thaw the same parameters on every rank" in output
    assert max(row["step"] for row in space.rows()) == 1


def test_parameters_that_are_frozen_differently_are_named_though_the_sizes_agree(space):
    space.write("mine.py", SUBCLASSES)
    output = space.fit("trainer=mine:FreezesAnotherOfOneSize", status=1)
    assert "backbone.1.bias: rank 0 has requires_grad=True, rank 1 has requires_grad=F" in output
    assert max(row["step"] for row in space.rows()) == 1


def test_weights_that_drift_are_caught_and_not_saved(space):
    output = space.fit(faults("drift@step:4:1"), "checkpoint.every_steps=3", status=1)
    assert re.search(r"By step 6.*drifted apart:\n  head.bias: rank 0 has .* rank 1 has", output)
    assert space.saved_steps() == [3]
    assert read_weights(space.run / "drifted.safetensors").step == 6


def test_drift_is_found_in_the_first_steps(space):
    assert "By step 1, the ranks' weights" in space.fit(faults("drift@step:0:1"), status=1)


def test_drift_never_costs_the_finished_run(space, clean):
    assert "The final weights are rank 0's" in space.fit(faults("drift@step:9:1"))
    assert_close(space.weights(), clean.weights(), 0)


@pytest.mark.parametrize(
    ("link", "expected"), [("wrong", "returned wrong values"), ("dead", "cannot reach each other")]
)
def test_a_bad_first_collective_is_named_before_training(space, link, expected):
    space.write("mine.py", SUBCLASSES)
    space.environment |= waits(probe=15)
    job = space.start("trainer=mine:BrokenLink", "guards.hang_timeout=4", env={"LINK": link})
    output = job.finish(1)
    assert expected in output
    assert "the first all-reduce" in output
    assert not (space.run / "metrics.jsonl").exists()
