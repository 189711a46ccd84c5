"""The torchvision detectors, against torchvision itself."""

import pytest
import timm
import torch
from tiny_detectors import SMALL, loss_of_parts, random_samples
from torchvision.models import get_model, get_model_weights
from torchvision.models.detection import FCOS
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import generalized_box_iou_loss

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision import Sizing, build_torchvision_detector, collate_boxes
from robusttrain.vision.detection.models.anchors import STRIDES
from robusttrain.vision.detection.models.assembly import COCO_ARCHITECTURES
from robusttrain.vision.detection.models.fcos_loss import assign_cells, fcos_loss_sums

MODELS = ["fcos", "retinanet", "faster_rcnn"]


def build(model, classes=("cat", "dog"), **settings):
    torch.manual_seed(0)
    return build_torchvision_detector(model, classes, Sizing(128), **{**SMALL, **settings})


@pytest.mark.parametrize("true_strides", [True, False])
@pytest.mark.parametrize("size", [(96, 128), (1184, 1312)])
def test_fcos_assigns_and_scores_cells_as_torchvision_does(size, true_strides):
    model = build("fcos")
    model.anchor_generator.true_strides = true_strides
    samples = random_samples([25, 0], size)
    batch = collate_boxes(samples)
    targets = [
        {"boxes": torch.tensor(s.objects.xyxy).double(), "labels": torch.tensor(s.objects.labels)}
        for s in samples
    ]
    levels = [torch.zeros(2, 1, -(-size[0] // s), -(-size[1] // s)).double() for s in STRIDES]
    anchors = model.anchor_generator(ImageList(batch.images, [size] * 2), levels)
    widths = {"cls_logits": 2, "bbox_regression": 4, "bbox_ctrness": 1}
    outputs = {k: 4 * torch.rand(2, len(anchors[0]), n).double() for k, n in widths.items()}
    expected = FCOS.compute_loss(model, targets, outputs, anchors, [x[0].numel() for x in levels])

    found = assign_cells(batch, model.anchor_generator)
    wanted = map(torch.tensor, (found.cells, batch.labels[found.boxes], found.distances))
    sums = fcos_loss_sums(outputs, *wanted)
    for name in ("classification", "bbox_ctrness"):
        torch.testing.assert_close(sums[name] / len(found.cells), expected[name])

    cells, boxes = torch.cat(anchors)[found.cells], torch.tensor(batch.boxes[found.boxes]).double()
    guessed = model.box_coder.decode(outputs["bbox_regression"].flatten(0, 1)[found.cells], cells)
    misfit = generalized_box_iou_loss(guessed, boxes)
    torch.testing.assert_close(misfit.mean(), expected["bbox_regression"])
    left, top, right, bottom = model.box_coder.encode(cells, boxes).T
    centerness = (-((left / right).log().abs() + (top / bottom).log().abs()) / 2).exp()
    torch.testing.assert_close(sums["bbox_regression"], 3 * (centerness * misfit).sum())


@pytest.mark.parametrize("name", ["fcos", "retinanet"])
def test_the_loss_is_the_same_however_the_batch_is_split(name):
    model = build(name).double()
    model.backbone.eval()
    samples = random_samples([5, 0, 1])
    whole = loss_of_parts(model, [samples])
    split = loss_of_parts(model, [[sample] for sample in samples])
    torch.testing.assert_close(split, whole, rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_boxes_keep_full_precision_under_autocast(name):
    model = build(name)
    batch = collate_boxes(random_samples([2, 0], (64, 64)))
    with torch.autocast("cpu", torch.bfloat16):
        losses = [getattr(term, "value", term) for term in model(batch).values()]
        corners, _, _ = model.eval().find(batch.images, [(64, 64)] * 2)[0]
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses)
    assert corners.dtype == torch.float32


@pytest.mark.parametrize("name", MODELS)
def test_a_coco_checkpoint_gives_torchvisions_detections(name, tmp_path):
    torch.manual_seed(0)
    prefix = "box_" if name == "faster_rcnn" else ""
    settings = {"min_size": 64, "max_size": 96, f"{prefix}score_thresh": 0.0}
    reference = get_model(COCO_ARCHITECTURES[name], weights_backbone=None, **settings).eval()
    for module_name, module in reference.named_modules():
        if module_name.endswith("bn3"):
            module.weight.data.fill_(0.1)  # keeps an untrained ResNet's outputs in range
        if module_name.endswith("bbox_reg"):
            module.bias.data.fill_(0.3)
    torch.save(reference.state_dict(), tmp_path / "coco.pth")
    categories = get_model_weights(COCO_ARCHITECTURES[name])["COCO_V1"].meta["categories"]
    classes = [each for each in categories[::-1] if each not in ("N/A", "__background__")]
    said = []
    source = {"pretrained": str(tmp_path / "coco.pth"), "notify": lambda m, kind: said.append(m)}
    model = build(name, classes, **source).eval()
    if name == "faster_rcnn":
        model.roi_heads.score_thresh = 0.0
        model.rpn._post_nms_top_n["testing"] = reference.rpn._post_nms_top_n["testing"] = 10
    else:
        model.score_thresh = 0.0
    batch = collate_boxes(random_samples([0], (64, 96)))
    with torch.no_grad():
        (ours,), (theirs,) = model.detect(batch), reference(batch.images / 255)
    names = [categories[label] for label in theirs["labels"]]
    rows = [row for row, each in enumerate(names) if each in classes][:5]
    assert [classes[label] for label in ours.labels[:5]] == [names[row] for row in rows]
    torch.testing.assert_close(
        torch.tensor(ours.xyxy[:5]).float(), theirs["boxes"][rows], atol=1e-2, rtol=0
    )
    assert len(rows) == 5
    assert "head is kept" in said[0]
    assert "Not loaded" not in said[0]

    if name == "fcos":
        build(name, ["cat", "capybara"], **source)
        assert said[1].endswith("untrained: head.classification_head.cls_logits.")
        with pytest.raises(DataError, match="is not torchvision's retinanet"):
            build("retinanet", **source)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext"])
def test_backbone_weights_from_a_file(backbone, tmp_path):
    source = timm.create_model(backbone)
    torch.save({"state_dict": source.state_dict()}, tmp_path / "weights.pt")
    said = []
    settings = {
        "pretrained": str(tmp_path / "weights.pt"),
        "notify": lambda m, kind: said.append(m),
    }
    model = build("fcos", backbone=backbone, **settings)
    for ours, theirs in zip(model.backbone.body.parameters(), source.parameters(), strict=False):
        assert torch.equal(ours, theirs)
    assert said[0].endswith("untrained: backbone.fpn, head.")
    with pytest.raises(DataError, match="does not hold the weights of test_efficientnet"):
        build("fcos", backbone="test_efficientnet", **settings)


@pytest.mark.parametrize("backbone", ["resnet1", "test_vit", "hf-hub:a/b", "resnet18.nope"])
def test_unusable_backbones_are_explained(backbone):
    with pytest.raises(ConfigError, match=r"options\.backbone"):
        build("fcos", backbone=backbone)
