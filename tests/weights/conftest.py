from types import SimpleNamespace

import pets
import pytest

from robusttrain import load_config
from robusttrain.checkpoint.weights import read_weights
from robusttrain.engine.loading import load_weights


@pytest.fixture
def pet(space, monkeypatch):
    """A trainer that runs on one rank, in this process."""
    monkeypatch.chdir(space.folder)
    space.write("config.yaml", pets.CONFIG)
    return lambda *overrides, kind=pets.Pets: kind(load_config("config.yaml", overrides))


@pytest.fixture
def load():
    """Load a file as `train.init_from` does, or with `whole` as `eval.weights` does."""

    def run(model, file, whole=False, **description):
        trainer, notices = pets.Pets(), []
        trainer.describe = lambda: description
        trainer.notify = lambda message, kind: notices.append((kind, message))
        load_weights(trainer, model, read_weights(file), whole)
        return SimpleNamespace(
            tensors=model.state_dict(),
            text=" ".join(message for _, message in notices),
            warned=any(kind == "warning" for kind, _ in notices),
        )

    return run
