"""The network, losses, augmentation and scores, against plain references."""

import random

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from mask_sets import SHADES, scene
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from robusttrain import ConfigError, DataError
from robusttrain.vision import DeepLabV3Plus, MaskAugmentation, SegmentationLoss
from robusttrain.vision.segmentation import inference
from robusttrain.vision.segmentation.scoring import class_ious, confusion_matrix


@pytest.mark.parametrize(
    ("backbone", "stride"),
    [
        ("resnet18", 16),
        ("resnet18", 8),
        ("mobilenetv2_100", 16),
        ("mobilenetv2", 8),
        ("xception41", 16),
        ("res2net50_26w_4s", 8),
    ],
)
def test_backbones_dilate_and_train_on_one_odd_sized_image(backbone, stride):
    model = DeepLabV3Plus(5, backbone, stride)
    seen = {}
    model.aspp.register_forward_pre_hook(lambda _, inputs: seen.update(context=inputs[0].shape))
    model.decoder.register_forward_pre_hook(lambda _, inputs: seen.update(skip=inputs[1].shape))
    logits = model(torch.randint(0, 256, (1, 3, 45, 27), dtype=torch.uint8))
    assert logits.shape == (1, 5, 45, 27)
    assert seen["context"][2:] == (48 // stride, 32 // stride)
    assert seen["skip"][2:] == (12, 8)
    rates = {conv.dilation[0] for conv in model.aspp.modules() if isinstance(conv, nn.Conv2d)}
    assert rates == ({1, 6, 12, 18} if stride == 16 else {1, 12, 24, 36})
    logits.square().mean().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet_18", "Did you mean resnet18"),
        ("hf-hub:someone/model", "no model named"),
        ("test_vit", "cannot be dilated"),
        ("resnet18.no_such_tag", "Leave out the tag"),
    ],
)
def test_a_backbone_that_will_not_do_is_refused(backbone, message):
    with pytest.raises(ConfigError, match=message):
        DeepLabV3Plus(2, backbone)


@pytest.mark.parametrize(
    ("backbone", "name"),
    [("test_resnet", "w.pth"), ("mobilenetv2_050", "w.safetensors"), ("test_convnext", "w.bin")],
)
def test_a_classifiers_weights_file_fills_the_backbone(tmp_path, backbone, name):
    classifier = timm.create_model(backbone)
    weights = classifier.state_dict()
    (save_file if name.endswith("safetensors") else torch.save)(weights, tmp_path / name)
    model = DeepLabV3Plus(2, backbone, pretrained=str(tmp_path / name))
    kernels = [[p for p in net.parameters() if p.ndim == 4] for net in (model.backbone, classifier)]
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(*kernels, strict=False))
    with pytest.raises(DataError, match="does not hold the weights of test_efficientnet"):
        DeepLabV3Plus(2, "test_efficientnet", pretrained=str(tmp_path / name))
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=r"options\.pretrained=false"):
        DeepLabV3Plus(2, backbone, pretrained=str(tmp_path / name))


@pytest.mark.hub
def test_hub_weights_fill_the_backbone():
    try:
        reference = timm.create_model("resnet18", pretrained=True).state_dict()
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    loaded = DeepLabV3Plus(2, "resnet18", pretrained=True).backbone.state_dict()
    assert all(torch.equal(value, reference[key]) for key, value in loaded.items())


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 3, 6, 5, dtype=torch.float64, generator=generator)
    masks = torch.randint(0, 3, (4, 6, 5), dtype=torch.uint8, generator=generator)
    masks[0, :3], masks[1], masks[2] = 255, 255, masks[2].clamp(max=1)
    return logits.requires_grad_(), masks


def total(loss, logits, masks, counts=None):
    counts = counts or loss.count_items(masks)
    return sum(term.value / max(counts[term.per], 1) for term in loss(logits, masks).values())


def test_cross_entropy_and_focal_loss_match_their_definitions(batch):
    logits, masks = batch
    weights = [0.5, 2.0, 1.5]
    each = F.cross_entropy(logits, masks.long(), ignore_index=255, reduction="none")[masks != 255]
    weight = torch.tensor(weights, dtype=torch.float64)[masks[masks != 255].long()]
    torch.testing.assert_close(total(SegmentationLoss("ce"), *batch), each.mean())
    torch.testing.assert_close(
        total(SegmentationLoss("ce", weights), *batch), (weight * each).mean()
    )
    focal = (weight * (1 - torch.exp(-each)) ** 1.5 * each).mean()
    torch.testing.assert_close(total(SegmentationLoss("focal", weights, 1.5), *batch), focal)


def test_dice_matches_its_definition(batch):
    by_image = []
    for scores, mask in zip(*batch, strict=True):
        p, truth = scores.softmax(0)[:, mask != 255], mask[mask != 255]
        dice = [
            (2 * p[c][truth == c].sum() + 1) / (p[c].sum() + (truth == c).sum() + 1)
            for c in truth.unique().tolist()
        ]
        by_image += [1 - sum(dice) / len(dice)] if dice else []
    torch.testing.assert_close(total(SegmentationLoss("dice"), *batch), sum(by_image) / 3)


def test_any_split_of_the_batch_gives_the_same_gradient(batch):
    logits, masks = batch
    loss = SegmentationLoss("ce+focal+dice", [1, 2, 3])
    counts = loss.count_items(masks)
    parts = sum(total(loss, logits[a:b], masks[a:b], counts) for a, b in ((0, 1), (1, 2), (2, 4)))
    gradients = [torch.autograd.grad(value, logits)[0] for value in (total(loss, *batch), parts)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-15)
    assert not gradients[0][1].any()


@pytest.mark.parametrize("label", [0, 1, 255])
def test_certain_or_ignored_pixels_give_finite_gradients(label):
    logits = torch.tensor([1e4, -1e4], dtype=torch.float16).view(1, 2, 1, 1).requires_grad_()
    masks = torch.full((1, 1, 1), label, dtype=torch.uint8)
    value = total(SegmentationLoss("ce+focal+dice", gamma=0.5), logits, masks)
    assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all()


def test_augmented_masks_stay_on_their_pixels():
    image, mask = map(Image.fromarray, scene(0, 96, 150))
    augment = MaskAugmentation((0.3, 3.0), "any", color_jitter=0)
    shares_ignored = []
    for seed in range(60):
        random.seed(seed)
        crop, labels = map(np.asarray, augment(image, mask, 64))
        assert crop.shape == (64, 64, 3) and set(np.unique(labels)) <= {0, 1, 2, 255}
        by_shade = np.abs(crop[:, :, None].astype(int) - SHADES).sum(axis=3).argmin(axis=2)
        assert (by_shade == labels)[labels != 255].mean() > 0.98
        assert (crop[labels == 255] == (124, 116, 104)).all()
        shares_ignored.append((labels == 255).mean())
    assert min(shares_ignored) == 0 and max(shares_ignored) > 0.4


@pytest.mark.parametrize(("flip", "outcomes"), [("none", 1), ("horizontal", 2), ("any", 8)])
def test_flips(flip, outcomes):
    image, mask = map(Image.fromarray, scene(0, 32, 32))
    random.seed(0)
    crops = [MaskAugmentation((1, 1), flip, 0.3)(image, mask, 32) for _ in range(80)]
    assert len({labels.tobytes() for _, labels in crops}) == outcomes
    assert len({crop.tobytes() for crop, _ in crops}) > 70


def test_iou_matches_counting_by_sets():
    random_numbers = np.random.default_rng(0)
    truth = random_numbers.choice(np.array([0, 1, 200, 255], np.uint8), (30, 40))
    predicted = random_numbers.choice(np.array([0, 1, 2, 200], np.uint8), (30, 40))
    ious = class_ious(confusion_matrix(torch.tensor(truth), torch.tensor(predicted), 201).numpy())
    for c in (0, 1, 2, 200):
        a, b = truth == c, (predicted == c) & (truth != 255)
        assert ious[c] == (a & b).sum() / (a | b).sum()
    assert np.isnan(ious[3:200]).all()


def test_scaling_up_a_few_classes_at_a_time_gives_the_same_mask(monkeypatch):
    scores = torch.randn(7, 9, 11, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(scores[None], (40, 50), mode="bilinear")[0].argmax(0)
    monkeypatch.setattr(inference, "_UPSAMPLED_SCORES_AT_ONCE", 2 * 40 * 50)
    assert torch.equal(inference.best_classes(scores, (40, 50)).long(), expected)


@pytest.mark.parametrize("size", [(6, 6), (6, 7)])
def test_an_atrous_rate_beyond_a_small_crop_is_still_the_convolution(size):
    layer = DeepLabV3Plus(2, "test_resnet").aspp.branches[1][0].double()
    torch.nn.init.normal_(layer.weight)
    features = torch.randn(2, layer.in_channels, *size, dtype=torch.float64)
    torch.testing.assert_close(layer.train()(features), layer.eval()(features))
