"""A torchvision detector for a list of classes, from whichever weights were asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torchvision.models import get_model_weights

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.detection.models import fine_tuning
from robusttrain.vision.detection.models.assembly import COCO_ARCHITECTURES, assemble
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.vision.weights import first_line
from robusttrain.watch.heartbeat import note_progress

_CLASS_LAYERS = ("head.classification_head.cls_logits.", "roi_heads.box_predictor.")

Tensors = dict[str, torch.Tensor]


def build_torchvision_detector(
    model: str,
    classes: Sequence[str],
    sizing: Sizing,
    *,
    backbone: str = "resnet18",
    width: int = 96,
    head_depth: int = 2,
    pretrained: bool | str = True,
    max_detections: int = 100,
    load: bool = True,
    notify: Callable[..., None] = lambda message, kind: None,
) -> DetectionModel:
    """`model` is "fcos", "retinanet" or "faster_rcnn".

    `pretrained` is True for the timm backbone's own weights, "coco" for torchvision's whole
    ResNet-50 detector, or a file of either kind. `load=False` downloads nothing, for a model whose
    weights are about to be replaced.
    """
    first = 1 if model == "faster_rcnn" else 0  # its output 0 is the background
    outputs = list(range(first, first + len(classes)))
    spec = ModelSpec(model, list(classes), sizing, first + len(classes), outputs)
    spec.max_detections = max_detections
    tensors = None
    if isinstance(pretrained, str) and pretrained != "coco":
        tensors = _read_file(Path(pretrained).expanduser())
    if pretrained == "coco" or any(name.startswith("backbone.fpn.") for name in tensors or ()):
        return _from_coco(spec, tensors, str(pretrained), load, notify)

    spec.architecture = {"backbone": backbone, "width": width, "head_depth": head_depth}
    if timm.is_model(backbone) and (published := _published_settings(backbone)):
        spec.mean, spec.std = published.mean, published.std
    detector = assemble(spec)
    if load and pretrained:
        source = f"timm's {backbone}" if tensors is None else str(pretrained)
        body = detector.get_submodule("backbone.body")
        missed = fine_tuning.load_fitting(
            body, _download_backbone(backbone) if tensors is None else tensors
        )
        if len(missed) > len(body.state_dict()) / 20:
            raise DataError(
                f"options.pretrained: {source} does not hold the weights of {backbone}: it lacks "
                f"{len(missed)} tensors, such as {min(missed)}. Set options.backbone to its model."
            )
        new = {name for name in detector.state_dict() if not name.startswith("backbone.body.")}
        new |= {f"backbone.body.{name}" for name in missed}
        notify(fine_tuning.loading_summary(source, detector, new, head_kept=False), kind="data")
    return detector


def _published_settings(backbone: str) -> timm.models.PretrainedCfg | None:
    try:
        return timm.models.get_pretrained_cfg(backbone)
    except RuntimeError as error:  # an unknown tag after the dot
        raise ConfigError(f"options.backbone: {error} Leave out the part after the dot.") from None


def _download_backbone(backbone: str) -> Tensors:
    try:
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(backbone, pretrained=True, features_only=True).state_dict()
    except Exception as error:  # the hub's client raises many kinds
        raise DataError(
            f"The pretrained weights of {backbone} could not be loaded ({first_line(error)}). "
            "Set options.pretrained to a file that holds them, or HF_ENDPOINT to a mirror of the "
            "hub, or options.pretrained=false to train from scratch."
        ) from None


def _from_coco(
    spec: ModelSpec, tensors: Tensors | None, source: str, load: bool, notify: Callable[..., None]
) -> DetectionModel:
    name = COCO_ARCHITECTURES[spec.model]
    weights = get_model_weights(name)["COCO_V1"]
    categories = weights.meta["categories"]
    has_coco_head = tensors is None or any(
        key.startswith(_CLASS_LAYERS) and len(value) in (len(categories), 9 * len(categories))
        for key, value in tensors.items()
    )
    kept = fine_tuning.outputs_for(spec.classes, categories) if has_coco_head else None
    if kept:
        spec.head_size, spec.class_outputs = len(categories), kept
    detector = assemble(spec)
    if not load:
        return detector
    if tensors is None:
        source = f"torchvision's COCO {name}"
        try:
            tensors = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"{source} could not be downloaded ({first_line(error)}). Fetch {weights.url} "
                "elsewhere and set options.pretrained to that file, or set options.pretrained=true "
                "for a timm backbone."
            ) from None
        note_progress()
    usable = {k: v for k, v in tensors.items() if kept or not k.startswith(_CLASS_LAYERS)}
    new = fine_tuning.load_fitting(detector, _with_current_names(usable))
    if missed := sorted(key for key in new if not key.startswith(_CLASS_LAYERS)):
        raise DataError(
            f"options.pretrained: {source} is not torchvision's {name}: it lacks {len(missed)} "
            f"tensors, such as {missed[0]}. Check options.model. To start from the weights of an "
            "earlier run, use train.init_from."
        )
    notify(fine_tuning.loading_summary(source, detector, new, head_kept=bool(kept)), kind="data")
    return detector


def _with_current_names(tensors: Tensors) -> Tensors:
    """Older files have "inner_blocks.0.weight" where models now have "inner_blocks.0.0.weight"."""
    renamed = {
        f"{module}.0.{leaf}": tensor
        for module, _, leaf, tensor in ((*k.rpartition("."), v) for k, v in tensors.items())
        if module.startswith("backbone.fpn.")
    }
    return renamed | tensors


def _read_file(path: Path) -> Tensors:
    if not path.is_file():
        raise ConfigError(
            f"options.pretrained: {path} is not a file. Give true, false, coco or a weights file."
        )
    try:
        if path.suffix == ".safetensors":
            content: Any = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model"):
            content = content[key] if isinstance(content.get(key), dict) else content
        return {k.removeprefix("module."): v for k, v in content.items() if torch.is_tensor(v)}
    except Exception as error:  # a damaged pickle raises many kinds
        raise DataError(
            f"options.pretrained: {path} is not a state dict that loads without running code "
            f"({first_line(error)}). Download it again, or save only the tensors."
        ) from None
