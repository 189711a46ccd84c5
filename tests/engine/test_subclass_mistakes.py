"""Mistakes in a subclass are refused, with the right way to write it."""

import pytest
import torch
from subjects import Faulty, Toy

from robusttrain import ConfigError, Summed, Trainer, TrainingFailed


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"on_step_ended": lambda self: None}, "Did you mean on_step_end"),
        ({"step": lambda self: None}, "hides the trainer's own"),
        ({"on_save_state": lambda self: {}}, "no on_load_state"),
        ({"Options": type("Options", (), {"__annotations__": {"a": int}})}, "@dataclass"),
        ({"build_model": Trainer.build_model}, "lacks build_model"),
    ],
)
def test_a_wrong_class_is_refused_before_it_runs(members, said):
    with pytest.raises(ConfigError, match=said):
        type("Mine", (Toy,), members)()


def test_another_frameworks_method_gets_a_warning():
    with pytest.warns(UserWarning, match="Did you mean build_optimizer"):
        type("Mine", (Toy,), {"configure_optimizers": lambda self: None})()


def test_the_trainers_facts_are_read_only():
    with pytest.raises(AttributeError):
        Toy().rank = 1


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (lambda out: {"loss": out.mean(), "ce": out.mean()}, "would count twice"),
        (lambda out: out, r"take \.mean\(\)"),
        (lambda out: None, "Return one number"),
        (lambda out: {"ce": Summed(out.sum(), per="boxes")}, "count_items gave no such count"),
    ],
)
def test_a_wrong_loss_is_refused(make, result, said):
    class Mine(Faulty):
        def compute_losses(self, model, batch):
            return result(model(batch[0])[0])

    with pytest.raises(ConfigError, match=said):
        make(kind=Mine).fit()


def test_a_run_that_learns_nothing_does_not_pass_for_finished(make):
    class Detached(Faulty):
        def compute_losses(self, model, batch):
            return model(batch[0])[0].detach().mean()

    with pytest.raises(TrainingFailed, match="None of the 10 steps changed the model"):
        make(kind=Detached).fit()


def test_parameters_outside_the_model_are_refused(make):
    class Outside(Faulty):
        def build_optimizer(self, model):
            return torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.ones(1))])

    with pytest.raises(ConfigError, match="not the model's"):
        make(kind=Outside).fit()


def test_state_that_a_checkpoint_cannot_hold_is_refused_before_the_first_step(make):
    class Unstorable(Faulty):
        def on_save_state(self):
            return {"sampler": object()}

        def on_load_state(self, state):
            pass

    trainer = make(kind=Unstorable)
    with pytest.raises(ConfigError, match="sampler"):
        trainer.fit()
    assert trainer.step == 0


@pytest.mark.parametrize(
    "buffer",
    [torch.zeros(2, dtype=torch.complex128), torch.eye(2).to_sparse()],
    ids=["wide", "sparse"],
)
def test_a_tensor_that_no_weights_file_holds_is_refused_before_training(make, buffer):
    class Mine(Faulty):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("odd", buffer)
            return model

    with pytest.raises(ConfigError, match=r"odd is a torch\..* cannot hold"):
        make(kind=Mine).fit()
