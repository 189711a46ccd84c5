"""A torchvision detector for a list of classes, from whichever weights were asked for."""

from collections.abc import Callable, Sequence

from torchvision.models import get_model_weights

from robusttrain.errors import DataError
from robusttrain.vision.detection.models import fine_tuning, timm_weights
from robusttrain.vision.detection.models.assembly import COCO_ARCHITECTURES, assemble
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.vision.pretrained import Tensors
from robusttrain.watch.heartbeat import note_progress
from robusttrain.wording import first_line

_CLASS_LAYERS = ("head.classification_head.cls_logits.", "roi_heads.box_predictor.")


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
        tensors = timm_weights.read_file(pretrained, "true, false, coco")
    if pretrained == "coco" or any(name.startswith("backbone.fpn.") for name in tensors or ()):
        return _from_coco(spec, tensors, str(pretrained), load, notify)

    spec.architecture = {"backbone": backbone, "width": width, "head_depth": head_depth}
    timm_weights.use_published_statistics(spec, backbone)
    detector = assemble(spec)
    if load and pretrained:
        timm_weights.load_backbone(detector, backbone, tensors, str(pretrained), notify)
    return detector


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
