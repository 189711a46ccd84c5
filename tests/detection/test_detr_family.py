"""The DETR family, against transformers itself."""

import numpy as np
import pytest
import torch
from tiny_detectors import labels_of, loss_of_parts, random_samples, save_tiny_checkpoint

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision import DetrCheckpoint, Sizing, collate_boxes
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.deploy.predictor import DetectionPredictor
from robusttrain.vision.detection.models import detr_checkpoint

transformers = pytest.importorskip("transformers")
FAMILY = ["rt_detr", "rt_detr_v2", "d_fine", "detr", "conditional_detr", "deformable_detr"]


def load(folder, classes=("cat", "dog"), **settings):
    checkpoint = DetrCheckpoint(str(folder))
    return checkpoint.build(classes, checkpoint.sizing(96), **settings)


@pytest.mark.parametrize("model_type", FAMILY)
def test_the_loss_is_transformers_own_on_any_split(model_type, tmp_path):
    reference = save_tiny_checkpoint(tmp_path, model_type)
    model = load(tmp_path).eval()
    samples = random_samples([3, 0, 1], (96, 96))
    labels = labels_of(samples)
    with torch.no_grad():
        expected = reference(model.normalise(collate_boxes(samples).images), labels=labels).loss
        torch.testing.assert_close(sum(loss_of_parts(model, [samples]).values()), expected)
        split = sum(loss_of_parts(model, [[sample] for sample in samples]).values())
    # D-FINE's distillation term is a mean that cannot be split.
    torch.testing.assert_close(
        split, expected, rtol=0.1 if model_type == "d_fine" else 1e-4, atol=0
    )


@pytest.mark.parametrize("model_type", FAMILY)
def test_a_description_alone_rebuilds_the_model(model_type, tmp_path):
    save_tiny_checkpoint(tmp_path, model_type)
    model = load(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        terms = loss_of_parts(model, [random_samples([2, 0], (96, 96))])
    assert sum(terms.values()).isfinite()
    rebuilt = DetectionPredictor.build_model(model.describe())
    rebuilt.load_state_dict(model.state_dict())
    batch = collate_boxes(random_samples([0], (96, 96)))
    with torch.no_grad():
        (first,), (second,) = model.eval().detect(batch), rebuilt.eval().detect(batch)
    assert len(first) >= 12
    np.testing.assert_array_equal(first.xyxy, second.xyxy)


def test_the_head_is_kept_only_for_the_checkpoints_own_classes(tmp_path):
    reference = save_tiny_checkpoint(tmp_path, labels=["motorbike", "N/A", "sofa"])
    said = []
    model = load(tmp_path, ["Couch", "motorcycle"], notify=lambda m, kind: said.append(m)).eval()
    batch = collate_boxes(random_samples([0], (96, 96)))
    with torch.no_grad():
        (found,), scores = model.detect(batch), reference(batch.images / 255).logits[0].sigmoid()
    for label, output in enumerate([2, 0]):
        expected = scores[:, output].sort(descending=True).values
        np.testing.assert_allclose(found.scores[found.labels == label], expected, rtol=1e-4)
    assert "head is kept" in said[0]

    model = load(tmp_path, ["a", "b", "c"], notify=lambda m, kind: said.append(m))
    assert said[1].endswith(
        "untrained: model.decoder.class_embed, model.denoising_class_embed, model.enc_score_head."
    )
    ours, theirs = model.network.model, reference.model
    assert not torch.equal(ours.enc_score_head.weight, theirs.enc_score_head.weight)
    assert torch.equal(ours.enc_output[0].weight, theirs.enc_output[0].weight)


def test_no_collective_is_left_in_the_loss(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    save_tiny_checkpoint(tmp_path, "table-transformer")  # which keeps transformers' own loss
    monkeypatch.setattr(accelerate.PartialState, "_shared_state", {"num_processes": 2})
    monkeypatch.setattr("transformers.loss.loss_for_object_detection.reduce", None)
    assert sum(loss_of_parts(load(tmp_path), [random_samples([1], (96, 96))]).values()) > 0


def test_rtdetr_builds_offline_at_its_published_size():
    checkpoint = DetrCheckpoint("PekingU/rtdetr_r18vd", pretrained=False)
    with torch.device("meta"):
        model = checkpoint.build([str(index) for index in range(80)], checkpoint.sizing())
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == 20
    assert any(isinstance(m, torch.nn.BatchNorm2d) for m in model.network.model.backbone.modules())
    with pytest.raises(ConfigError, match="at least 128"):
        checkpoint.sizing(96)


def test_a_folder_without_a_model_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"options\.model.*options\.pretrained=false"):
        DetrCheckpoint(str(tmp_path))
    monkeypatch.setattr(detr_checkpoint, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match='pip install "transformers>=5" scipy'):
        DetrCheckpoint(str(tmp_path))


def test_a_description_cannot_ask_for_a_download(tmp_path):
    save_tiny_checkpoint(tmp_path, "detr")
    description = load(tmp_path).describe()
    description["architecture"]["backbone_config"] = {
        "model_type": "timm_backbone",
        "backbone": f"local-dir:{tmp_path}",
    }
    with pytest.raises(DataError, match="plain name"):
        DetectionPredictor.build_model(description)


@pytest.mark.hub
def test_pretrained_detr_gives_the_boxes_that_transformers_gives(shared_data):
    name = "facebook/detr-resnet-50"
    try:
        checkpoint = DetrCheckpoint(name)
        classes = [checkpoint.config.id2label[output] for output in range(91)]
        model = checkpoint.build(classes, checkpoint.sizing(480))
    except DataError as error:
        pytest.skip(str(error))
    assert checkpoint.sizing() == Sizing(1333, 800, multiple=1)
    picture = read_image(sorted((shared_data / "chess/test").glob("*.jpg"))[0])
    ours = DetectionPredictor(model, model.describe())(picture, threshold=0.3)

    size = {"shortest_edge": 480, "longest_edge": 480}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    reference = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    with torch.no_grad():
        outputs = reference(**processor(images=picture, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.3, [picture.shape[:2]])
    order = theirs["scores"].argsort(descending=True)
    assert len(order) > 0
    assert ours.labels.tolist() == theirs["labels"][order].tolist()
    np.testing.assert_allclose(ours.xyxy, theirs["boxes"][order], atol=0.05)
    np.testing.assert_allclose(ours.scores, theirs["scores"][order], atol=1e-4)
