"""What only a CUDA device can show. Two ranks share one GPU over gloo, or have one each on NCCL."""

import warnings

import pytest
import torch
from harness import faults
from subjects import Faulty

pytestmark = pytest.mark.gpu
EXACT = ["train.deterministic=true", "data.workers=1"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_gives_the_cpus_result(space, clean, ranks):
    assert "cuda" in space.fit(*EXACT, f"run.devices={ranks}")
    space.assert_same_as(clean, tolerance=1e-9)


def test_a_killed_rank_and_a_nan_cost_no_work(space):
    output = space.fit(*EXACT, faults("SIGKILL@step:5:1", "nan@step:2:1:always"))
    assert "restarting (1 of" in output
    assert [row["step"] for row in space.rows()] == list(range(1, 11))
    assert all(tensor.isfinite().all() for tensor in space.weights().values())


def test_real_memory_exhaustion_shrinks_the_pass(make, space):
    class Greedy(Faulty):
        def compute_losses(self, model, batch):
            if len(batch[0]) > 2:
                torch.empty(2**50, dtype=torch.uint8, device=self.device)
            return super().compute_losses(model, batch)

    make(kind=Greedy).fit()
    assert len(space.events("out_of_memory")) == 2


def test_a_step_synchronises_with_the_host_once(make):
    class Counted(Faulty):
        def compute_losses(self, model, batch):
            return model(batch[0])[0].square().mean()

        def on_step_end(self):
            torch.cuda.set_sync_debug_mode("warn" if 4 <= self.step < 9 else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make("options.val_size=0", "optim.clip_norm=1", kind=Counted).fit()
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 5
