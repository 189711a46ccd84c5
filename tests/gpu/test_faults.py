"""Faults on two simulated GPUs. The host runs ahead of a GPU, so it blocks far from the cause."""

import os
import re
import signal
import time

import pytest
from harness import PYTHON, assert_close, faults, line_of, shared_run, torchrun
from safetensors.torch import load_file

DEEP = "trainer=deep_subjects:Deep"
QUICK = "guards.hang_timeout=8"
# Shorter than the model's forward pass, as a real queue of 1,024 is for a real model.
SHORT_QUEUE = {"SIM_QUEUE": "32", "SIM_PATIENCE": "3"}


def deep_line(comment):
    return line_of(comment, "deep_subjects.py")


@pytest.fixture(autouse=True)
def short_queue(gpus):
    gpus.environment |= SHORT_QUEUE


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, simulator):
    return shared_run(tmp_path_factory, "undisturbed", DEEP, environment=simulator)


def resumed_from(workspace):
    return [event["step"] for event in workspace.events("resume")]


@pytest.mark.cold
@pytest.mark.slow
def test_the_survivor_of_a_kill_saves_the_last_step(gpus, undisturbed):
    late = ["sleep6@forward:2:1", "SIGKILL@forward:2:1"]  # by then, the other's queue is full
    specs = faults(*late, "SIGKILL@step:4:0", "SIGKILL@backward:7:0")
    output = gpus.fit(DEEP, specs)
    assert "At step 2, rank 1 was killed by SIGKILL" in output
    assert resumed_from(gpus) == [2, 4, 7]
    assert "launch queue full" in gpus.simulator_log.read_text()
    assert not gpus.events("skip")
    gpus.assert_same_as(undisturbed)


def test_partial_sums_from_another_ranks_abort_are_never_committed(gpus, undisturbed):
    gpus.environment["SIM_PARTIAL_SUMS"] = "1"
    specs = faults("abort@backward:4:1", "sleep4@aborted:4:1", "SIGKILL@aborted:4:1")
    gpus.fit(DEEP, specs, "log.every_steps=100")  # a logged step has one more exchange
    assert resumed_from(gpus) == [4]
    assert_close(gpus.weights(), undisturbed.weights(), 0)


@pytest.mark.slow
def test_a_stall_is_blamed_on_its_rank_or_the_link_and_not_on_a_blocked_rank(gpus, undisturbed):
    gpus.fit(DEEP, QUICK, faults("hang@forward:3:1", "hang@backward:5:0", "dead_link@forward:7:1"))
    first, second, third = (event["message"] for event in gpus.events("restart"))
    hang = line_of("# the line that hangs")
    assert re.search(rf"rank 1 +computing.*{hang}\n  rank 0 +waiting for rank 1", first)
    assert re.search(rf"rank 0 +computing.*{hang}\n  rank 1 +waiting for rank 0", second)
    assert "the ranks cannot reach each other" in third
    assert resumed_from(gpus) == [3, 5, 7]
    gpus.assert_same_as(undisturbed)


def test_under_torchrun_a_kill_costs_no_work(gpus, undisturbed):
    command = [*torchrun(2, "--max-restarts=1"), "-m", "robusttrain", "fit", "config.yaml", DEEP]
    assert "rank 0 was killed" in gpus.launch([*command, faults("SIGKILL@forward:5:0")]).finish()
    assert resumed_from(gpus) == [5]
    gpus.assert_same_as(undisturbed)


def test_a_blocked_rank_frees_itself_when_the_watcher_is_gone(gpus):
    job = gpus.start(DEEP, QUICK, faults("gate@forward:4:1"))
    job.wait_at_gate()
    os.kill(job.process.pid, signal.SIGSTOP)
    job.wait_for(lambda: gpus.saved_steps() == [4], "the rescue checkpoint")


def test_nan_is_skipped_by_all_as_on_one_cpu(gpus, space):
    output = gpus.fit(DEEP, faults("nan@step:2:1", "nan_gradient@step:4:0", "matcher@step:6:1"))
    assert "rank 1, the loss 'size' is nan" in output
    assert "rank 0, the loss is finite, but the gradient of head.bias" in output
    space.fit(DEEP, faults("nan@step:2", "nan@step:4", "nan@step:6"), "run.devices=1")
    gpus.assert_same_as(space, tolerance=1e-9)


def test_out_of_device_memory_shrinks_the_pass(gpus):
    output = gpus.fit(DEEP, "train.steps=4", faults("huge@forward:0+:1:always"))
    assert "train.micro_batch_size=2 and the same global batch of 8" in output
    gpus.fit(DEEP, "train.steps=4", "train.micro_batch_size=2", "run.dir=roomy")
    assert_close(gpus.weights(), load_file(gpus.folder / "roomy/model.safetensors"), 0)


@pytest.mark.parametrize("queue", ["32", "100000"], ids=["blocked by it", "past it"])
def test_a_batch_norm_layer_on_one_rank_only(gpus, queue):
    gpus.environment["SIM_QUEUE"] = queue
    gpus.fit(DEEP, faults("extra_norm@forward:3:0:always"), status=1)
    text, early = gpus.diagnosis(), deep_line("the early pass of one rank")
    assert re.search(rf"rank 0 +waits in SyncBN layer backbone.1, .*{early}", text)
    assert re.search(r"rank 1 +never came.*subjects.py:\d+", text)
    assert "train.sync_bn_exclude" in text
    assert (gpus.saved_steps(), gpus.events("stall")) == ([3], [])


@pytest.mark.parametrize("before", [[], ["own_sum@forward:1:always"]], ids=["first", "later"])
def test_a_collective_on_one_rank_only(gpus, before):
    """NCCL connects in the first call, which blocks. A later one returns at once."""
    gpus.fit(DEEP, QUICK, faults(*before, "own_sum@forward:3:1:always"), status=1)
    text, stray = gpus.diagnosis(), deep_line("the stray on the GPU")
    assert re.search(rf"rank 1 +waiting in its own torch.distributed.all_reduce.*{stray}", text)
    assert re.search(r"rank 0 +never came.*subjects.py:\d+", text)
    assert (gpus.saved_steps(), gpus.events("restart")) == ([3], [])


@pytest.mark.slow
def test_a_hang_while_connecting_is_explained_and_the_fallback_works(gpus, undisturbed):
    """On default settings. The times are the watcher's limits, so a busy machine gives the same."""
    gpus.environment["SIM_INIT_HANG"] = "1"
    output = gpus.fit(DEEP)
    (stall,), (restart,), (fallback,) = map(gpus.events, ("stall", "restart", "fallback"))
    assert re.search(r"no progress for 3\d s: the ranks cannot reach each other", stall["message"])
    assert "waiting in the first all-reduce (gradient group, nccl)" in output
    assert re.search(r"for 6\d s.*again with NCCL_P2P_DISABLE=1", restart["message"], re.S)
    assert "The ranks work with NCCL_P2P_DISABLE=1" in fallback["message"]
    gpus.assert_same_as(undisturbed)


def test_a_failed_kernel_is_traced_to_its_line(gpus):
    output = gpus.fit(
        DEEP, faults("bad_label@forward:2:1", "bad_label@forward:6:0:always"), status=1
    )
    assert "did not fail again at step 2. Going on without CUDA_LAUNCH_BLOCKING=1" in output
    line = deep_line("the bad label")
    assert re.search(rf"At step 6, a kernel failed on rank 0's GPU.*{line}. The usual", output)
    assert (output.count("Traceback"), len(gpus.events("restart"))) == (1, 2)
    assert "SIGABRT" not in output
    assert "frame #" not in output
    assert gpus.saved_steps()[-1] == 6


def test_a_failed_kernel_is_not_taken_for_a_lack_of_memory(gpus):
    specs = faults("bad_label@forward:1:always", "cublas@forward:1:always")
    output = gpus.fit(DEEP, "run.devices=1", specs, status=1)
    assert deep_line("the bad label") in output
    assert not gpus.events("out_of_memory")


def test_a_cuda_error_that_leaves_the_gpu_usable_costs_no_work(gpus):
    output = gpus.fit(DEEP, "run.devices=1", "train.steps=4", faults("bad_launch@forward:3"))
    assert resumed_from(gpus) == [3]
    assert "CUDA_LAUNCH_BLOCKING" not in output


def test_a_second_ctrl_c_in_a_script_ends_cleanly_after_the_abort(gpus):
    script = "from robusttrain import load_config\nfrom deep_subjects import Deep\nimport sys\n"
    gpus.write("train.py", script + "Deep(load_config('config.yaml', sys.argv[1:])).fit()\n")
    job = gpus.launch([*torchrun(2), "train.py", faults("gate@step:3:always")])
    job.wait_at_gate()
    ranks = [p for p in job.processes() if p.ppid() == job.process.pid]
    for _ in range(2):
        time.sleep(1.5)
        for rank in ranks:
            rank.send_signal(signal.SIGINT)
    output = job.finish(1)
    assert "TrainingStopped: Stopped on Ctrl-C. Step 3 is saved" in output
    assert "destroy_process_group" not in output


@pytest.mark.slow
def test_deeplab_loses_a_rank_and_resumes_with_the_same_bits(gpus, shared_data, request):
    """With a launch queue of the real depth."""
    del gpus.environment["SIM_QUEUE"]
    gpus.write("mine.py", KILLED_DEEPLAB)
    config = request.config.rootpath / "configs/deeplab.yaml"
    command = [*PYTHON, "fit", config, "trainer=mine:Mine", f"options.data={shared_data / 'wbc'}"]
    command += ["options.image_size=32", "options.pretrained=false", "train.steps=4"]
    command += ["train.batch_size=4", "data.workers=0", "log.every_steps=1", "log.report=false"]
    command += ["options.backbone=test_resnet"]
    assert "over nccl" in gpus.launch([*command, "run.dir=run"]).finish()
    assert resumed_from(gpus) == [2]
    gpus.launch([*command, "run.dir=clean"]).finish()
    assert_close(gpus.weights(), load_file(gpus.folder / "clean/model.safetensors"), 0)


KILLED_DEEPLAB = """
from robusttrain.recipes.deeplab import DeepLab
from subjects import strike

class Mine(DeepLab):
    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def compute_losses(self, model, batch):
        list(strike(["SIGKILL@step:2:1"], "step", self.step, self.rank))
        return super().compute_losses(model, batch)
"""
