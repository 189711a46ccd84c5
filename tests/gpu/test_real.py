"""What only a CUDA device can show. Two ranks share one GPU over gloo, or have one each on NCCL.

scripts/gpu_check.sh runs these. They pass on simulated GPUs too, under scripts/simulate.sh.
"""

import re

import pytest
import torch
from harness import assert_close, faults, line_of
from safetensors.torch import load_file

pytestmark = pytest.mark.gpu
EXACT = ["train.deterministic=true", "data.workers=1"]
DEEP = "trainer=deep_subjects:Deep"
WATCHED = """
import torch
from subjects import Faulty

class Mine(Faulty):
    def compute_losses(self, model, batch):
        return model.backbone(batch[0]).square().mean()

    def build_model(self):
        return torch.nn.ModuleDict({"backbone": super().build_model().backbone})

    def on_step_end(self):
        is_watched = self.rank == 0 and 4 <= self.step < 9
        torch.cuda.set_sync_debug_mode("warn" if is_watched else "default")
"""


def cpu_weights(space, *settings):
    job = space.start(*settings, "run.devices=1", "run.dir=cpu", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "on the CPU" in job.finish()
    return load_file(space.folder / "cpu/model.safetensors")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_gives_the_cpus_result(space, clean, ranks):
    assert f"on {torch.cuda.get_device_name()}" in space.fit(*EXACT, f"run.devices={ranks}")
    space.assert_same_as(clean, tolerance=1e-9)


def test_cudas_sync_bn_kernels_give_the_cpus_result_on_odd_layers(space):
    space.fit(*EXACT, "trainer=deep_subjects:Odd", "train.channels_last=true")
    assert_close(space.weights(), cpu_weights(space, "trainer=deep_subjects:Odd"), 1e-9)


def test_a_step_synchronises_with_the_host_once(space):
    space.write("mine.py", WATCHED)
    ranks = min(torch.cuda.device_count(), 2)
    settings = ["trainer=mine:Mine", "options.val_size=0", "optim.clip_norm=1"]
    job = space.start(*settings, f"run.devices={ranks}", env={"PYTHONWARNINGS": "always"})
    assert job.finish().count("called a synchronizing CUDA operation") == 5


@pytest.mark.drill
def test_kills_a_stall_and_a_nan_cost_no_work(space):
    nan = "nan@step:1:1:always"
    specs = faults(nan, "SIGKILL@forward:3:1", "SIGKILL@backward:5:0", "hang@forward:7:1")
    output = space.fit(*EXACT, DEEP, "guards.hang_timeout=6", specs)
    assert [event["step"] for event in space.events("resume")] == [3, 5, 7]
    assert re.search(rf"rank 1 +computing.*{line_of('# the line that hangs')}", output)
    assert_close(space.weights(), cpu_weights(space, DEEP, faults("nan@step:1")), 1e-9)


@pytest.mark.drill
def test_real_memory_exhaustion_shrinks_the_pass(space):
    space.fit(DEEP, "run.devices=1", faults("huge@forward:0+:always"))
    assert len(space.events("out_of_memory")) == 2


@pytest.mark.drill
def test_a_batch_norm_layer_on_one_rank_only_is_named(space):
    output = space.fit(DEEP, faults("extra_norm@forward:3:0:always"), status=1)
    assert line_of("the early pass of one rank", "deep_subjects.py") in output
    assert space.saved_steps() == [3]


@pytest.mark.drill
def test_a_label_out_of_range_is_traced_to_its_line(space):
    output = space.fit(DEEP, faults("bad_label@forward:3:1:always"), status=1)
    line = line_of("the bad label", "deep_subjects.py")
    assert re.search(rf"a kernel failed on rank 1's GPU.*{line}", output)
