import cases
import pytest
from subjects import Faulty

from robusttrain import load_config


@pytest.fixture
def make(space, monkeypatch):
    """A trainer on the workspace's config, which runs on one rank in this process."""
    monkeypatch.chdir(space.folder)

    def trainer(*overrides, kind=Faulty):
        settings = ["run.devices=1", "log.tensorboard=false", *overrides]
        return kind(load_config("config.yaml", settings))

    return trainer


@pytest.fixture
def case(space, make):
    """Like `make`, for the trainers in cases.py."""
    space.write("config.yaml", cases.CONFIG)
    return lambda *overrides, kind=cases.Base: make("data.workers=0", *overrides, kind=kind)
