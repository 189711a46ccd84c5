"""Our losses for the DETR family, against those of transformers that they replace."""

import copy

import pytest
import torch
from tiny_detectors import disturb, tiny_config

from robusttrain.vision.detection.models.detr_losses import LOSSES

transformers = pytest.importorskip("transformers")
OTHER_WEIGHTS = {"matcher_class_cost": 7.0, "matcher_gamma": 1.0, "weight_loss_vfl": 3.0}
CASES = [
    *((model_type, {"auxiliary_loss": True}) for model_type in LOSSES),
    *((model_type, {"auxiliary_loss": False}) for model_type in ("rt_detr", "deformable_detr")),
    ("rt_detr", {"use_focal_loss": False, "num_denoising": 0}),
    ("rt_detr", {**OTHER_WEIGHTS, "focal_loss_alpha": 0.4, "focal_loss_gamma": 1.5}),
    ("detr", {"class_cost": 9, "eos_coefficient": 0.5, "giou_loss_coefficient": 3}),
    ("conditional_detr", {"class_cost": 9, "focal_alpha": 0.6}),
    ("lw_detr", {"class_cost": 9, "focal_alpha": 0.6, "class_loss_coefficient": 3}),
    ("rf_detr", {"auxiliary_loss": False, "bbox_cost": 1, "bbox_loss_coefficient": 3}),
]


@pytest.fixture(autouse=True)
def double_precision():
    """In float32, rounding could change a matching, and would hide a small mistake."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def networks(model_type, settings):
    """The same weights twice: with our loss, and with transformers' own."""
    torch.manual_seed(0)
    config = tiny_config(model_type, labels="abc")
    config.update(settings)
    theirs = transformers.AutoModelForObjectDetection.from_config(config).double().train()
    ours = copy.deepcopy(disturb(theirs))
    ours.loss_function = LOSSES[model_type]
    assert theirs.loss_function.__module__.startswith("transformers.")
    return ours, theirs


def random_images(model_type, count):
    side = 56 if model_type == "rf_detr" else 64
    return torch.rand(count, 3, side, side)


def random_labels(counts):
    return [
        {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + 0.4 * torch.rand(count, 4)}
        for count in counts
    ]


def terms_and_gradients(network, images, labels):
    torch.manual_seed(1)  # for the noise of the denoising queries
    network.zero_grad()
    output = network(images, labels=labels)
    output.loss.backward()
    terms = {k: v for k, v in output.loss_dict.items() if not k.startswith("cardinality")}
    return {"total": output.loss, **terms}, {k: v.grad for k, v in network.named_parameters()}


@pytest.mark.parametrize(("model_type", "settings"), CASES)
def test_terms_and_gradients_are_those_of_transformers(model_type, settings):
    ours, theirs = networks(model_type, settings)
    # The last has more objects than the model has queries.
    for counts in ([3, 0, 1], [0, 0], [2, 15]):
        images, labels = random_images(model_type, len(counts)), random_labels(counts)
        actual, expected = (terms_and_gradients(each, images, labels) for each in (ours, theirs))
        assert list(actual[0]) == list(expected[0])
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("model_type", ["rt_detr", "detr", "deformable_detr", "lw_detr"])
def test_nan_reaches_the_loss_and_raises_nothing(model_type):
    ours, _ = networks(model_type, {})
    output = ours(torch.full((2, 3, 64, 64), torch.nan), labels=random_labels([2, 1]))
    assert output.loss.isnan()
