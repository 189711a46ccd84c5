"""A denominator from the forward pass, against a plain loop over the whole batches."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import assert_close, faults
from late_counts import sums
from subjects import IGNORE, Squares, new_net
from torch.utils.data import default_collate

from robusttrain import Summed
from robusttrain.engine.losses import LATE_COUNT, late_counts, terms_of
from robusttrain.errors import ConfigError

STEPS = 5
SETTINGS = [f"train.steps={STEPS}", "trainer=late_counts:Mined", "data.shuffle=false"]
SETTINGS += ["train.batch_size=4", "optim.ema_decay=null", "optim.name=sgd"]
SETTINGS += ["optim.schedule=constant", "optim.warmup_steps=0", "optim.weight_decay=0"]
SETTINGS += ["optim.clip_norm=0.85"]


def fit(space, *settings, status=0):
    shutil.copy(Path(__file__).with_name("late_counts.py"), space.folder)
    return space.fit(*SETTINGS, *settings, status=status)


def losses_of(model, indices):
    images, masks, _ = default_collate([Squares(20, False)[index] for index in indices])
    assert any((mask == IGNORE).all() for mask in masks)
    ce, size, count = sums(model(images)[0], masks)
    return ce / count, size / count


def assert_equals_plain_loop(space, norm):
    model, rows = new_net(norm), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(STEPS):
        ce, size = losses_of(model, range(4 * step, 4 * step + 4))
        optimizer.zero_grad()
        (ce + size).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.85)
        optimizer.step()
        rows.append([ce.item(), (ce + size).item(), norm.item(), 0.5])
    assert min(row[2] for row in rows) < 0.85 < max(row[2] for row in rows), "clipping is untested"
    assert_close(space.weights(), dict(model.state_dict()), 1e-9)
    keys = "train/ce", "train/loss", "grad_norm", "train/half"
    assert_close([[row[key] for key in keys] for row in space.rows()], rows, 1e-9)
    assert_close(space.rows()[-1]["val/loss"], sum(losses_of(model.eval(), range(7))).item(), 1e-9)


@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (2, 1)])
def test_accumulation_changes_nothing(space, ranks, micro):
    fit(space, f"run.devices={ranks}", f"train.micro_batch_size={micro}", "options.norm=false")
    assert_equals_plain_loop(space, norm=False)


def test_a_rank_without_the_count_a_kill_and_state_that_changes_on_one_rank(space):
    output = fit(space, "run.devices=3", faults("SIGKILL@hook:4:1"))
    assert len(space.events("restart")) == 1
    assert "rank 1 counted 2." in output and "rank 0 counted 0." in output
    assert_equals_plain_loop(space, norm=True)


def test_on_simulated_gpus(gpus):
    fit(gpus)
    assert_equals_plain_loop(gpus, norm=True)


def test_a_term_with_another_denominator_on_one_rank_stops_all_before_the_update(space):
    output = fit(space, "trainer=late_counts:Mistaken", status=2)
    assert "'ce' is Summed per a count from the forward pass, but 'size' is not" in output
    assert all(step <= 2 for step in space.saved_steps())
    assert [row["step"] for row in space.rows()] == [1, 2]


def test_a_count_that_is_not_finite_is_named_and_its_step_skipped(space):
    fit(space, "trainer=late_counts:Infinite")
    (skip,) = space.events("skip")
    assert "on rank 1, the count that divides 'ce' is inf" in skip["message"]
    assert all(tensor.isfinite().all() for tensor in space.weights().values())


def test_a_large_count_costs_fp16_one_step_at_most(space):
    fit(space, "trainer=late_counts:Large", "train.precision=fp16", "run.devices=1")
    assert [row.get("skipped", 0) for row in space.rows()] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (torch.ones(()), torch.ones(()), "compute it once"),
        (3, 4, "only one"),
        (torch.ones(2), 1, r"shape \[2\]"),
        (None, 1, "one number"),
        (torch.ones((), requires_grad=True), 1, "Detach it"),
    ],
)
def test_wrong_counts_get_the_fix(first, second, said):
    with pytest.raises(ConfigError, match=said):
        late_counts(terms_of({"a": Summed(1.0, first), "b": Summed(1.0, second)}, 1))


@pytest.mark.parametrize("count", [3, 3.0, torch.tensor([3]), torch.tensor(3).bfloat16()])
def test_a_count_is_any_one_number(count):
    terms = {"empty": Summed(0.0, 0), "a": Summed(1.0, count), "b": Summed(2.0, count)}
    found = late_counts(terms_of(terms, 1))[LATE_COUNT]
    assert (found.shape, found.item(), found.element_size() >= 4) == ((), 3, True)
