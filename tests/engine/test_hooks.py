"""Callbacks, the hooks, several optimizers, requests to stop and mmdetection's loss dicts."""

import contextlib
import copy
import re

import pytest
import torch
import with_hooks
from harness import Workspace, assert_close, faults, line_of, waits
from once import made_once
from subjects import strike
from torch import nn
from with_hooks import LAST_STEP, Count, Hidden, Project

from robusttrain import (
    Callback,
    ConfigError,
    Logged,
    Trainer,
    TrainingFailed,
    TrainingStopped,
    load_config,
)
from robusttrain.engine.losses import terms_of
from robusttrain.engine.optimizers import build_optimizer
from robusttrain.state.roster import name_callbacks

ROUNDING = 1e-12
SKIPPED = 2
NAN = f"nan@gradients:{SKIPPED}:always"
STOP = f"stop@step:{LAST_STEP - 1}:always"
TROUBLE = [
    "SIGKILL@gradients:3:1",
    "SIGKILL@eval:4:0",  # between on_eval_start and on_eval_end
    "hang@gradients:6:1",
    f"stop_and_die@step:{LAST_STEP - 1}:1",  # it does not ask again
    f"SIGKILL@train_end:{LAST_STEP}:1",
]


def shared(tmp_path_factory, name, *overrides):
    def fit(folder):
        (folder / "config.yaml").write_text(with_hooks.CONFIG)
        with contextlib.closing(Workspace(folder)) as workspace:
            return workspace.start(*overrides, env=waits(explain=0.5)).finish()

    folder, output = made_once(tmp_path_factory, f"hooks-{name}", fit)
    workspace = Workspace(folder)
    workspace.output = output
    return workspace


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return shared(tmp_path_factory, "one", "run.devices=1", faults(NAN, STOP))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Only rank 1 spoils its gradients, and only rank 0 asks to stop."""
    return shared(tmp_path_factory, "two", faults(f"{NAN}:1", f"{STOP}:0"))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    trouble = faults(f"{NAN}:1", *TROUBLE)
    return shared(tmp_path_factory, "killed", trouble, "guards.hang_timeout=3")


@pytest.fixture(params=["one", "two", "killed"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def project(space, make):
    space.write("config.yaml", with_hooks.CONFIG)
    return lambda *overrides, **members: make(*overrides, kind=type("Mine", (Project,), members))


def plain_loop():
    """The same training in PyTorch alone. Returns the final weights, and each step's loss."""
    model, data = with_hooks.new_model(), with_hooks.new_data(32)
    optimizers = with_hooks.new_optimizers(model)
    schedulers = with_hooks.new_schedulers(optimizers)
    model.head.weight.data /= 2
    model.act.register_forward_hook(lambda module, inputs, output: output + 0.25)
    average, losses = copy.deepcopy(dict(model.named_parameters())), {}
    for step in range(LAST_STEP):
        terms = with_hooks.entries(model, data[step % 4 * 8 : step % 4 * 8 + 8])
        loss = terms["loss_cls"].mean() + sum(t.mean() for t in terms["loss_levels"]) + terms["kl"]
        model.zero_grad()
        loss.backward()
        model.body.weight.grad[0] = 0
        model.head.weight.grad *= 3
        optimizers["head"].param_groups[0]["eps"] *= 2
        if step != SKIPPED:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers.values():
                optimizer.step()
            decay = min(0.5, (1 + len(losses)) / (10 + len(losses)))
            for name, parameter in model.named_parameters():
                average[name].data.lerp_(parameter.data, 1 - decay)
            losses[step + 1] = loss.item()
        for scheduler in schedulers:
            scheduler.step()
    average["head.bias"].data += 1
    weights = {name: value.data for name, value in average.items()}
    return weights | {"revisions": torch.tensor(LAST_STEP - 1)}, losses


def test_the_result_is_that_of_a_plain_loop(run):
    weights, losses = plain_loop()
    assert_close(run.weights(), weights, ROUNDING)
    logged = {row["step"]: row["train/loss"] for row in run.rows() if "train/loss" in row}
    assert_close(logged, losses, ROUNDING)


def test_kills_in_the_hooks_change_no_bit_and_lose_no_step(killed, two):
    assert [event["step"] for event in killed.events("restart")] == [3, 4, 6, 9, LAST_STEP]
    assert [event["step"] for event in killed.events("resume")] == [3, 4, 6, 9]
    killed.assert_same_as(two)


def test_two_ranks_log_what_one_does(one, two):
    two.assert_same_as(one, ROUNDING)


def test_each_hook_counts_once_and_each_callback_keeps_its_own_state(run):
    calls = {"train_start": 1, "epoch_start": 3, "before_optimizer_step": LAST_STEP}
    calls |= {"step_end": LAST_STEP, "eval_start": 3, "eval_end": 3, "train_end": 1}
    counts = [calls, {hook: 100 * count for hook, count in calls.items()}]
    files = sorted(run.folder.glob("state-*.txt"))
    assert files
    for rank, file in enumerate(files):
        sums = [{"sum": by * (rank + 1) * LAST_STEP} for by in (1, 100)]
        assert file.read_text() == repr([counts, sums])
    assert not run.events("state") and not run.events("warning") and not run.events("changed")


def test_a_stall_in_a_hook_is_shown_with_the_users_line(killed):
    place = line_of("# the line that hangs")
    assert re.search(f"rank 1  running hooks and logging, in act at .*{place}", killed.output)


def test_nan_from_the_hook_skips_the_step_and_is_blamed_on_it(two):
    (skip,) = two.events("skip")
    assert (skip["step"], skip["rank"]) == (SKIPPED, 1)
    assert "on_before_optimizer_step made the gradient of head.bias not finite" in skip["message"]


def test_a_request_to_stop_ends_with_an_evaluation_and_its_reason(run):
    assert f"Stopping at step {LAST_STEP}, on request: enough." in run.output
    assert [row["step"] for row in run.rows() if "val/loss" in row] == [4, 8, LAST_STEP]


def test_each_optimizers_rate_is_logged(run):
    assert "SGD + Adam, learning rate 0.1 + 0.01" in run.output
    row = run.rows()[6]
    assert (row["lr/body"], row["lr/head"]) == pytest.approx((0.055, 0.005))


def test_metrics_among_the_losses_are_named_once_and_left_out_in_validation_too(run):
    for name in ("decode.acc_seg", "positives"):
        assert run.output.count(f"'{name}' of compute_losses has no gradient, so it is logged") == 1
    assert run.output.count("'kl' of compute_losses has a gradient, so it is trained on") == 1
    row = run.rows()[-1]
    assert row["val/decode.acc_seg"] > 1 and row["val/positives"] > 0 and row["val/kl"] > 0
    terms = row["val/loss_cls"] + row["val/loss_levels"] + row["val/kl"]
    assert row["val/loss"] == pytest.approx(terms)


# On one rank, in this process


def test_eval_runs_its_hooks_and_takes_the_entries_as_training_did(project):
    changes = {"build_callbacks": lambda self: self.callbacks}
    trained = project("train.steps=2", callbacks=[with_hooks.Faults()], **changes).fit()
    count = Count(1)
    scored = project("train.steps=2", callbacks=[count, with_hooks.Faults()], **changes).evaluate()
    assert count.calls == {"eval_start": 1, "eval_end": 1}
    assert scored["val/loss"] == pytest.approx(trained["val/loss"])


@pytest.mark.parametrize(
    ("where", "last_step", "epochs"),
    [
        ("train_start:0", 0, 0),
        ("epoch_start:4", 4, 2),
        ("gradients:3", 4, 1),
        ("step_end:3", 3, 1),
        ("eval:4", 4, 1),
    ],
)
def test_where_a_request_to_stop_ends_the_run(project, space, where, last_step, epochs):
    trainer = project(faults(f"stop@{where}"), "log.every_steps=50")
    final = trainer.fit()
    assert "val/loss" in final and ("train/loss" in final) == (last_step > 0)
    assert [row["step"] for row in space.rows()] == [last_step]
    calls = trainer.callbacks[0].calls
    assert (trainer.step, calls.get("epoch_start", 0)) == (last_step, epochs)
    assert calls["eval_end"] == calls["train_end"] == 1
    assert space.weights()


def test_errors_and_signals_in_each_hook_lose_no_step(project, space, one):
    errors = ["train_start:0", "gradients:3", "eval_start:4", "eval_end:4", "train_end:10"]
    trouble = faults(NAN, STOP, *(f"raise@{where}" for where in errors), "SIGTERM@eval_start:8")
    for error, saved in zip(
        [KeyError] * 4 + [TrainingStopped, KeyError], [0, 3, 4, 4, 8, 10], strict=True
    ):
        with pytest.raises(error):
            project(trouble).fit()
        assert max(space.saved_steps(), default=0) == saved
        assert not (space.run / "model.safetensors").exists()
    project(trouble).fit()
    space.assert_same_as(one)
    assert (space.folder / "state-0.txt").read_text() == (one.folder / "state-0.txt").read_text()


def test_a_step_whose_hook_has_written_weights_is_not_saved_half_done(project, space):
    def decay(self):
        self.model.head.weight.data *= 0.9
        list(strike(["raise@hook:4"], "hook", self.step))

    with pytest.raises(KeyError):
        project("checkpoint.every_steps=3", on_before_optimizer_step=decay).fit()
    assert space.saved_steps() == [3]


def test_the_hook_sees_unscaled_gradients_and_no_skipped_step(project, space):
    def in_float32(self, model, batch):
        loss = model(batch[0].float()).square().mean()
        return loss * float("nan") if self.step == 1 else loss

    def measure(self):
        norm = nn.utils.get_total_norm([p.grad for p in self.model.parameters()])
        self.norms = {**self.norms, self.step + 1: norm.item()}

    members = {"build_model": lambda self: with_hooks.new_model().float(), "norms": {}}
    members |= {"compute_losses": in_float32, "on_before_optimizer_step": measure}
    trainer = project("train.precision=fp16", "train.steps=6", **members)
    trainer.fit()
    logged = {row["step"]: row["grad_norm"] for row in space.rows() if "grad_norm" in row}
    assert 6 in logged and 2 not in logged
    assert trainer.norms == pytest.approx(logged)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        (faults("drift@gradients:0:1"), "on_before_optimizer_step left other gradients on rank"),
        ("trainer=with_hooks:OnlyOnRankZero", "test trainer.rank inside a hook"),
    ],
)
def test_hooks_that_treat_the_ranks_differently_are_refused(space, setting, said):
    space.write("config.yaml", with_hooks.CONFIG)
    assert said in space.fit(setting, status=2)


def test_nan_in_the_weights_from_the_last_hook_is_not_written(project, space):
    def spoil(self):
        self.model.head.bias.data.fill_(float("nan"))

    with pytest.raises(TrainingFailed, match=r"on_train_end has left NaN .* in head\.bias"):
        project("train.steps=1", on_train_end=spoil).fit()


def test_a_later_hook_can_remove_what_the_first_one_made(project, space):
    def start(self):
        self.handles.append(self.model.act.register_forward_hook(lambda _, inputs, out: out * 2))

    def later(self, epoch):
        while epoch == 1 and self.handles:
            self.handles.pop().remove()

    def new(*overrides):
        trainer = project(*overrides, on_train_start=start, on_epoch_start=later)
        trainer.handles = []
        return trainer

    with pytest.raises(TrainingStopped):
        new(faults("SIGTERM@step_end:9")).fit()
    assert new(faults("SIGTERM@step_end:9")).fit() == new("run.dir=clean").fit()


def test_adding_and_removing_callbacks_moves_no_state(project, space):
    def fit(*callbacks):
        members = {"callbacks": [*callbacks, with_hooks.Faults()]}
        members["build_callbacks"] = lambda self: self.callbacks
        with contextlib.suppress(TrainingStopped):
            project(faults("SIGTERM@step_end:3", "SIGTERM@step_end:5"), **members).fit()
        return callbacks

    fit(Count(1), Count(100), Hidden(1), Hidden(100))
    fit(Hidden(100), Count(7), Count(100))
    again, kept, new, hidden, hidden_again = fit(
        Count(1), Count(100), Count(7), Hidden(100), Hidden(1)
    )
    steps = [one.calls["step_end"] / one.by for one in (again, kept, new)]
    assert steps == [7, 12, 9]
    assert (hidden.box(), hidden_again.box()) == ({"sum": 1200}, {"sum": 7})
    first, _ = (event["message"] for event in space.events("changed"))
    assert "no stored state: callbacks[Count 3]" in first
    assert "Removed, with their state: callbacks[Count], callbacks[Hidden]" in first
    assert not space.events("warning")


@pytest.mark.parametrize(
    ("before", "now", "gets"),
    [
        ([(1, "t0")], [(2, "t1")], [0]),  # the only one, with a changed setting
        ([(1, "t0"), (2, "t1")], [(2, "t2"), (1, "t3")], [1, 0]),  # each notes the time
        ([(1, "t0"), (1, "t1")], [(1, "t2"), (1, "t3")], [0, 1]),
        ([(1, "t"), (1, "t")], [(1, "t"), (1, "t"), (1, "t")], [0, 1, None]),
        ([(1, "t"), (2, "t")], [(3, "t")], [None]),
        ([(1, "t"), (2, "t")], [(3, "t"), (2, "t")], [None, 1]),
    ],
)
def test_callbacks_of_one_class_are_told_apart_by_their_settings(before, now, gets):
    def paths(settings, stored):
        callbacks = [Count(by) for by, _ in settings]
        for callback, (_, time) in zip(callbacks, settings, strict=True):
            callback.time = time
        return name_callbacks(callbacks, (), stored).stored

    old = list(stored := paths(before, None))
    new = list(paths(now, stored))[: len(now)]
    assert [old.index(path) if path in old else None for path in new] == gets


def callback(**members):
    return type("Hook", (Callback,), members)


def giving(method, make):
    return {method: lambda self, *arguments: make(*arguments)}


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("built", "said"),
    [
        (lambda: [callback(on_step_ended=print)()], "Did you mean on_step_end"),
        (lambda: [callback(on_validation_end=print)()], "Did you mean on_eval_end"),
        (lambda: [Count], r"Give an object: Count\(\)"),
        (lambda: Count(1), "Return a list"),
        (lambda: [object()], "no robusttrain.Callback"),
        (lambda: [Count(1)] * 2, "List it once"),
        (lambda: [callback(after_iter=print)()], "has no hook"),
        (lambda: [callback(on_step_end=lambda self: 0)()], r"on_step_end\(self, trainer\)"),
        (
            lambda: [callback(on_train_start=lambda self, trainer, module: 0)()],
            r"def on_train_start\(self, trainer\)",
        ),
        (
            lambda: [callback(on_save_state=lambda self, trainer: {})()],
            r"Define on_load_state\(self, trainer, state\)",
        ),
        (
            lambda: [callback(on_save_state=lambda self, trainer: None, on_load_state=print)()],
            "Hook.on_save_state returned NoneType. Return a dict",
        ),
    ],
)
def test_a_wrong_callback_is_refused(project, built, said):
    with pytest.raises(ConfigError, match=said):
        project(**giving("build_callbacks", built)).fit()


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"on_before_optimizer_step": lambda self, optimizer: 0}, r"optimizer_step\(self\)`"),
        (
            giving("build_optimizer", lambda model: [sgd(model), sgd(model.head)]),
            "head.weight, head.bias to both optimizer 0 and optimizer 1",
        ),
        (giving("build_optimizer", lambda model: ([sgd(model)], [])), "from build_scheduler"),
        ({"on_train_start": lambda self: self.optimizer.add_param_group({})}, r"\['body'\]\.add"),
        (giving("compute_losses", lambda model, batch: {"out": model(batch[0])}), r"\.mean\(\)"),
        (giving("compute_losses", lambda model, batch: (1.0, 2.0)), "Return one number"),
    ],
)
def test_other_wrong_uses_are_refused(project, members, said):
    with pytest.raises(ConfigError, match=said):
        project(**members).fit()


@pytest.mark.parametrize("has_callback_classes", [True, False])
def test_a_subclass_keeps_the_new_names_for_things_of_its_own(
    project, make, monkeypatch, has_callback_classes
):
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Mixin:
        def carried(self):
            return "the mixin's"

        def on_eval_end(self, metrics): ...

    class Older(Project, Mixin):
        settings, calls = Settings(), 0

        def build_model(self):
            self.callbacks = self.build_callbacks()
            return with_hooks.new_model()

        def build_callbacks(self):
            self.calls += 1
            return [print]

        def compute_losses(self, model, batch):
            if not any(hasattr(self, name) for name in ("optimizer", "carry", "request_stop")):
                self.optimizer = self.carry = self.request_stop = self.carried()
            if not model.training and not hasattr(self, "eval_set"):
                self.eval_set = self.carried()
            return with_hooks.entries(model, batch)

    if not has_callback_classes:
        monkeypatch.setattr(Callback, "__subclasses__", list, raising=False)
    with pytest.warns(UserWarning, match="never calls Mixin.on_eval_end. Put Mixin first"):
        trainer = make("train.steps=1", kind=Older)
    trainer.fit()
    own = {trainer.optimizer, trainer.carry, trainer.request_stop, trainer.eval_set}
    assert (own, trainer.callbacks) == ({"the mixin's"}, [print])
    assert has_callback_classes or trainer.calls == 1


def test_what_the_run_will_not_use_is_named(project, space):
    def on_step_end(self):
        class Local:
            def __init__(self):
                self.optimizer = None  # which is not the trainer's

        assert self.optimizer.keys() == ["body", "head"]
        self.model = with_hooks.new_model()

    members = {"on_step_end": on_step_end, "build_callbacks": lambda self, model: []}
    project("train.steps=2", **members, **giving("compute_losses", with_hooks.entries)).fit()
    arguments, model = (event["message"] for event in space.events("warning"))
    assert "write build_callbacks(self)" in arguments
    assert "on_step_end has assigned a new .model, but the run goes on" in model


def test_a_list_of_optimizers_with_the_default_schedule_equals_one(project, space):
    settings = "train.steps=5", "optim.warmup_steps=2", "optim.ema_decay=null"
    members = {"build_scheduler": Trainer.build_scheduler, **giving("build_callbacks", list)}
    members |= giving("compute_losses", with_hooks.entries)
    one = project(*settings, **members, **giving("build_optimizer", sgd))
    apart = giving("build_optimizer", lambda model: [sgd(model.body), sgd(model.head)])
    several = project(*settings, "run.dir=several", **members, **apart)
    assert several.fit() == one.fit()
    assert_close(several.model.state_dict(), one.model.state_dict(), 0)
    assert [group["lr"] for group in several.optimizer.param_groups] == [
        one.optimizer.param_groups[0]["lr"]
    ] * 2


def test_each_optimizer_is_scaled_by_its_own_rule():
    trainer = Project(load_config({"train": {"batch_size_per_device": 2}}))
    optimizer, _ = build_optimizer(trainer, with_hooks.new_model(), ranks=4)
    assert [group["lr"] for group in optimizer.param_groups] == [0.4, 0.02]


def test_plain_names_stay_losses_and_one_without_a_gradient_is_questioned(project, space):
    def losses(model, batch):
        out = model(batch[0])
        terms = {"ce": out.square().mean(), "dice": out.abs().mean(), "empty": 0.0, "extra": 2.0}
        return terms | {"s0.acc": torch.tensor(50.0), "shown": Logged([out, out])}

    final = project("train.steps=2", **giving("compute_losses", losses)).fit()
    for split in ("train", "val"):
        total = final[f"{split}/ce"] + final[f"{split}/dice"] + 2
        assert (final[f"{split}/loss"], final[f"{split}/s0.acc"]) == pytest.approx((total, 50))
    extra, accuracy = (event["message"] for event in space.events("notice"))
    assert "'extra'" in extra and "added to the reported loss" in extra and "'s0.acc'" in accuracy


def test_a_total_may_stand_beside_its_detached_parts_and_an_empty_level_is_zero():
    total = torch.ones((), requires_grad=True)
    terms = terms_of({"loss": [total, total[None][:0]], "ce": total.detach()}, samples=1)
    assert [(term.value.item(), term.is_trained) for term in terms] == [(1, True), (1, False)]
