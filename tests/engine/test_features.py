"""Schedules, averaging, precision, model selection and hooks, on one rank."""

import math

import pytest
import torch
from harness import assert_close, faults
from safetensors.torch import load_file
from subjects import Faulty, new_net
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler

from robusttrain import ConfigError, TrainingStopped, load_config
from robusttrain.optim.defaults import default_optimizer, default_scheduler


class InFloat32(Faulty):
    def build_model(self):
        return super().build_model().float()

    @staticmethod
    def collate(samples, split):
        images, *rest = Faulty.collate(samples, split)
        return [images.float(), *rest]


def rates(make_scheduler, steps=100):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, found = make_scheduler(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 90)),
        ("poly", lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 90, 0.9)),
        ("step", lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [57, 79])),
        ("constant", lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1)),
    ],
)
def test_after_a_tenth_of_warm_up_each_schedule_is_torchs_own(name, reference):
    config = load_config(None, [f"optim.schedule={name}"]).optim
    expected = [step / 10 for step in range(1, 11)] + rates(reference, 90)
    assert rates(lambda o: default_scheduler(o, config, 100)) == pytest.approx(expected)


def test_rates_by_module_and_no_decay_on_norms_or_biases():
    model = new_net()
    settings = ["optim.lr=1", "optim.lr_multipliers={backbone: 0.1, backbone.1: 0.5}"]
    groups = default_optimizer(model, load_config(None, settings).optim).param_groups
    given = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert given[model.backbone[0].weight] == (0.1, 1e-4)
    assert given[model.backbone[1].weight] == (0.5, 0)
    assert (given[model.head.weight], given[model.head.bias]) == ((1, 1e-4), (1, 0))


@pytest.mark.parametrize("key", ["optim.lr_multipliers", "train.freeze"])
def test_a_module_that_does_not_exist_is_refused(make, key):
    with pytest.raises(ConfigError, match=f"{key}.*backbone"):
        make(f"{key}.bakbone=1").fit()


def test_the_final_weights_are_the_moving_average(make, space):
    seen = []

    class Watched(Faulty):
        def on_step_end(self):
            seen.append(self.model.head.weight.detach().clone())

    make("optim.ema_decay=0.4", kind=Watched).fit()
    average = new_net().head.weight.detach()
    for updates, weight in enumerate(seen):
        decay = min(0.4, (1 + updates) / (10 + updates))
        average = decay * average + (1 - decay) * weight
    assert_close(space.weights()["head.weight"], average, 1e-12)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_trains_like_fp32_and_keeps_the_models_dtype(make, space, name, dtype):
    seen = set()

    class Mixed(InFloat32):
        def compute_losses(self, model, batch):
            seen.add(model.head(torch.ones(1, 6, 1, 1, device=self.device)).dtype)
            return super().compute_losses(model, batch)

    exact = make("run.dir=exact", "train.steps=30", kind=InFloat32).fit()
    mixed = make(f"train.precision={name}", "train.steps=30", kind=Mixed).fit()
    assert seen == {dtype}
    assert mixed["train/ce"] == pytest.approx(exact["train/ce"], abs=0.05)
    assert space.weights()["head.weight"].dtype == torch.float32


def test_the_fp16_scale_search_spends_no_budget(make, space):
    class Steep(InFloat32):
        def compute_losses(self, model, batch):
            return 1000 * model(batch[0])[0].float().square().mean()

    make("train.precision=fp16", "train.steps=30", "guards.max_skipped_steps=1", kind=Steep).fit()
    assert len(space.events("overflow")) > 5
    assert not space.events("skip")


def test_the_best_weights_are_kept_and_patience_ends_the_run(make, space):
    at_best = {}

    class Scripted(Faulty):
        def summarize(self, totals):
            if self.step == 2:
                at_best.update({k: v.clone() for k, v in self.model.state_dict().items()})
            return {"error": [5, 3, math.nan, 4, 1][self.step - 1]}

    trainer = make("eval.every_steps=1", "eval.patience=2", kind=Scripted)
    assert (trainer.fit()["val/error"], trainer.step) == (4, 4)
    assert_close(load_file(space.run / "best.safetensors"), at_best, 0)


def test_evaluate_needs_no_run_and_repeats_a_runs_score(make, space):
    untrained = make("run.dir=fresh").evaluate()
    trained = make("train.steps=30").fit()
    assert make("train.steps=30").evaluate()["val/accuracy"] == trained["val/accuracy"]
    assert trained["val/accuracy"] > untrained["val/accuracy"]
    assert space.rows()[-1]["eval"] is True


def test_the_default_evaluation_is_the_loss_whatever_the_batch_size(make):
    class Unscored(Faulty):
        eval_batch, summarize = Faulty.__mro__[2].eval_batch, Faulty.__mro__[2].summarize

    one, other = (make(f"eval.batch_size={size}", kind=Unscored).evaluate() for size in (2, 7))
    assert {"val/loss", "val/ce", "val/rare"} <= set(one)
    assert one == pytest.approx(other)


def test_hooks_writers_and_extra_state_survive_a_resume(make, space):
    rows, epochs = [], []

    class Hooked(Faulty):
        steps_seen = 0

        def build_writers(self):
            return [rows.append]

        def on_epoch_start(self, epoch):
            epochs.append(epoch)

        def on_step_end(self):
            self.steps_seen += 1
            super().on_step_end()

        def on_save_state(self):
            return {"steps_seen": self.steps_seen}

        def on_load_state(self, state):
            self.steps_seen = state["steps_seen"]

    stop = faults("SIGTERM@hook:4")
    with pytest.raises(TrainingStopped):
        make(stop, kind=Hooked).fit()
    resumed = make(stop, kind=Hooked)
    resumed.fit()
    assert (resumed.steps_seen, epochs) == (10, [0, 1, 1, 2, 3])
    assert [row["step"] for row in rows] == list(range(1, 11))


def test_checkpoints_are_taken_by_time_pruned_and_hold_no_code(make, space):
    make("checkpoint.every_seconds=1e-9", "checkpoint.keep=2").fit()
    assert space.saved_steps() == [9, 10]
    stored = torch.load(space.run / "checkpoints/step-00000010.pt", weights_only=True)
    assert stored["model"].keys() == space.weights().keys() == new_net().state_dict().keys()


def test_a_finished_run_is_not_trained_again_and_another_experiment_is_refused(make, space):
    metrics = make().fit()
    before = (space.run / "model.safetensors").read_bytes()
    assert make("log.every_steps=5").fit() == metrics
    with pytest.raises(ConfigError, match=r"optim.lr: was 0.01, is now 0.5"):
        make("optim.lr=0.5").fit()
    assert (space.run / "model.safetensors").read_bytes() == before
    make("run.dir=next", "train.init_from=run", "optim.lr=0", "train.steps=1").fit()
    carried = load_file("next/model.safetensors")["head.weight"]
    assert_close(carried, space.weights()["head.weight"], 0)


def test_a_new_experiment_can_start_from_a_run_that_has_only_checkpoints(make, space):
    with pytest.raises(TrainingStopped):
        make(faults("SIGTERM@step:1"), "optim.ema_decay=null").fit()
    make("run.dir=next", "train.init_from=run", "optim.lr=0", "train.steps=1").fit()
    stored = torch.load(space.run / "checkpoints/step-00000002.pt")["model"]
    assert_close(load_file("next/model.safetensors")["head.weight"], stored["head.weight"], 0)


def test_a_folder_that_is_no_run_or_is_in_use_is_refused(make, space):
    with pytest.raises(ConfigError, match="is not a run"):
        make("run.dir=.").fit()
    space.start("run.devices=1", faults("gate@step:1")).wait_at_gate()
    with pytest.raises(ConfigError, match="another run is live"):
        make().fit()


def test_the_start_says_what_was_resolved_and_the_end_writes_a_report(space):
    output = space.fit("log.report=true", "data.workers=auto")
    for topic in ("devices", "batch", "optimizer", "precision", "SyncBN", "samples"):
        assert f"\n  {topic}" in output
    assert "train/loss" in (space.run / "report.html").read_text("utf-8")
    board = EventAccumulator(str(space.run / "tensorboard")).Reload()
    for name in ("train/loss", "lr", "val/accuracy"):
        logged = {row["step"]: row[name] for row in space.rows() if name in row}
        assert {each.step: each.value for each in board.Scalars(name)} == pytest.approx(logged)
