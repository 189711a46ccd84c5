"""Kills, exceptions, NaN, unreadable samples and running out of device memory."""

import re

import pytest
import torch
from harness import assert_close, faults
from safetensors.torch import load_file


@pytest.mark.cold
def test_any_rank_may_be_killed_anywhere(space, clean):
    specs = ["SIGKILL@step:1:0", "SIGKILL@eval:3:1", "SIGKILL@score:6:0", "SIGKILL@hook:8:0"]
    output = space.fit(faults(*specs, "SIGSEGV@step:9:1"), "data.workers=1")
    assert "At step 1, rank 0 was killed by SIGKILL" in output
    assert re.search(r"rank 1 was killed by SIGSEGV.*in act at .*subjects.py", output)
    assert [event["step"] for event in space.events("resume")] == [1, 3, 6, 8, 9]
    assert "Traceback" not in output
    space.assert_same_as(clean)


def test_a_lone_rank_falls_back_on_periodic_checkpoints(space, clean):
    specs = faults("sleep1@step:6", "SIGKILL@step:7")
    space.fit(specs, "run.devices=1", "checkpoint.every_steps=4")
    assert [event["step"] for event in space.events("resume")] == [4]
    space.assert_same_as(clean, tolerance=1e-9)


def test_kills_spend_the_budget(space):
    output = space.fit(faults("SIGKILL@step:2:1:always"), "run.max_restarts=3", status=1)
    assert len(space.events("restart")) == 3
    assert "run.max_restarts (3) is spent" in output


def test_an_exception_is_printed_once_and_last(space):
    output = space.fit(faults("raise@step:4:1:always"), "run.devices=3", status=1)
    assert output.count("Traceback") == 1
    assert output.rstrip().endswith('KeyError: "the user\'s own mistake"')
    assert "rank 1 raised KeyError" in output
    assert "Connection" not in output
    assert space.saved_steps() == [4]


def test_non_finite_steps_are_skipped_by_all_whatever_their_kind(space):
    """A NaN loss, a NaN gradient and a matcher that raises each give the same run."""
    output = space.fit(
        faults("nan@step:2:1", "nan_gradient@step:4:0", "matcher@step:6:1"), "run.max_restarts=0"
    )
    loss, gradient, matcher = space.events("skip")
    assert re.search(r"rank 1, the loss 'size' is nan, on samples \d+ \(images/", loss["message"])
    assert "rank 0, the loss is finite, but the gradient of head.bias" in gradient["message"]
    assert (matcher["step"], matcher["rank"]) == (6, 1)
    assert "Skipped steps: 3" in output
    assert [row["step"] for row in space.rows() if row.get("skipped")] == [3, 5, 7]
    space.fit(faults("matcher@step:2", "nan@step:4", "nan@step:6"), "run.devices=1", "run.dir=lone")
    assert_close(space.weights(), load_file(space.folder / "lone/model.safetensors"), 1e-9)


def test_a_nan_input_is_blamed_on_its_rank_and_leaves_the_statistics_clean(space):
    space.fit(faults("nan@sample:9:always"), "checkpoint.every_steps=1", "checkpoint.keep=10")
    for event in space.events("skip"):
        assert event["message"].count("on rank") == 1
        assert "9 (images/0009.png)" in event["message"]
    assert len(space.events("skip")) >= 2
    for file in space.run.glob("checkpoints/*.pt"):
        stored = torch.load(file, weights_only=True)
        tensors = [*stored["model"].values(), *stored["average"]["averages"].values()]
        assert all(tensor.isfinite().all() for tensor in tensors)


def test_past_the_budget_the_first_bad_layer_is_named(space):
    output = space.fit(faults("nan@sample:0+:always"), status=1)
    assert len(space.events("skip")) == 6
    assert "first layer that went bad: backbone.0 (Conv2d), whose input was already" in output
    assert not (space.run / "model.safetensors").exists()


def test_an_unreadable_sample_is_replaced_the_same_way_on_any_ranks(space):
    broken = faults("raise@sample:5:always", "raise@val:2:always")
    output = space.fit(broken, "data.workers=1", "run.devices=1")
    assert len(re.findall(r"train sample 5 \(images/0005.png\).*replaced.*KeyError", output)) == 1
    assert "val/unreadable 1" in output
    assert (space.rows()[-1]["val/seen"], space.rows()[-1]["val/unreadable"]) == (6, 1)
    space.fit(broken, "run.dir=other")
    assert_close(space.weights(), load_file(space.folder / "other/model.safetensors"), 1e-9)


def test_unreadable_samples_have_a_budget(space):
    output = space.fit(faults("raise@sample:12+:always"), status=1)
    assert "more than guards.max_bad_samples (10)" in output


@pytest.mark.parametrize("ranks", [1, 2])
def test_out_of_memory_shrinks_the_pass_and_not_the_batch(space, ranks):
    settings = ["options.norm=false", f"run.devices={ranks}", "run.max_restarts=0"]
    output = space.fit(*settings, faults(f"oom@step:3+:{ranks - 1}:always"))
    assert "train.micro_batch_size=2 and the same global batch of 8. Each pass" in output
    assert "changes BatchNorm's statistics, and any loss that compares or pools" in output
    space.fit(*settings, "run.dir=roomy")
    assert_close(space.weights(), load_file(space.folder / "roomy/model.safetensors"), 1e-9)
