"""timm's schedulers, and schedules that do not fit the run."""

import math
import os
import signal

import cases
import pytest
import torch
from harness import assert_close
from safetensors.torch import load_file
from timm import scheduler as timm
from torch.optim import lr_scheduler as lr

from robusttrain import ConfigError, TrainingStopped
from robusttrain.optim.schedule import Schedule
from robusttrain.optim.schedule_check import unit_mistake

pytestmark = pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.02, momentum=0.9)


def warmed(o, warmup, length):
    parts = [lr.LinearLR(o, 0.1, total_iters=warmup), lr.CosineAnnealingLR(o, length - warmup)]
    return lr.SequentialLR(o, parts, [warmup])


# Each takes the optimizer, the run's length, and an epoch's length, in the unit it is written in.
SCHEDULES = {
    "step": lambda o, n, epoch: lr.StepLR(o, n // 3),
    "milestones": lambda o, n, epoch: lr.MultiStepLR(o, [n // 2, n * 3 // 4]),
    "one milestone": lambda o, n, epoch: lr.MultiStepLR(o, [n * 2 // 3]),
    "cosine": lambda o, n, epoch: lr.CosineAnnealingLR(o, n, 1e-5),
    "exponential": lambda o, n, epoch: lr.ExponentialLR(o, 0.9 ** (1 / epoch)),
    "halving": lambda o, n, epoch: lr.StepLR(o, 2 * epoch, 0.5),
    "poly": lambda o, n, epoch: lr.PolynomialLR(o, n, 0.9),
    "linear": lambda o, n, epoch: lr.LambdaLR(o, lambda t: 1 - t / n),
    "lambda poly": lambda o, n, epoch: lr.LambdaLR(o, lambda t: (1 - t / n) ** 0.9),
    "yolo": lambda o, n, epoch: lr.LambdaLR(o, lambda t: 0.55 + 0.45 * math.cos(t * math.pi / n)),
    "one cycle": lambda o, n, epoch: lr.OneCycleLR(o, 0.1, total_steps=n),
    "sequential": lambda o, n, epoch: warmed(o, 2 * epoch, n),
    "restarts": lambda o, n, epoch: lr.CosineAnnealingWarmRestarts(o, 5 * epoch),
    "timm": lambda o, n, epoch: timm.CosineLRScheduler(o, n, 1e-4, t_in_epochs=False),
}
ALWAYS_RIGHT = {
    "warm-up only": lambda o, n, epoch: lr.LinearLR(o, 0.1, total_iters=5),
    "constant": lambda o, n, epoch: lr.LambdaLR(o, lambda t: 1),
    "inverse root": lambda o, n, epoch: lr.LambdaLR(o, lambda t: (t + 1) ** -0.5),
    "cyclic": lambda o, n, epoch: lr.CyclicLR(o, 1e-4, 0.1, step_size_up=epoch),
    "restarts each epoch": lambda o, n, epoch: lr.CosineAnnealingWarmRestarts(o, epoch),
    "timm in epochs": lambda o, n, epoch: timm.CosineLRScheduler(o, n // epoch),
    "plateau": lambda o, n, epoch: lr.ReduceLROnPlateau(o),
}
RUNS = [(12, 40), (30, 25)]  # epochs, and steps in each


def mistake(scheduler, epochs, per_epoch):
    return unit_mistake(Schedule(scheduler, per_epoch), object(), epochs * per_epoch)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_in_epochs_is_caught(name):
    for epochs, per_epoch in RUNS:
        found = mistake(SCHEDULES[name](optimizer(), epochs, 1), epochs, per_epoch)
        assert "written in epochs" in str(found), (epochs, per_epoch)


@pytest.mark.parametrize("name", SCHEDULES | ALWAYS_RIGHT)
def test_a_schedule_in_steps_passes(name):
    for epochs, per_epoch in [*RUNS, (5, 4), (20, 4), (40, 1), (20, 2), (20, 10), (3, 100)]:
        made = (SCHEDULES | ALWAYS_RIGHT)[name](optimizer(), epochs * per_epoch, per_epoch)
        assert mistake(made, epochs, per_epoch) is None, (epochs, per_epoch)


def test_a_timm_schedule_in_steps_that_is_stepped_by_epochs_is_caught():
    assert "t_in_epochs=False" in mistake(timm.CosineLRScheduler(optimizer(), 480), 12, 40)


def test_the_preview_leaves_the_scheduler_and_its_closures_alone():
    calls, real = [], optimizer()
    scheduler = lr.LambdaLR(real, lambda step: calls.append(step) or 0.5 ** len(calls))
    assert mistake(scheduler, 12, 40)
    assert (calls, scheduler.last_epoch, real.param_groups[0]["lr"]) == ([0], 0, 0.01)


def test_per_epoch_is_told_before_the_first_step_and_trains_as_written(case, space):
    case(kind=cases.PerEpoch).fit()
    (event,) = space.events("doubt")
    assert event["step"] == 0 and "StepLR seems to be written in epochs" in event["message"]
    expected = [0.02 * 0.1 ** (step // 3) for step in range(20)]
    assert [row["lr"] for row in space.rows()] == pytest.approx(expected)


def test_a_plateau_mode_is_compared_with_the_metric(case, space):
    class Fitting(cases.Plateau, cases.Distance):
        pass

    case(kind=cases.Plateau).fit()
    (event,) = space.events("doubt")
    assert "mode='min', but it is fed val/accuracy, which rises" in event["message"]
    case("run.dir=fitting", kind=Fitting).fit()
    assert not (space.folder / "fitting/events.jsonl").exists()


TIMM = {
    "steps": lambda o: cases.TimmSchedule.build_scheduler(None, o, 20),
    "epochs": lambda o: timm.CosineLRScheduler(o, 5, warmup_t=2, warmup_lr_init=1e-3),
    "plateau": lambda o: timm.PlateauLRScheduler(
        o, patience_t=1, warmup_t=1, warmup_lr_init=1e-3, threshold=9, noise_range_t=2
    ),
}


@pytest.mark.parametrize("name", TIMM)
def test_timms_schedulers_follow_timms_own_loop_through_a_resume(case, space, name):
    class Timm(cases.Base):
        def build_scheduler(self, optimizer, total_steps):
            return TIMM[name](optimizer)

        def on_step_end(self):
            if self.step == 13 and self.run_dir.name == "run":
                os.kill(os.getpid(), signal.SIGTERM)

    case("run.dir=straight", kind=Timm).fit()
    with pytest.raises(TrainingStopped):
        case(kind=Timm).fit()
    case(kind=Timm).fit()
    assert_close(space.weights(), load_file("straight/model.safetensors"), 0)
    rows, reference = space.rows(), TIMM[name](plain := optimizer())
    for step, row in enumerate(rows, 1):
        assert row["lr"] == plain.param_groups[0]["lr"]
        reference.step_update(step)
        if step % 4 == 0:
            reference.step(step // 4, row["val/accuracy"])
    assert len({row["lr"] for row in rows}) >= 4 and not space.events("doubt")


def test_what_is_no_scheduler_is_refused():
    with pytest.raises(ConfigError, match="returned tuple"):
        Schedule((TIMM["epochs"](optimizer()), 5), 4)
