"""The rows of a head follow the names of the classes."""

import sys
from pathlib import Path

import pytest
import torch
from harness import assert_close
from pets import network
from torch import nn

from robusttrain import ConfigError, DataError, vision
from robusttrain.checkpoint.weights import write_weights

OLD, TURNED, OTHERS = ["cat", "dog", "eel"], ["eel", "cat", "dog"], ["fox", "gnu", "hen"]
IMAGES = torch.randint(256, (1, 3, 64, 64), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture
def stored(tmp_path):
    def write(model, classes=OLD):
        described = model.describe() if hasattr(model, "describe") else {}
        file = tmp_path / "w.safetensors"
        write_weights(file, model.state_dict(), description={**described, "classes": classes})
        return file

    return write


def built_in(family, classes, folder):
    if family == "deeplab":
        return vision.DeepLabV3Plus(len(classes), "test_resnet").eval()
    from tiny_detectors import SMALL, tiny_config

    if family in ("fcos", "retinanet", "faster_rcnn"):
        return vision.build_torchvision_detector(family, classes, vision.Sizing(64), **SMALL).eval()
    pytest.importorskip("transformers")
    tiny_config(family).save_pretrained(folder)
    checkpoint = vision.DetrCheckpoint(str(folder), pretrained=False)
    return checkpoint.build(classes, checkpoint.sizing(64)).eval()


@torch.no_grad()
def scores(model, classes):
    """What the network's own forward pass says of each class, by name."""
    if isinstance(model, vision.DeepLabV3Plus):
        return dict(zip(classes, model(IMAGES).unbind(1), strict=True))
    if hasattr(model, "roi_heads"):
        predictor = model.roi_heads.box_predictor
        logits, boxes = predictor(torch.ones(1, predictor.cls_score.in_features))
        both = torch.cat([logits[0, :, None], boxes.view(-1, 4)], 1)
        return dict(zip(["none", *classes], both, strict=True))
    if hasattr(model, "head"):
        logits = model.head(list(model.backbone(model.normalise(IMAGES)).values()))["cls_logits"]
        return dict(zip(classes, logits.unbind(-1), strict=True))
    inner, hidden = model.network, torch.ones(32)
    if model.model_type == "detr":
        return dict(zip([*classes, "none"], inner.class_labels_classifier(hidden), strict=True))
    heads = [*inner.model.decoder.class_embed, inner.model.enc_score_head]
    logits = torch.stack([head(hidden) for head in heads], 1)
    embedded = inner.model.denoising_class_embed.weight
    both = [torch.cat(pair) for pair in zip(logits, embedded, strict=False)]
    return dict(zip([*classes, "none"], [*both, embedded[-1]], strict=True))


@pytest.mark.parametrize(
    "family", ["deeplab", "fcos", "retinanet", "faster_rcnn", "rt_detr", "detr"]
)
def test_every_built_in_family(family, load, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[1] / "detection")])
    old = built_in(family, OLD, tmp_path)
    for parameter in old.parameters():
        parameter.data += torch.randn_like(parameter) / 50
    file, before = stored(old), scores(old, OLD)
    for classes, whole in ((TURNED, True), (["Eel", "fox", "cat", "gnu"], False)):
        new = built_in(family, classes, tmp_path)
        loaded = load(new, file, whole, classes=classes)
        after = {name.lower(): value for name, value in scores(new, classes).items()}
        assert_close(
            {k: before[k] for k in after if k in before},
            {k: after[k] for k in after if k in before},
            1e-5,
        )
        assert not loaded.warned
        assert "Left as built" not in loaded.text
    assert "New, so left as built: fox, gnu. Only in the file: dog." in loaded.text
    with pytest.raises(DataError, match="was trained on the classes"):
        load(new, file, whole=True, classes=classes)


def test_a_published_head_that_was_kept_gives_its_rows_to_a_plain_one(load, stored):
    from robusttrain.vision.detection.models.assembly import assemble
    from robusttrain.vision.detection.models.base import ModelSpec

    def detector(classes, size, outputs):
        network = {"backbone": "test_resnet", "width": 64, "head_depth": 1}
        return assemble(ModelSpec("fcos", classes, vision.Sizing(64), size, outputs, network))

    old, new = detector(OLD, 9, [7, 2, 5]), detector(OLD, 3, [0, 1, 2])
    name = "head.classification_head.cls_logits.weight"
    loaded = load(new, stored(old), classes=OLD)
    assert_close(loaded.tensors[name], old.state_dict()[name][[7, 2, 5]], 0)


@pytest.mark.parametrize("classes", [TURNED, ["dog", "fox"], ["fox", "eel", "dog", "cat"], OTHERS])
def test_an_own_model_whose_hidden_layer_has_the_same_size(load, stored, classes):
    old, new = network(), network(len(classes), seed=0)
    expected = old.state_dict()
    for name in ("weight", "bias"):
        trained = dict(zip(OLD, getattr(old.head, name), strict=True))
        fresh = zip(classes, getattr(new.head, name).clone(), strict=True)
        expected[f"head.{name}"] = torch.stack([trained.get(label, row) for label, row in fresh])
    loaded = load(new, stored(old), classes=classes)
    assert_close(loaded.tensors, expected, 0)
    assert loaded.warned == (classes == OTHERS)


def layers(**parts):
    return nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in parts.items()})


@pytest.mark.parametrize(
    ("build", "turned", "doubted"),
    [
        (lambda: layers(fc1=(5, 3), fc2=(3, 3)), ["fc2"], None),
        (lambda: layers(head=(8, 3), stem=(3, 8), aux_out=(8, 3)), ["head", "aux_out"], None),
        (lambda: layers(cls_score=(8, 3), box_head=(8, 3)), ["cls_score"], None),
        (
            lambda: layers(rpn_cls=(8, 3), cls_score=(8, 3), bbox_pred=(8, 12)),
            ["cls_score", "bbox_pred"],
            None,
        ),
        (lambda: layers(classifier=(8, 3), rgb=(8, 3)), ["classifier"], "rgb may"),
        (lambda: layers(cls_logits=(8, 6)), [], "cls_logits may"),
        (lambda: layers(out=(8, 4)), [], "No head was found"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.ConvTranspose2d(3, 3, 1)), ["1"], None),
    ],
)
def test_what_is_taken_for_a_head_and_what_is_left_in_doubt(load, stored, build, turned, doubted):
    old = build()
    expected = old.state_dict()
    for name, value in expected.items():
        if name.split(".")[0] in turned:
            expected[name] = value.roll(len(value) // 3, dims=int(value.dim() == 4))
    loaded = load(build(), stored(old), classes=TURNED)
    assert_close(loaded.tensors, expected, 0)
    assert loaded.warned == bool(doubted)
    assert not doubted or (doubted in loaded.text and "class_layers" in loaded.text)


def test_a_head_of_a_fixed_size_is_not_copied_in_silence(load, stored):
    loaded = load(layers(out=(8, 10)), stored(layers(out=(8, 10))), classes=["dog"])
    assert loaded.warned
    assert "No head was found" in loaded.text


def test_eval_reorders_an_own_model_only_if_it_names_its_heads(load, stored):
    old, new = (layers(a=(8, 3), b=(8, 3)) for _ in range(2))
    with pytest.raises(DataError, match=r"in the weights' order, or .*class_layers"):
        load(new, stored(old), whole=True, classes=TURNED)
    load(new, stored(old), whole=True, classes=TURNED, class_layers=["a"])
    assert_close([new.a.weight, new.b.weight], [old.a.weight[[2, 0, 1]], old.b.weight], 0)
    with pytest.raises(ConfigError, match="no such layer"):
        load(new, stored(old), classes=TURNED, class_layers=["c"])


@pytest.mark.parametrize(
    "names",
    [
        {"meta": {"dataset_meta": {"classes": tuple(OLD), "palette": [1]}}},
        {"meta": {"CLASSES": OLD}},
        {"class_to_idx": {"eel": 2, "cat": 0, "dog": 1}},
        {"classes": 3},
    ],
)
def test_names_in_other_peoples_files(load, tmp_path, names):
    torch.save({"state_dict": network().state_dict(), **names}, tmp_path / "w.pth")
    loaded = load(network(seed=0), tmp_path / "w.pth", classes=TURNED)
    has_names = names != {"classes": 3}
    assert_close(loaded.tensors["head.bias"], network().head.bias.roll(int(has_names)), 0)
    assert ("does not name its classes, so its head (head) is taken" in loaded.text) != has_names
