"""Any number of ranks, started in any way, against a plain PyTorch loop over the same batches."""

import math
import shutil
import sys

import pytest
import torch
from harness import PYTHON, STEPS, assert_close, faults, torchrun
from once import made_once
from safetensors.torch import load_file
from subjects import IGNORE, Toy, is_rare, new_net
from torch.nn import functional as F

from robusttrain import load_config

TOLERANCE = 1e-9
SETTINGS = ["optim.ema_decay=null", "optim.weight_decay=0.1", "optim.clip_norm=1.5"]
SCRIPT = """
import json, sys
from robusttrain import load_config
from subjects import Toy

class Mine(Toy):
    pass

if __name__ == "__main__":
    print("returned", json.dumps(Mine(load_config("config.yaml", sys.argv[1:])).fit()))
"""
WIDE_AND_COMPLEX = """
import torch
from subjects import Toy

class Mine(Toy):
    def build_model(self):
        weights = torch.zeros(2001, 2001), torch.zeros(3, dtype=torch.complex64)
        return torch.nn.ParameterList(weights)

    def compute_losses(self, model, batch):
        slope = torch.linspace(0.1, 1, 2001)
        return (model[0] * slope).sum() + model[1].real.sum()
"""


def plain_loop(batches, norm=True, name="adamw", frozen_steps=0):
    model = new_net(norm)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = (
        torch.optim.AdamW(groups) if name == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    )
    rows = []
    for step, (images, masks, indices) in enumerate(batches):
        model.backbone.requires_grad_(step >= frozen_steps).train(step >= frozen_steps)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 + math.cos(math.pi * max(step - 1, 0) / (STEPS - 1))) / 2
        logits, pooled = model(images)
        terms = {
            "ce": F.cross_entropy(logits, masks, ignore_index=IGNORE),
            "size": logits.square().mean() / 10,
        }
        if is_rare(indices).any():
            terms["rare"] = (model.rare(pooled[is_rare(indices)]) - 1).square().mean()
        loss = sum(terms.values())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        optimizer.step()
        logged = {**terms, "loss": loss, "brightness": images.mean()}
        rows.append({f"train/{key}": value.item() for key, value in logged.items()})
    return dict(model.state_dict()), rows


def record_batches(folder):
    config = {
        "options": {"record": str(folder)},
        "run": {"dir": str(folder / "run"), "devices": 1},
        "train": {"steps": STEPS, "batch_size": 8},
        "data": {"workers": 0},
    }
    Toy(load_config(config)).fit()


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder, _ = made_once(tmp_path_factory, "batches", record_batches)
    found = [torch.load(file) for file in sorted(folder.glob("*.pt"))]
    halves = {tuple(bool(is_rare(half).any()) for half in b[2].split(4)) for b in found}
    assert {(True, False), (False, True)} & halves, "no step has a term on one rank only"
    assert (False, False) in halves, "no step leaves a branch unused on all ranks"
    return found


def assert_equals_plain_loop(space, batches, **variant):
    weights, rows = plain_loop(batches, **variant)
    assert_close(space.weights(), weights, TOLERANCE)
    logged = [{k: v for k, v in row.items() if k.startswith("train/")} for row in space.rows()]
    assert_close(logged, rows, TOLERANCE)
    assert (space.rows()[-1]["val/seen"], space.rows()[-1]["val/in_order"]) == (7, 1)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (3, 1), (8, 0)])
def test_ranks_and_workers_change_nothing(space, batches, ranks, workers):
    """Three ranks divide neither the batch nor the validation set. Eight have one sample each, and
    outnumber the validation samples."""
    output = space.fit(*SETTINGS, f"run.devices={ranks}", f"data.workers={workers}")
    assert_equals_plain_loop(space, batches)
    assert "Warning" not in output


@pytest.mark.parametrize("how", ["one", "three", "torchrun"])
def test_simulated_gpus_change_nothing(gpus, batches, how):
    gpus.environment |= {"SIM_GPUS": "3", "SIM_LATENCY_MS": "2"}
    start = [*torchrun(2), "-m", "robusttrain"] if how == "torchrun" else PYTHON
    devices = {"one": 1, "three": 3, "torchrun": 2}[how]
    command = [*start, "fit", "config.yaml", *SETTINGS, f"run.devices={devices}", "data.workers=1"]
    output = gpus.launch(command).finish()
    assert f"{'1 rank' if devices == 1 else 'over nccl'}, on Simulated GPU" in output
    assert_equals_plain_loop(gpus, batches)
    assert "Warning" not in output and not gpus.events("restart")


def test_a_large_float32_gradient_is_clipped_alike_on_any_number_of_ranks(space):
    space.write("mine.py", WIDE_AND_COMPLEX)
    settings = ["trainer=mine:Mine", "options.val_size=0", "train.steps=1", "optim.name=sgd"]
    exact = math.sqrt(2001 * torch.linspace(0.1, 1, 2001).double().square().sum() + 3)
    weights = []
    for ranks in (1, 2):
        space.fit(*SETTINGS, *settings, f"run.devices={ranks}")
        assert space.rows()[-1]["grad_norm"] == pytest.approx(exact, rel=1e-6)
        weights.append({name: value.clone() for name, value in space.weights().items()})
        shutil.rmtree(space.run)
    assert_close(*weights, 0)


@pytest.mark.cold  # so that the ranks differ in hash seed and addresses
def test_torchrun(space, batches):
    command = [*torchrun(2), "-m", "robusttrain", "fit", "config.yaml", "data.workers=1"]
    space.launch([*command, *SETTINGS]).finish()
    assert_equals_plain_loop(space, batches)


@pytest.mark.parametrize("how", ["alone", "two ranks", "torchrun"])
def test_fit_from_a_script(space, batches, how):
    space.write("train.py", SCRIPT)
    start = torchrun(2) if how == "torchrun" else [sys.executable]
    devices = f"run.devices={1 if how == 'alone' else 2}"
    output = space.launch([*start, "train.py", *SETTINGS, devices, "data.workers=1"]).finish()
    assert_equals_plain_loop(space, batches)
    assert output.count('returned {"val/accuracy"') == (2 if how == "torchrun" else 1)


@pytest.mark.parametrize(("ranks", "micro"), [(1, 3), (3, 1)])
def test_accumulation(space, batches, ranks, micro):
    space.fit(
        *SETTINGS, "options.norm=false", f"run.devices={ranks}", f"train.micro_batch_size={micro}"
    )
    assert_equals_plain_loop(space, batches, norm=False)


def test_sgd_with_a_backbone_that_thaws_in_channels_last(space, batches):
    space.fit(*SETTINGS, "optim.name=sgd", "train.freeze.backbone=2", "train.channels_last=true")
    assert_equals_plain_loop(space, batches, name="sgd", frozen_steps=6)


def test_resume_in_mid_epoch_on_another_device_count(space, batches):
    settings = [*SETTINGS, faults("SIGTERM@step:3:0")]
    space.fit(*settings, "run.devices=3", status=75)
    assert space.saved_steps() == [4]
    assert "Resuming from step 4" in space.fit(*settings, "run.devices=1", "data.workers=1")
    assert_equals_plain_loop(space, batches)


def test_a_batch_per_device_scales_the_rate_once(space, batches):
    settings = [*SETTINGS, "optim.name=sgd", "optim.lr=0.005", "train.batch_size_per_device=4"]
    settings.append(faults("SIGTERM@step:4:1"))
    assert "scaled by 2: linear" in space.fit(*settings, status=75)
    space.fit(*settings, "run.devices=1")
    assert_equals_plain_loop(space, batches, name="sgd")


def test_without_sync_bn_the_result_differs_and_any_survivor_has_rank_zeros_statistics(
    space, clean
):
    space.fit("train.sync_bn=false", "run.dir=undisturbed")
    space.fit("train.sync_bn=false", faults("SIGKILL@step:5:0"))
    assert_close(space.weights(), load_file(space.folder / "undisturbed/model.safetensors"), 0)
    name = "backbone.1.running_var"
    assert not torch.allclose(space.weights()[name], clean.weights()[name], rtol=0, atol=1e-6)


def test_sync_bn_refuses_unequal_numbers_of_passes(space):
    output = space.fit("run.devices=3", "train.micro_batch_size=1", status=2)
    assert output.count("equally many passes") == 1
    assert "train.batch_size=9" in output
