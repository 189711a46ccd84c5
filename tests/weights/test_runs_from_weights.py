"""Training, scoring and predicting with a weights file: on one rank, on two and through a kill."""

import argparse
import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pytest
import torch
from harness import PYTHON, Workspace, assert_close, faults
from pets import CONFIG, Pets, loss_of, network, samples
from PIL import Image
from torch.nn import functional as F

from robusttrain import ConfigError, DataError, load_config
from robusttrain.checkpoint.weights import read_weights, write_weights
from robusttrain.vision import Predictor

TRAINED = {"gain": 2.0, "input_scale": 1.5, "interpolation": "far"}


def write(path, description=None, **options):
    description = {"classes": ["cat", "dog", "eel"], **(description or {})}
    facts = {"trainer": "pets:Pets", "options": options, "description": description}
    write_weights(path, network().state_dict(), **facts)


def test_init_from_on_one_rank_on_two_and_through_a_kill_without_the_file(pet, space):
    theirs = {f"module.{name}": value for name, value in network().state_dict().items()}
    arguments = argparse.Namespace(class_names=["dog", "eel", "cat"])
    torch.save({"model": theirs, "args": arguments}, file := space.folder / "theirs.pth")
    settings = [f"train.init_from={file}", "data.shuffle=false", "optim.ema_decay=null"]
    settings += ["optim.name=sgd", "optim.schedule=constant", "optim.warmup_steps=0"]
    settings += ["optim.weight_decay=0", "checkpoint.every_steps=1"]
    pet(*settings).fit()

    model = network()
    model.head.load_state_dict({k: v[[2, 0, 1]] for k, v in model.head.state_dict().items()})
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for inputs, labels in zip(*(part.split(8) for part in samples(32, 1.0)), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert_close(space.weights(), dict(model.state_dict()), 1e-12)

    (folder := space.folder / "two").mkdir()
    with contextlib.closing(Workspace(folder)) as two:
        two.write("config.yaml", CONFIG)
        job = two.start(*settings, "run.devices=2", faults("gate@step:2:1", "SIGKILL@step:3:1"))
        job.wait_at_gate()
        file.unlink()
        job.open_gate()
        output = job.finish()
        assert output.count("matched by name in head") == 1
        assert two.events("restart")
        assert_close(two.weights(), dict(model.state_dict()), 1e-12)


def test_eval_on_two_ranks_takes_the_preprocessing_and_says_so(pet, space):
    write(space.folder / "w.safetensors", **TRAINED)
    space.write("config.yaml", CONFIG + "options: {gain: 7}\n")
    command = [*PYTHON, "eval", "config.yaml", "eval.weights=w.safetensors", "run.devices=2"]
    output = space.launch(command).finish()
    assert output.count("Took options.gain=2.0 options.input_scale=1.5 options.interp") == 1
    assert space.rows()[-1]["val/loss"] == pytest.approx(loss_of(network(), gain=3))


def test_so_does_scoring_the_weights_that_a_run_would_start_from(pet, space):
    write(space.folder / "w.safetensors", **TRAINED)
    scores = pet("train.init_from=w.safetensors").evaluate()
    assert scores["val/loss"] == pytest.approx(loss_of(network(), gain=3))


def test_a_size_is_never_passed_over_for_the_section_that_it_is_in(pet, space):
    class Nested(Pets):
        @dataclass
        class Options(Pets.Options):
            augment: dict[str, int] = field(default_factory=lambda: {"image_size": 8, "crop": 1})
            data: dict[str, int] = field(default_factory=lambda: {"size": 8, "fold": 0})

    sections = {"augment": {"image_size": 4, "crop": 0}, "data": {"size": 4, "fold": 1}}
    write(space.folder / "w.safetensors", **sections)
    pet("eval.weights=w.safetensors", kind=Nested).evaluate()
    said = (space.run / "events.jsonl").read_text()
    assert "Took options.augment.image_size=4 from" in said
    assert "trained with options.data.size=4, but" in said


def test_scoring_needs_no_training_files_and_other_classes_get_the_override(pet, space):
    class Elsewhere(Pets):
        def build_dataset(self, split):
            return open("train.csv") if split == "train" else super().build_dataset(split)

    write(space.folder / "w.safetensors", classes=["cat", "dog", "eel"])
    scores = pet("eval.weights=w.safetensors", kind=Elsewhere).evaluate()
    assert scores["val/loss"] == pytest.approx(loss_of(network()))
    assert "Scoring without the training set" in (space.run / "events.jsonl").read_text()
    with pytest.raises(DataError, match=r"""as in 'options.classes=\["cat", "dog", "eel"]'"""):
        pet("eval.weights=w.safetensors", "options.classes=[0,1,2]").evaluate()
    with pytest.raises(ConfigError, match=r"not a config.*add eval.weights=w.safetensors"):
        load_config("w.safetensors")


def test_an_override_is_obeyed_and_pointed_out(pet, space):
    write(space.folder / "w.safetensors", **TRAINED)
    scores = pet("eval.weights=w.safetensors", "options.gain=1").evaluate()
    assert scores["val/loss"] == pytest.approx(loss_of(network(), gain=1.5))
    said = " ".join(event["message"] for event in space.events("warning"))
    assert "trained with options.gain=2.0, but your override options.gain=1.0 is used" in said


def test_data_text_and_switches_that_load_code_are_never_taken(pet, space):
    class Watched(Pets):
        def on_eval_end(self, metrics):
            self.used = self.options

    risky = {"val_size": 5, "classes": ["x"], "normalizer": "this", "trust_remote_code": True}
    write(space.folder / "w.safetensors", **risky, interpolation="${oc.env:HOME}", gain=2.0)
    trainer = pet("eval.weights=w.safetensors", kind=Watched)
    trainer.evaluate()
    assert trainer.used == Pets.Options(gain=2.0)
    assert any("options.normalizer=this" in event["message"] for event in space.events("warning"))

    write(space.folder / "w.safetensors", gain=[1, 2])
    with pytest.raises(DataError, match=r"w\.safetensors: options\.gain must be a number"):
        trainer.evaluate()


def test_what_the_trainer_derived_from_its_options_follows_and_is_put_back(pet, space):
    class Early(Pets):
        def __init__(self, config):
            super().__init__(config)
            self.gain, self.scores = self.options.gain, []

        @cached_property
        def scale(self):
            return self.options.input_scale

        def build_dataset(self, split):
            return torch.utils.data.TensorDataset(*samples(12, self.gain * self.scale))

        def on_eval_end(self, metrics):
            self.scores.append(metrics["val/loss"])

    write(space.folder / "w.safetensors", **TRAINED)
    trainer = pet("eval.weights=w.safetensors", kind=Early)
    assert trainer.scale == 1
    trainer.evaluate()
    assert trainer.scores == [pytest.approx(loss_of(network(), gain=3))]
    assert (trainer.gain, trainer.scale, trainer.options) == (1, 1, Pets.Options())


def test_preprocessing_that_no_option_sets_is_compared(load, tmp_path):
    write(tmp_path / "w.safetensors", {"mean": [0.5]})
    assert not load(network(), tmp_path / "w.safetensors", whole=True, mean=(0.5,)).warned
    changed = load(network(), tmp_path / "w.safetensors", whole=True, mean=(0.4,))
    assert changed.warned
    assert "mean was [0.5], is now [0.4]" in changed.text


def test_one_of_our_checkpoints_serves_as_a_weights_file(pet, space):
    trained = pet("options.gain=3").fit()
    checkpoint = "run/checkpoints/step-00000004.pt"
    assert (
        pet(f"eval.weights={checkpoint}", "run.dir=b").evaluate()["val/loss"] == trained["val/loss"]
    )
    assert Predictor.load(checkpoint, trainer=Pets).description["g"] == 3
    assert_close(read_weights(f"{checkpoint}#model").tensors, torch.load(checkpoint)["model"], 0)

    older = {key: value for key, value in torch.load(checkpoint).items() if key != "facts"}
    torch.save(older, "older.pt")
    assert Predictor.load("older.pt", config="config.yaml").description["g"] == 3


def test_predicting_with_a_foreign_file_needs_a_config(pet, space):
    torch.save({"net": network().state_dict()}, "theirs.ckpt")
    Image.new("RGB", (4, 4), (255, 0, 51)).save("a.png")
    with pytest.raises(DataError, match="--config CONFIG"):
        Predictor.load("theirs.ckpt")
    expected = network().eval()(torch.tensor([[2, 0, 0.4]], dtype=torch.float64))[0].tolist()
    config = load_config("config.yaml", ["options.gain=2"])
    assert Predictor.load("theirs.ckpt", config=config)("a.png") == pytest.approx(expected)

    predict = [*PYTHON, "predict", "theirs.ckpt#net", "a.png"]
    assert "need --config" in space.launch([*predict, "options.gain=2"]).finish(2)
    space.launch([*predict, "--config", "config.yaml", "options.gain=2"]).finish()
    (entry,) = json.loads((space.folder / "predictions/predictions.json").read_text())["images"]
    np.testing.assert_allclose(entry["prediction"], expected)
