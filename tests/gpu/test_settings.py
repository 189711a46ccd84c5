"""Launches and host syncs of a step on simulated GPUs, and the choice of kernels and precision."""

import json
import re
import sys

from harness import faults

FLAGS = """
import json, os, torch, torch.distributed as dist
from subjects import Faulty

def flags():
    return {
        "tuning": torch.backends.cudnn.benchmark,
        "fused attention": torch.backends.cuda.flash_sdp_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cublas": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }

def note(when):
    with open("flags.jsonl", "a") as file:
        print(json.dumps([when, flags()]), file=file)

start = dist.init_process_group
dist.init_process_group = lambda *a, **k: note("connecting") or start(*a, **k)

class Mine(Faulty):
    def compute_losses(self, model, batch):
        note(f"step {self.step}")
        losses = super().compute_losses(model, batch)
        grid = batch[0].new_zeros(len(batch[0]), 1, 1, 2)
        sampled = torch.grid_sampler_2d(model.backbone[0](batch[0]), grid, 0, 0, True)
        return {**losses, "sampled": sampled.mean()}

    def eval_batch(self, model, batch):
        note("evaluating")
        return super().eval_batch(model, batch)
"""
IN_FLOAT32 = """
from subjects import Toy

class Mine(Toy):
    def build_model(self):
        return super().build_model().float()

    def compute_losses(self, model, batch):
        return model(batch[0].float())[0].float().square().mean() * 1e6
"""
WITHOUT_HASH_STORE = """
import torch.distributed as dist
from robusttrain import load_config
from subjects import Toy

del dist.HashStore
Toy(load_config("config.yaml", ["run.devices=1", "train.steps=2"])).fit()
"""


def flags(gpus):
    """The latest flags of each phase."""
    return dict(map(json.loads, (gpus.folder / "flags.jsonl").read_text().splitlines()))


def test_a_sync_bn_layer_takes_no_more_operations_than_torchs_and_no_host_sync(gpus):
    counts = []
    for layers in (1, 11):
        settings = [f"options.layers={layers}", f"run.dir={layers}", "options.val_size=0"]
        gpus.fit("trainer=deep_subjects:Counted", "train.steps=6", *settings)
        counts.append(json.loads((gpus.folder / "counts-0.json").read_text()))
    few, many = counts
    # Our layer takes 9 launches, and torch's takes 13. Both need 1 more to count the batches, and
    # 2 for DDP to copy the gradients into its bucket.
    assert (many["launches"] - few["launches"]) / 10 == 9 + 1 + 2
    assert sum(many["syncs"].values()) == 1, many["syncs"]


def test_time_spent_in_collectives_gets_a_notice_with_the_settings(gpus):
    gpus.environment["SIM_LATENCY_MS"] = "100"
    gpus.fit("options.val_size=0", "train.steps=12")
    (event,) = gpus.events("slow_collectives")
    assert re.search(r"\d+% of each step in collectives.*train.batch_size", event["message"])
    assert "train.sync_bn=false" in event["message"]


def test_determinism_is_set_before_the_groups_and_what_stays_inexact_is_named_once(gpus):
    gpus.write("mine.py", FLAGS)
    output = gpus.fit("trainer=mine:Mine", "train.deterministic=true", "train.steps=3")
    exact = {"tuning": False, "fused attention": False, "deterministic": True, "cublas": ":4096:8"}
    assert flags(gpus)["connecting"] == flags(gpus)["step 0"] == exact
    assert len(re.findall(r"but grid_sampler_2d_backward\w* has no deterministic", output)) == 1
    assert "UserWarning" not in output


def test_cudnn_tunes_in_the_first_step_alone(gpus):
    gpus.write("mine.py", FLAGS)
    output = gpus.fit("trainer=mine:Mine", "run.devices=1", "train.steps=3")
    assert "train.deterministic=true" in output
    assert [when for when, found in flags(gpus).items() if found["tuning"]] == ["step 0"]


def test_bf16_is_refused_on_a_card_that_emulates_it_unless_the_run_has_begun(gpus):
    settings = ["train.precision=bf16", "run.devices=1", faults("SIGTERM@step:7")]
    gpus.fit(*settings, status=75)
    gpus.environment["SIM_CAPABILITY"] = "75"
    assert "with it emulated" in gpus.fit(*settings)
    assert "bf16, which this GPU lacks" in gpus.fit(*settings, "run.dir=new", status=2)


def test_a_run_that_the_fp16_scaler_skips_throughout_says_so(gpus):
    gpus.write("mine.py", IN_FLOAT32)
    settings = ["train.precision=fp16", "train.steps=3", "options.val_size=0", "run.devices=1"]
    output = gpus.fit("trainer=mine:Mine", *settings, status=1)
    assert "None of the 3 steps changed the model: fp16 gradients overflowed" in output


def test_one_device_needs_no_hash_store_which_windows_lacks(space):
    assert "Finished at step 2" in space.launch([sys.executable, "-c", WITHOUT_HASH_STORE]).finish()
