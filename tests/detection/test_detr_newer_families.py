"""RF-DETR, LW-DETR and DEIMv2, with random weights, against transformers itself."""

import copy
import functools

import numpy as np
import pytest
import torch
from tiny_detectors import disturb, labels_of, loss_of_parts, random_samples, tiny_config

from robusttrain import load_config
from robusttrain.errors import ConfigError
from robusttrain.optim.defaults import default_optimizer
from robusttrain.vision import DetrCheckpoint, Sizing, collate_boxes
from robusttrain.vision.deploy.exporting import export_onnx
from robusttrain.vision.deploy.predictor import DetectionPredictor

transformers = pytest.importorskip("transformers", minversion="5.9")
SIDES = {"rf_detr": 112, "lw_detr": 64, "deimv2": 64, "deimv2/lite": 64, "deimv2/dinov3": 64}
FAMILIES = ["rf_detr", "lw_detr", "deimv2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model's folder, and transformers' own model as loaded from it."""

    @functools.cache
    def save(name):
        folder, auto = tmp_path_factory.mktemp("tiny"), transformers.AutoModelForObjectDetection
        torch.manual_seed(0)
        disturb(auto.from_config(tiny_config(name))).save_pretrained(folder)
        return folder, auto.from_pretrained(folder)

    return save


@pytest.fixture(scope="module")
def models(saved):
    """Gives copies of our model and of transformers' own."""

    @functools.cache
    def load(name):
        checkpoint = DetrCheckpoint(str(saved(name)[0]))
        return checkpoint.build(["cat", "dog"], checkpoint.sizing(SIDES[name])), saved(name)[1]

    return lambda name: copy.deepcopy(load(name))


def untrained(name, folder, **settings):
    config = tiny_config(name)
    config.update(settings)
    config.save_pretrained(folder)
    return DetrCheckpoint(str(folder), pretrained=False)


def samples_for(name, counts):
    return random_samples(counts, (SIDES[name], SIDES[name]))


def picture(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("name", SIDES)
def test_the_training_loss_is_transformers_own(name, models):
    ours, theirs = models(name)
    for counts in ([3, 0, 1], [0, 0]):
        samples = samples_for(name, counts)
        images = ours.normalise(collate_boxes(samples).images)
        with torch.no_grad():
            torch.manual_seed(1)  # for the noise of the denoising queries
            expected = theirs.train()(images, labels=labels_of(samples)).loss
            torch.manual_seed(1)
            torch.testing.assert_close(sum(loss_of_parts(ours, [samples]).values()), expected)


def whole_and_split(model, samples, is_wanted=lambda term: True):
    """The loss and the gradients in float64, on one rank and with one rank for each image."""
    model.double()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()  # SyncBN has its own tests
    for parts in ([samples], [[sample] for sample in samples]):
        terms = loss_of_parts(model, parts)
        total = sum(value for term, value in terms.items() if is_wanted(term))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        yield total, torch.autograd.grad(total, weights, materialize_grads=True)


@pytest.mark.parametrize("counts", [[3, 0, 1], [0, 0]])
@pytest.mark.parametrize("name", ["rf_detr", "lw_detr"])
def test_ranks_compute_one_ranks_gradients_with_groups_of_queries(name, counts, models):
    model, _ = models(name)
    embeddings = model.network.model.backbone.backbone.embeddings
    embeddings.position_embeddings.requires_grad_(name != "rf_detr")  # it resizes them in float32
    whole, split = whole_and_split(model, samples_for(name, counts))
    torch.testing.assert_close(split, whole, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("dense", "exact"), [(True, "mal"), (False, "mal bbox giou fgl")])
def test_which_of_deimv2s_terms_add_up_over_ranks(dense, exact, models, monkeypatch):
    """With dense matching, the box terms are divided by a count that the forward pass gives."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # its loss casts to float32
    model, _ = models("deimv2")
    model.network.config.update({"num_denoising": 0, "use_dense_one_to_one": dense})
    samples = samples_for("deimv2", [3, 0, 1])
    whole, split = whole_and_split(model, samples, lambda term: term.split("_")[0] in exact.split())
    torch.testing.assert_close(split, whole, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["rf_detr", "lw_detr"])
def test_bf16_keeps_exact_proposals_and_survives_a_confident_score(name, models):
    model, _ = models(name)
    torch.nn.init.constant_(model.network.class_embed.bias, 20)
    samples = samples_for(name, [2, 0])
    with torch.autocast("cpu", torch.bfloat16):
        assert sum(loss_of_parts(model, [samples]).values()).isfinite()
        output = model.network(model.normalise(collate_boxes(samples).images))
    assert output.enc_outputs_coord_logits.dtype == torch.float32


@pytest.mark.parametrize("name", SIDES)
def test_a_description_rebuilds_a_model_that_gives_the_image_processors_boxes(name, models):
    model, theirs = models(name)
    rebuilt = DetectionPredictor.build_model(model.describe())
    rebuilt.load_state_dict(model.state_dict())
    side = SIDES[name]
    # RF-DETR's processor shrinks without antialiasing, so it gets an image of the final size.
    image = picture(side, side) if name == "rf_detr" else picture(90, 150)
    ours = DetectionPredictor(rebuilt.eval(), model.describe())(image, threshold=0)

    kind = {"rf_detr": "RfDetr", "lw_detr": "DeformableDetr"}.get(name, "RTDetr")
    settings = {"do_normalize": True} if name == "deimv2/dinov3" else {}
    size = {"height": side, "width": side}
    processor = getattr(transformers, f"{kind}ImageProcessor")(size=size, **settings)
    with torch.no_grad():
        outputs = theirs.eval()(**processor(images=image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0, [image.shape[:2]])
    count = len(found["scores"])  # some processors keep only as many as there are queries
    assert count >= 12
    assert ours.labels[:count].tolist() == found["labels"].tolist()
    np.testing.assert_allclose(ours.scores[:count], found["scores"], atol=1e-5)
    np.testing.assert_allclose(ours.xyxy[:count], found["boxes"], atol=0.01)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_classes_replace_every_class_layer_and_nothing_else(name, saved):
    folder, theirs = saved(name)
    checkpoint = DetrCheckpoint(str(folder))
    model = checkpoint.build(["a", "b"], checkpoint.sizing(SIDES[name]))
    ours, stored = model.network.state_dict(), theirs.state_dict()
    new = {key for key in ours if not torch.equal(ours[key], stored[key])}
    with torch.device("meta"):
        config = tiny_config(name, labels="abcde")
        wider = transformers.AutoModelForObjectDetection.from_config(config).state_dict()
    assert new == {key for key in ours if ours[key].shape != wider[key].shape}
    assert {f"network.{key}" for key in new} == model.class_heads().rows.keys()


@pytest.mark.parametrize(
    ("name", "asked", "rounded", "least"),
    [("rf_detr", 640, 672, 280), ("lw_detr", 224, 256, 192), ("deimv2/lite", 330, 352, 256)],
)
def test_a_size_is_rounded_with_a_notice_or_refused(name, asked, rounded, least, tmp_path):
    checkpoint, said = untrained(name, tmp_path, num_queries=300), []
    sizing = checkpoint.sizing(asked)
    checkpoint.build(["a"], sizing, notify=lambda message, kind: said.append(message))
    assert sizing.resized(3, 4) == (rounded, rounded)
    assert len(said) == 1 and f"from {asked} to {rounded} px" in said[0]

    model = checkpoint.build(["a"], checkpoint.sizing(least), notify=pytest.fail).eval()
    too_small = least - sizing.multiple
    with pytest.raises(ConfigError, match=f"at least {least}"):
        checkpoint.sizing(too_small)
    with torch.no_grad():  # the limit is the network's own
        model.network(torch.rand(1, 3, least, least))
        with pytest.raises(RuntimeError, match="out of range"):
            model.network(torch.rand(1, 3, too_small, too_small))


@pytest.mark.parametrize("sizing", [Sizing(640, stretch=True), Sizing(560, multiple=56)])
def test_a_users_own_sizing_must_fit_the_windows(sizing, tmp_path):
    with pytest.raises(ConfigError, match="multiple of 56"):
        untrained("rf_detr", tmp_path).build(["a"], sizing)


def test_the_own_size_is_the_processors_or_else_the_configs(tmp_path):
    assert DetrCheckpoint("rf_detr", pretrained=False).sizing().longer_side == 560
    assert DetrCheckpoint("lw_detr", pretrained=False).sizing().longer_side == 640
    assert untrained("deimv2/lite", tmp_path, eval_size=[320, 320]).sizing().longer_side == 320
    transformers.RTDetrImageProcessor(size={"height": 416, "width": 416}).save_pretrained(tmp_path)
    assert DetrCheckpoint(str(tmp_path)).sizing().longer_side == 416


@pytest.mark.parametrize("name", ["rf_detr", "deimv2", "deimv2/dinov3"])
def test_the_recipes_config_slows_down_the_backbone(name, models):
    model, theirs = models(name)
    optim = load_config("configs/rtdetr.yaml").optim
    groups = default_optimizer(model, optim).param_groups
    slow = {weight for group in groups if group["lr"] < optim.lr for weight in group["params"]}
    path = {"deimv2": "conv_encoder.model", "deimv2/dinov3": "conv_encoder.backbone"}
    assert slow == set(model.network.model.get_submodule(path.get(name, "backbone")).parameters())
    assert list(model.state_dict()) == [f"network.{key}" for key in theirs.state_dict()]


def test_rf_detr_is_exported_by_tracing(models, tmp_path, capfd):
    """The export compares onnxruntime with PyTorch, whose own resizing runs when not traced."""
    model, _ = models("rf_detr")
    predictor = DetectionPredictor(model.eval(), model.describe())
    exported = export_onnx(predictor, [picture(90, 150)], tmp_path / "model.onnx", {})
    assert exported.comparison.matched_boxes == exported.comparison.boxes == 48
    assert exported.comparison.largest_difference < 1e-5
    assert "Tracing failed" not in "".join(capfd.readouterr())
