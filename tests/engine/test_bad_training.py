"""Spikes, divergence, and the way that the monitored metric is taken."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import cases
import pytest
import torch
from harness import PYTHON, assert_close, faults
from safetensors.torch import load_file

from robusttrain import DataError, TrainingFailed, TrainingStopped
from robusttrain.checkpoint.weights import read_weights
from robusttrain.config.schema import GuardsConfig
from robusttrain.engine.direction import known_mode
from robusttrain.engine.spikes import Scale
from robusttrain.engine.trends import LossTrend, ScoreTrend

SGD = ["optim.name=sgd", "optim.lr=0.1", "train.epochs=20"]
FACTOR = GuardsConfig().spike_factor
# The loss, the gradient norm and the scores of the bundled recipes, as real runs logged them.
TRACES = json.loads(Path(__file__).with_name("recipe_traces.json").read_text())


def largest_excess(values):
    scale, found = Scale(), []
    for value in values:
        found.append(scale.excess(value))
        scale.add(value)
    return max(found)


def diverged_steps(losses):
    trend, found = LossTrend(), []
    for step, loss in enumerate(losses):
        trend.add(loss, len(losses), step == len(losses) - 1)
        found += [step] * trend.has_diverged
    return found


def collapses(scores, lower=False):
    trend, found = ScoreTrend(), False
    for number, score in enumerate(scores, 1):
        trend.add(score if lower else -score, 1.0, lower, number == len(scores))
        found |= trend.has_collapsed
    return found


def steps_of(space, kind):
    return [event["step"] for event in space.events(kind)]


@pytest.mark.parametrize("name", TRACES)
def test_the_recipes_stay_far_from_every_limit(name):
    trace = TRACES[name]
    assert max(largest_excess(trace["loss"]), largest_excess(trace["grad_norm"])) < FACTOR / 2
    assert not diverged_steps(trace["loss"]) and not collapses(trace["score"])
    assert largest_excess([*trace["loss"], 300 * trace["loss"][0]]) > FACTOR
    assert diverged_steps([*trace["loss"], *[trace["loss"][0] * 3] * 60])


HEALTHY = {
    "heavy tails": lambda r, step: r.lognormvariate(0, 1),
    "empty batches": lambda r, step: r.choice([0, 0, r.uniform(1, 2)]),
    "nearly empty batches": lambda r, step: r.uniform(1, 2) * r.choice([0.02, 1]),
    "near zero, then hard samples": lambda r, step: 0.9**step + 1e-9 + 2 * (step % 150 == 149),
    "near zero, then less near": lambda r, step: 0.9**step + (1e-2 if step > 300 else 1e-9),
    "either sign": lambda r, step: r.gauss(0, 1),
    "falling through zero": lambda r, step: 2 - step / 100 + r.gauss(0, 0.2),
    "warm restarts": lambda r, step: 2 * 0.97**step + 0.6 * 0.95 ** (step % 200),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_unusual_but_healthy_losses_raise_no_alarm(name):
    for generator in map(random.Random, range(5)):
        losses = [HEALTHY[name](generator, step) for step in range(500)]
        assert largest_excess(losses) < FACTOR and not diverged_steps(losses)


FALLING = [0.1 + 0.6 * 0.9**step for step in range(60)]


@pytest.mark.parametrize(
    "losses",
    [
        [*FALLING, *[0.69] * 20],  # back to chance
        [*FALLING, *(2.0**step for step in range(10))],  # in the very last steps
        [*FALLING, *(0.1 + step / 50 for step in range(100))],
        [*(loss - 3 for loss in FALLING), *[1.0] * 20],
        [0.7, 8, 120, 9e3, 2e5, 3e7, 33, 2, *[30.0] * 12],  # at once
    ],
)
def test_kinds_of_divergence(losses):
    found = diverged_steps(losses)
    assert found == list(range(found[0], len(losses)))
    assert found[0] >= min(len(FALLING), len(losses) - 1)


def test_a_collapse_is_told_from_noise_and_overfitting():
    assert collapses([0.9, 0.95, 0.5, 0.5, 0.6]) and collapses([0.2, 0.4, 0.0])
    assert collapses([0.9, 0.95, float("nan")]) and collapses([5, 1, 9, 9], lower=True)
    assert not collapses([0.5, 0.8, 0.3, 0.85])  # one dip
    assert not collapses([0.01, 0.04, 0.005, 0.01, 0.2])
    assert not collapses([0.6, 0.45, 0.7, 0.5, 0.75, 0.5, 0.5])
    assert not collapses([0.6, 0.3, 0.4, 0.5, 0.7], lower=True)


class Calm(cases.Spike):
    def losses(self, model, images, masks):
        return self.changed(cases.Base.losses(self, model, images, masks))

    def changed(self, loss):
        return loss


def test_a_spike_is_skipped_and_named_also_just_after_a_kill(space, case):
    class WithoutIt(Calm):
        def changed(self, loss):
            return loss * float("nan") if self.step == 40 else loss

    settings = ["trainer=cases:Spike", *SGD, "data.workers=0", "data.shuffle=false"]
    output = space.start(*settings, env={"KILL_AT": "39"}).finish()
    (event,) = space.events("skip")
    assert (event["step"], event["rank"], event["samples"]) == (40, 1, [4, 5, 6, 7])
    assert "It comes from rank 1, on samples 4, 5, 6, 7. " in output
    assert space.events("restart") and "went wrong" not in output
    case(*SGD, "data.shuffle=false", "run.dir=alone", kind=WithoutIt).fit()
    assert_close(space.weights(), load_file("alone/model.safetensors"), 1e-12)
    # The guard's history is that of the global loss, whatever the number of ranks.
    history = torch.load(max(space.run.glob("checkpoints/*")))["progress"]["usual_loss"]["recent"]
    logged = [row["train/loss"] for row in space.rows() if "skipped" not in row]
    assert history == pytest.approx(logged[-len(history) :], rel=1e-12)


STEEP = """
import cases

class Steep(cases.Base):
    def losses(self, *arguments):
        loss = super().losses(*arguments)  # it keeps its value, and gets another gradient
        return loss + (loss - loss.detach()) * 1e5 * (self.step == 18 and self.rank == 1)
"""


def test_a_wild_gradient_is_traced_to_its_rank_in_micro_batches(space, case):
    space.write("steep.py", STEEP)
    settings = ["trainer=steep:Steep", "data.workers=0", "train.micro_batch_size=2"]
    space.fit(*settings, "optim.clip_norm=1")
    (event,) = space.events("skip")
    assert (event["step"], event["rank"]) == (18, 1) and "its gradient norm" in event["message"]


def test_a_wild_batch_that_batch_norm_hides_does_not_reach_its_statistics(case, space):
    class OneRaw(cases.Images):
        def augment(self, image, index):
            return image * (255 if index == 149 else 1)

    class Raw(cases.Base):
        def training_set(self):
            return OneRaw(160)

    metrics = case(
        "train.micro_batch_size=4", "data.shuffle=false", "train.epochs=1", kind=Raw
    ).fit()
    (event,) = space.events("skip")
    assert (event["step"], event["samples"]) == (18, [148, 149, 150, 151])
    assert space.weights()["1.running_var"].max() < 2 and metrics["val/accuracy"] > 0.8


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wild_loss_is_named_whatever_its_gradient_unless_switched_off(case, space, precision):
    class Wild(Calm):
        def build_model(self):
            return super().build_model().float()

        def build_dataset(self, split):
            return super().build_dataset(split) if split == "train" else None

        def losses(self, model, images, masks):
            loss = super().losses(model, images.float(), masks)
            return {17: loss + 1e4, 18: loss * 1e6}.get(self.step, loss)

    case(f"train.precision={precision}", kind=Wild).fit()
    assert steps_of(space, "skip") == [17, 18]
    shutil.rmtree(space.run)
    case(f"train.precision={precision}", "guards.spike_factor=null", kind=Wild).fit()
    assert not space.events("skip")


def test_a_lasting_change_of_scale_costs_the_budget_and_no_more(case, space, capfd):
    class Rescaled(Calm):
        def changed(self, loss):
            return loss * (1000 if self.step >= 20 else 1)

    metrics = case("train.epochs=20", "guards.max_spikes=2", kind=Rescaled).fit()
    assert (steps_of(space, "skip"), steps_of(space, "spikes_taken")) == ([20, 21], [22])
    assert metrics["val/accuracy"] > 0.9 and "went wrong" not in capfd.readouterr().err


@pytest.mark.parametrize("how", ["config", "hook"])
def test_a_thaw_is_no_spike(case, space, how):
    class Amplified(Calm):
        def build_model(self):
            model = super().build_model()
            model[0].weight.register_hook(lambda gradient: gradient * 1e5)
            model[0].requires_grad_(how == "config")
            return model

        def on_epoch_start(self, epoch):
            if how == "hook" and epoch == 4:
                self.model[0].requires_grad_(True)

    case(*["train.freeze={'0': 4}"] * (how == "config"), kind=Amplified).fit()
    norms = [row["grad_norm"] for row in space.rows()]
    assert norms[16] > 1000 * max(norms[:16])
    assert not (space.run / "events.jsonl").exists()


WRECKED = """
import cases, torch

class Wrecked(cases.Base):
    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" or {validates} else None

    def on_step_end(self):
        if self.step == 30 and not self.config.train.init_from:
            with torch.no_grad():
                self.model[-1].weight.mul_(-1)
                self.model[0].weight.mul_(100)
        if self.step >= 30 and not self.config.train.init_from:
            self.model[-1].requires_grad_(False)
            self.model[0].requires_grad_(False)
"""


@pytest.mark.parametrize(
    ("validates", "settings", "step"),
    [
        (False, ["checkpoint.every_steps=4", "checkpoint.keep=1"], 28),
        (True, ["eval.every_steps=14"], 28),  # only the best weights were saved
    ],
)
def test_the_closing_command_goes_on_from_healthy_weights(space, validates, settings, step):
    (space.folder / "my code").mkdir()
    space.write("my code/wrecked.py", WRECKED.format(validates=validates))
    space.write("my code/config.yaml", cases.CONFIG.replace("cases:Base", "wrecked:Wrecked"))
    settings += ["run.dir=my run", "run.devices=1", "data.workers=0", "train.epochs=12"]
    output = space.launch([*PYTHON, "fit", "my code/config.yaml", *settings]).finish()
    assert "the training loss has diverged" in output
    assert ("val/accuracy has collapsed" in output) == validates
    assert f"The last healthy weights are those of step {step}." in output
    again = space.launch(["sh", "-c", output.splitlines()[-1]]).finish()
    assert f"(step {step})" in again and "went wrong" not in again
    first = json.loads((space.folder / "my run-2/metrics.jsonl").read_text().splitlines()[0])
    assert first["train/loss"] < 0.3  # an untrained model has 0.7


def test_a_run_that_comes_back_or_is_not_watched_gets_no_advice(case, space, capfd):
    class Dips(cases.Base):
        def summarize(self, totals):
            return {"accuracy": [0.8, 0.9, 0.1, 0.1, 0.9][self.epoch]}

    case(kind=Dips).fit()
    assert (steps_of(space, "diverged"), steps_of(space, "recovered")) == ([16], [20])
    assert "went wrong" not in capfd.readouterr().err
    case("run.dir=unwatched", "guards.divergence=false", kind=Dips).fit()
    assert "collapsed" not in capfd.readouterr().err


def test_a_file_of_another_model_is_refused(case):
    torch.save({"weight": torch.zeros(1)}, "other.pt")
    with pytest.raises(DataError, match="does not fit this model"):
        case("train.init_from=other.pt").fit()


def test_a_term_that_is_added_late_is_no_divergence(case, space):
    class Regularised(cases.Base):
        def losses(self, model, images, masks):
            late = {"smooth": 3 + model[3].bias.sum() * 0} if self.step >= 40 else {}
            return {"ce": super().losses(model, images, masks), **late}

    case("train.epochs=20", kind=Regularised).fit()
    assert space.rows()[-1]["train/loss"] > 3 and not space.events("diverged")


def test_known_names():
    lower = ["hd95", "HausdorffDistance", "assd/liver", "dice_loss", "abs_err", "lpips", "top1_err"]
    higher = ["psnr", "iou/error", "acc_dist", "top5", "auroc", "tpr_at_fpr", "ade20k_mAcc"]
    assert {known_mode(f"val/{name}") for name in lower} == {"min"}
    assert {known_mode(f"val/{name}") for name in higher} == {"max"}
    assert {known_mode(f"val/{name}") for name in ("terrain", "per_class", "fade", "ADE20K")} == {
        None
    }


def test_a_distance_keeps_its_lowest(case, space, capfd):
    case("eval.patience=2", kind=cases.Distance).fit()
    scores = [row["val/hd95"] for row in space.rows() if "val/hd95" in row]
    best = read_weights(space.run / "best.safetensors").metrics["val/hd95"]
    assert len(scores) == 5 and best == min(scores) < scores[0]
    assert "the lowest val/hd95" in capfd.readouterr().out and not space.events("doubt")


@pytest.mark.parametrize(
    ("sign", "mode", "doubts"), [(1, "auto", 1), (-1, "auto", 0), (1, "max", 0)]
)
def test_a_guess_that_the_loss_contradicts_is_questioned(case, space, sign, mode, doubts):
    class Unknown(cases.Distance):
        def summarize(self, totals):
            return {"gap": sign * super().summarize(totals)["hd95"]}

    case(f"eval.mode={mode}", "eval.patience=2", kind=Unknown).fit()
    found = space.events("doubt")
    assert len(found) == doubts and all("eval.mode=min" in event["message"] for event in found)
    assert mode == "max" or not space.events("diverged")


def test_a_best_that_an_earlier_release_took_the_other_way_is_dropped(case, space):
    class Stops(cases.Distance):
        def on_step_end(self):
            if self.step == 9:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(TrainingStopped):
        case("eval.patience=2", kind=Stops).fit()
    (file,) = space.run.glob("checkpoints/*")
    stored, worst = torch.load(file), space.rows()[3]["val/hd95"]
    stored["progress"] |= {"best": worst, "evaluations_since_best": 1}
    torch.save(stored, file)
    case("eval.patience=2", kind=Stops).fit()
    assert any("the wrong way" in event["message"] for event in space.events("warning"))
    assert read_weights(space.run / "best.safetensors").step > 9


def test_a_smaller_micro_batch_is_described_truly_and_can_be_forbidden(make, space):
    with pytest.raises(TrainingFailed, match=r"guards\.on_out_of_memory is stop"):
        make(faults("oom@step:2:always"), "guards.on_out_of_memory=stop").fit()
    assert not space.events("out_of_memory") and space.saved_steps() == [2]
    make(faults("oom@step:2:always")).fit()
    assert "a contrastive loss has fewer negatives" in space.events("out_of_memory")[0]["message"]
