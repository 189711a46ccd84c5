"""The YOLO detector's parts, each against a plain reference."""

import numpy as np
import pytest
import torch
from box_sets import Scene, write_set
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou, generalized_box_iou

from robusttrain.errors import ConfigError
from robusttrain.vision import (
    Boxes,
    DetectionData,
    DetectionDataset,
    Sizing,
    build_yolo_detector,
    collate_boxes,
)
from robusttrain.vision.detection.batch import BoxSample
from robusttrain.vision.detection.yolo.assignment import assign, candidate_cells
from robusttrain.vision.detection.yolo.network import SIZES
from robusttrain.vision.folding import fold_batch_norms

CANVAS = 96, 128


def detector(size="nano", classes=3, **settings):
    names = [str(number) for number in range(classes)]
    return build_yolo_detector(size, names, Sizing(128), **{"pretrained": False, **settings})


def random_batch(random, counts, canvas=CANVAS):
    """Boxes from 1 px to the whole image, and one that is there twice."""
    samples = []
    for count in counts:
        sides = np.exp(random.uniform(0, np.log(canvas[::-1]), (count, 2)))
        corners = random.uniform(0, canvas[::-1] - sides)
        boxes = np.hstack([corners, corners + sides])
        boxes[1:2] = boxes[:1]
        image = torch.from_numpy(random.integers(0, 256, (3, *canvas), np.uint8))
        objects = Boxes(boxes, random.integers(3, size=count))
        samples.append(BoxSample(image, objects, canvas, canvas, 0))
    return collate_boxes(samples)


def all_cells():
    grids = [(s, np.ndindex(CANVAS[0] // s, CANVAS[1] // s)) for s in (8, 16, 32)]
    return [(stride, column, row) for stride, grid in grids for row, column in grid]


def is_candidate(box, stride, *place):
    def fits(line, low, high):
        own = int((low + high) / 2 / stride)
        inside = low < (line + 0.5) * stride < high
        return abs(line - own) <= 2 and (inside or (stride, line) == (8, own))

    return all(fits(line, *box[axis::2]) for axis, line in enumerate(place))


def plain_targets(logits, predicted, boxes, labels):
    """{cell: (box, target)} for one image, one box at a time."""
    ious, owners = box_iou(boxes, predicted), {}
    alignment = logits.sigmoid().T[labels] ** 0.5 * ious.clamp(min=1e-9) ** 6
    for number, box in enumerate(boxes.tolist()):
        near = [at for at, cell in enumerate(all_cells()) if is_candidate(box, *cell)]
        for cell in sorted(near, key=lambda at: -alignment[number, at])[:10]:
            if cell not in owners or ious[number, cell] >= ious[owners[cell], cell]:
                owners[cell] = number
    targets = {}
    for cell, number in owners.items():
        own = [at for at in owners if owners[at] == number]
        relative = alignment[number, cell] / alignment[number, own].max()
        targets[cell] = number, (relative * ious[number, own].max()).item()
    return targets


@pytest.mark.parametrize("seed", range(4))
def test_the_batched_losses_equal_a_plain_loop_over_images_and_boxes(seed):
    torch.manual_seed(seed)
    batch, model = random_batch(np.random.default_rng(seed), [7, 0, 25, 1]), detector().double()
    nn.init.normal_(model.head.classes.weight, std=0.3)
    nn.init.normal_(model.head.boxes.weight, std=0.05)
    with torch.no_grad():
        losses, outputs = model(batch), model.predict_cells(batch.images)
    expected = torch.zeros(3, dtype=torch.float64)
    images = zip(
        *outputs, *(model.per_image(v, batch) for v in (batch.boxes, batch.labels)), strict=True
    )
    for logits, predicted, boxes, labels in images:
        wanted, gious = torch.zeros_like(logits), generalized_box_iou(boxes, predicted)
        for cell, (number, target) in plain_targets(logits, predicted, boxes, labels).items():
            wanted[cell, labels[number]] = target
            expected[1] += 2.5 * target * (1 - gious[number, cell])
        expected[0] += F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        expected[2] += wanted.sum() + 1
    found = losses["classification"].value, losses["box"].value, losses["box"].per
    torch.testing.assert_close(torch.stack(found), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "box", [(0, 0, 1, 1), (13, 13, 15, 15), (126, 0, 128, 96), (0, 0, 128, 96)]
)
def test_every_lone_box_is_learnt_by_some_cell(box):
    image = torch.zeros(3, *CANVAS, dtype=torch.uint8)
    batch = collate_boxes([BoxSample(image, Boxes([box], [0]), CANVAS, CANVAS, 0)])
    logits, predicted = (each[0] for each in detector().eval().predict_cells(batch.images))
    given = map(torch.as_tensor, (candidate_cells(batch), batch.boxes, batch.labels))
    assert assign(logits, predicted.double(), *given).targets.max() > 0


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_the_memory_for_3000_boxes_depends_neither_on_the_cells_nor_on_the_other_images():
    batch = random_batch(np.random.default_rng(0), [3000] + [1] * 7, (640, 640))
    logits, predicted = torch.zeros(8 * 8400, 3), torch.rand(8 * 8400, 4).double().cumsum(1) * 160
    given = [torch.as_tensor(each) for each in (candidate_cells(batch), batch.boxes, batch.labels)]
    with LargestTensor() as largest:
        cells, targets = assign(logits, predicted, *given)
    assert largest.size <= 3007 * 75 * 4  # a padded matrix of IoUs would have 200 million
    assert len(cells[targets > 0].unique()) == (targets > 0).sum() > 1000


def test_the_sizes_grow_and_nano_has_under_3_million_parameters_with_80_classes():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in detector(size, 80).parameters()) for size in SIZES]
    assert counts[0] < 3e6 and counts == sorted(set(counts))


@pytest.mark.parametrize("backbone", ["csp", "test_resnet", "test_efficientnet"])
def test_folding_removes_the_batch_norms_and_changes_no_result(backbone):
    model, images = detector(backbone=backbone).double(), torch.rand(2, 3, *CANVAS) * 255
    for norm in norms_of(model):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.5, 1.5)
    with torch.inference_mode():
        expected, folded = model.eval().predict_cells(images), model.for_inference()
        torch.testing.assert_close(folded.predict_cells(images), expected)
        torch.testing.assert_close(model.predict_cells(images), expected, rtol=0, atol=0)
    assert norms_of(model) and not norms_of(folded)


def test_a_pruned_model_is_run_as_it_is(capsys):
    model = detector()
    prune.l1_unstructured(model.backbone.stem.conv, "weight", 0.5)
    assert model.for_inference() is model and "not folded" in capsys.readouterr().err


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def test_a_norm_stays_where_folding_it_would_change_the_result():
    convs = nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(3))
    norms = nn.ModuleList(nn.BatchNorm2d(2) for _ in range(3))
    for norm in norms:
        nn.init.uniform_(norm.running_mean, 1, 2)
    images = torch.rand(1, 2, 3, 3)

    def run():
        shortcut = convs[0](images)
        twice = convs[1](norms[1](convs[1](shortcut + norms[0](shortcut))))
        return [norms[2](convs[2](twice))]

    model = nn.ModuleList([convs, norms]).eval()
    expected = run()
    fold_batch_norms(model, run)
    assert [type(norm) for norm in norms] == [nn.BatchNorm2d, nn.BatchNorm2d, nn.Identity]
    torch.testing.assert_close(run(), expected)


def test_validation_comes_in_batches_of_one_shape(tmp_path):
    sizes = [(128, 40), (60, 120), (100, 100)] * 4
    scenes = [Scene(str(n), [(0, 5, 5, 30, 30)], size) for n, size in enumerate(sizes)]
    for split in ("train", "val"):
        write_set(tmp_path, "coco", scenes, split=split)
    data = DetectionData(tmp_path)
    dataset = DetectionDataset(data, "val", Sizing(128), rectangular=True)
    batches = [collate_boxes([dataset[at + n] for n in range(4)]) for at in range(0, 12, 4)]
    assert {batch.images.shape[2:] for batch in batches} == {(64, 128), (128, 64), (128, 128)}
    indices = np.hstack([batch.indices for batch in batches])
    assert sorted(indices) == list(range(12))
    assert [dataset.describe_sample(n) for n in range(12)] == [data.val.files[n] for n in indices]
    np.testing.assert_array_equal(
        np.vstack([b.original_sizes for b in batches]), data.val.sizes[indices]
    )


def test_a_backbone_file_is_loaded_and_wrong_options_get_the_fix(tmp_path):
    import timm

    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, file := str(tmp_path / "backbone.pth"))
    model = detector(backbone="test_resnet", pretrained=file)
    assert torch.equal(model.backbone.body.bn1.weight, weights["bn1.weight"])
    assert torch.equal(model.backbone.body.layer1[0].conv1.weight, weights["layer1.0.conv1.weight"])
    with pytest.raises(ConfigError, match=r"train\.init_from"):
        detector(pretrained=file)
    with pytest.raises(ConfigError, match="nano, tiny"):
        detector("huge")
