"""The recipes, with weights that come without their config or without a description."""

import numpy as np
import pytest
import torch
from PIL import Image

from robusttrain import load_config
from robusttrain.checkpoint.weights import read_weights, write_weights
from robusttrain.launch.job import import_trainer
from robusttrain.vision import Predictor


@pytest.mark.parametrize(("task", "automatic"), [("segmenter", "auto"), ("detector", None)])
def test_a_forgotten_image_size_comes_from_the_weights(task, automatic, request, tmp_path):
    trained = request.getfixturevalue(task)
    name, *settings = (word for word in trained.arguments if "image_size" not in word)
    # As if the size had been chosen by the data of the time, which then is not in the options.
    weights, file = read_weights(trained.run / "model.safetensors"), tmp_path / "w.safetensors"
    options = weights.options | {"image_size": automatic, "data": "gone"}
    write_weights(file, weights.tensors, options=options, description=weights.description)
    config = load_config(name, [*settings, f"run.dir={tmp_path / 'run'}", f"eval.weights={file}"])
    config.options.image_size = 160

    scores = import_trainer(config)(config).evaluate()
    assert scores == {name: trained.metrics[name] for name in scores}
    assert "Took options.image_size=64 from" in (tmp_path / "run/events.jsonl").read_text()


def test_predict_and_export_a_pth_file_with_a_config(segmenter, command):
    tensors = read_weights(segmenter.run / "model.safetensors").tensors
    torch.save({"model_state": {f"module.{k}": v for k, v in tensors.items()}}, "theirs.pth")
    picture = segmenter.data / "val/images/20.png"
    without_data = [word for word in segmenter.arguments if not word.startswith("options.data=")]
    refused = command("export", "theirs.pth")
    assert (refused.status, "--config CONFIG" in refused.text) == (2, True)

    forgetful = command("predict", "theirs.pth", picture, "--config", *without_data)
    assert "add options.data=FOLDER" in forgetful.text
    done = command("predict", "theirs.pth", picture, "--config", *segmenter.arguments)
    assert "does not record its preprocessing" in done.text
    expected = Predictor.load(segmenter.run)(picture)
    np.testing.assert_array_equal(Image.open("predictions/masks/20.png"), expected)
