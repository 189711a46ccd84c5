"""State that the user's code changes survives a restart, or is named."""

import contextlib

import cases
import pytest
import stateful
import torch
from harness import Workspace, assert_close, faults
from safetensors.torch import load_file

from robusttrain import TrainingStopped, load_config

KILL = {"KILL_AT": "13"}
CASES = ["Thaw", "StrongOff", "HookScales", "Teacher", "LateBuffer", "Memory"]


@pytest.fixture(autouse=True)
def config(space):
    space.write("config.yaml", cases.CONFIG)


def beside(space, *overrides):
    """The same run, undisturbed, in another folder."""
    (space.folder / "clean").mkdir()
    with contextlib.closing(
        Workspace(space.folder / "clean", environment=space.environment)
    ) as new:
        new.write("config.yaml", cases.CONFIG)
        new.fit(*overrides)
    return new


def assert_exact_through_a_kill(space, *overrides, resumed=13):
    space.write("config.yaml", cases.CONFIG)
    output = space.start(*overrides, env=KILL).finish()
    assert [event["step"] for event in space.events("resume")] == [resumed], output
    space.assert_same_as(beside(space, *overrides))
    return output


@pytest.mark.parametrize(
    "name", [*(f"cases:{name}" for name in CASES), "stateful:Globals", "stateful:DeepTeacher"]
)
def test_a_kill_changes_no_bit_and_loses_no_step(space, name):
    assert_exact_through_a_kill(space, f"trainer={name}", "optim.ema_decay=0.9")
    assert not space.events("state")


@pytest.mark.parametrize("name", CASES)
def test_the_same_on_simulated_gpus(gpus, name):
    assert_exact_through_a_kill(gpus, f"trainer=cases:{name}", "optim.ema_decay=0.9")


def stopping_at(kind, steps):
    class Stopping(kind):
        def compute_losses(self, model, batch):
            losses = super().compute_losses(model, batch)
            if self.step in steps:
                steps.remove(self.step)
                raise KeyboardInterrupt
            return losses

    return Stopping


KINDS = "Modes Containers Generators TeacherByData TeacherOfEachEpoch InModules NewTransform "
KINDS += "ChosenTransform Reweighted Aliased NewGroup ForwardHook InBackward FromTheStateOfThen "
KINDS += "LazySetUp Histories Mining OddModules"


@pytest.mark.parametrize("name", KINDS.split())
def test_each_kind_of_state_survives_many_resumes(make, space, name):
    kind, steps = getattr(stateful, name), {1, 4, 7, 8, 13, 18}
    make("data.workers=0", "run.dir=clean", kind=stopping_at(kind, set())).fit()
    for step in sorted(steps):
        with pytest.raises(TrainingStopped):
            make("data.workers=0", kind=stopping_at(kind, steps)).fit()
        assert space.saved_steps()[-1] == step
    make("data.workers=0", kind=stopping_at(kind, steps)).fit()
    assert_close(space.weights(), load_file(space.folder / "clean/model.safetensors"), 0)
    assert not space.events("state") + space.events("warning")


@pytest.mark.parametrize("name", ["ChosenTransform", "Reweighted"])
def test_a_change_in_any_hook_reaches_the_workers(space, name):
    space.fit(f"trainer=stateful:{name}", "run.devices=1")
    space.assert_same_as(
        beside(space, f"trainer=stateful:{name}", "run.devices=1", "data.workers=0")
    )


def test_a_fault_in_any_piece_of_the_users_code_leaves_each_rank_its_own_state(space):
    settings = ["trainer=stateful:Everything", "optim.ema_decay=0.9"]
    places = ["hook:2:1", "epoch:4:0", "eval:8:0", "scored:12:1"]
    specs = [*(f"SIGKILL@{place}" for place in places), "raise@hook:14:0", "SIGTERM@eval:16:0"]
    space.fit(*settings, faults(*specs), status=75)
    space.fit(*settings, faults(*specs))
    assert [event["step"] for event in space.events("resume")] == [2, 4, 8, 12, 14, 16]
    space.assert_same_as(beside(space, *settings))


def test_new_parameters_are_synchronised(space):
    space.fit("trainer=stateful:NewGroup")
    space.assert_same_as(beside(space, "trainer=stateful:NewGroup", "run.devices=1"), 1e-9)


def test_state_too_large_to_copy_is_announced_and_comes_from_the_last_checkpoint(space):
    settings = "trainer=stateful:LargeMemory", "checkpoint.every_steps=5"
    assert_exact_through_a_kill(space, *settings, resumed=10)
    (event,) = space.events("state")
    assert (event["step"], "self.bank" in event["message"]) == (0, True)


def test_a_large_value_that_steps_write_into_is_never_saved_half_written(make, space):
    steps, settings = {13}, ("data.workers=0", "checkpoint.every_steps=10")
    make(*settings, "run.dir=clean", kind=stopping_at(stateful.Bank, set())).fit()
    with pytest.raises(TrainingStopped):
        make(*settings, kind=stopping_at(stateful.Bank, steps)).fit()
    assert space.saved_steps() == [10]
    assert [(e["step"], "self.bank" in e["message"]) for e in space.events("state")] == [(2, True)]
    make(*settings, kind=stopping_at(stateful.Bank, steps)).fit()
    assert_close(space.weights(), load_file(space.folder / "clean/model.safetensors"), 0)


@pytest.mark.parametrize(
    ("name", "words"), [("Features", "leaves out self.features"), ("Captured", "other numbers")]
)
def test_a_resume_says_what_it_could_not_put_back(make, space, name, words):
    kind = stopping_at(getattr(stateful, name), {6})
    with pytest.raises(TrainingStopped):
        make("data.workers=0", kind=kind).fit()
    assert (space.saved_steps(), space.events("warning")) == ([6], [])
    make("data.workers=0", kind=kind).fit()
    assert [words in event["message"] for event in space.events("warning")] == [True]


def test_another_number_of_ranks_is_announced_before_going_on(space):
    settings = "trainer=stateful:Everything", faults("SIGTERM@hook:5:0")
    space.fit(*settings, status=75)
    space.fit(*settings, "run.devices=1")
    (event,) = space.events("fallback")
    assert event["step"] == 5
    assert "saved on 2 ranks, and goes on with 1. Each had its own " in event["message"]


def test_a_module_that_each_rank_trains_alone_is_named_in_the_first_step(space):
    space.fit("trainer=cases:Critic", "train.epochs=1")
    told = {event["name"]: event for event in space.events("state")}
    assert told.keys() == {"self.critic", "self.critic_optimizer"}
    assert [event["step"] for event in told.values()] == [0, 0]
    assert "a part of what build_model returns" in told["self.critic"]["message"]


def test_what_cannot_be_saved_is_named_when_it_first_changes(make, space):
    make("data.workers=0", kind=stateful.Unsavable).fit()
    told = {event["name"]: event["step"] for event in space.events("state")}
    expected = {"self.unlabelled": 0, "self.scaler": 0, "self.meter": 1, "structure": 2}
    assert told == expected | {"self.best": 4}


@pytest.mark.parametrize(("spoils", "calls"), [(True, 19), (False, 20)])
def test_a_skipped_step_is_undone_only_if_it_has_spoilt_the_state(make, spoils, calls):
    class Poisoned(cases.Base):
        mean, calls = 0.0, 0

        def losses(self, model, images, masks):
            bad = torch.nan if self.step == 5 else 1
            self.calls += 1
            self.mean = self.mean / 2 + images.mean() * (bad if spoils else 1)
            return super().losses(model, images + self.mean, masks) * bad

    trainer = make("data.workers=0", kind=Poisoned)
    trainer.fit()
    assert (trainer.calls, bool(trainer.mean.isfinite())) == (calls, True)


def test_late_buffers_are_in_the_weights_that_eval_scores(space, monkeypatch):
    monkeypatch.chdir(space.folder)
    config = load_config("config.yaml", ["run.devices=1", "data.workers=0"])
    trained = cases.LateBuffer(config).fit()
    assert cases.LateBuffer(config).evaluate()["val/accuracy"] == trained["val/accuracy"]


@pytest.mark.parametrize("ema", ["null", "0.9"])
def test_quantisation_aware_training_finishes_and_evaluation_does_not_change_it(space, ema):
    settings = "trainer=cases:Quantized", f"optim.ema_decay={ema}"
    assert "drifted" not in space.fit(*settings)
    assert_close(space.weights(), beside(space, *settings, "eval.every_steps=20").weights(), 0)


def test_what_is_no_state_is_neither_named_nor_saved(space):
    space.fit("trainer=stateful:Tidy", "train.epochs=1")
    stored = torch.load(space.run / "checkpoints/step-00000004.pt", weights_only=True)
    assert [[key[0] for key in own] for own in stored["ranks"]] == [["on_epoch_start"], []]
    assert not space.events("state")
