"""Build a DETR-family model from a hub name or a folder, pretrained or not."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.detection.models import detr_inputs, fine_tuning
from robusttrain.vision.detection.models.base import ModelSpec
from robusttrain.vision.detection.models.detr import DetrDetector, class_layers
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.wording import first_line

_PUBLISHED = re.compile(r"(?:PekingU/)?rtdetr_(v2_)?r(18|34|50)vd(?:_coco_o365)?")
# Without this, transformers' default LW-DETR has no feature map.
_MISSING_DEFAULTS = {"lw_detr": {"projector_scale_factors": [1.0]}}


def import_transformers() -> Any:
    if missing := [name for name in ("transformers", "scipy") if find_spec(name) is None]:
        raise ConfigError(
            f"The DETR family needs {' and '.join(missing)}, from the extra robusttrain[detr]. "
            'Install with: pip install "transformers>=5" scipy'
        )
    import transformers

    return transformers


class DetrCheckpoint:
    """`name` is a hub name or a folder. RT-DETR's own sizes also build untrained, offline."""

    def __init__(self, name: str, pretrained: bool = True) -> None:
        self.transformers = import_transformers()
        self.pretrained = pretrained
        folder = Path(name).expanduser()
        self.name = str(folder) if folder.is_dir() else name
        self.processing: dict[str, Any] = {}
        if not pretrained and not folder.is_dir() and (known := _PUBLISHED.fullmatch(name)):
            self.config = self._published_config(bool(known[1]), int(known[2]))
        elif not pretrained and not folder.is_dir() and name in self.transformers.CONFIG_MAPPING:
            settings = _MISSING_DEFAULTS.get(name, {})
            self.config = self.transformers.AutoConfig.for_model(name, **settings)
        else:
            with self._loading():
                self.config = self.transformers.AutoConfig.from_pretrained(
                    self.name, trust_remote_code=False
                )
                self.processing = self._processor_settings()
        if type(self.config) not in self.transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise ConfigError(
                f"options.model: {name} is a {self.config.model_type} model, which is no detector. "
                "Choose one such as PekingU/rtdetr_r18vd or facebook/detr-resnet-50."
            )

    def sizing(self, image_size: int | None = None) -> Sizing:
        """Without `image_size`, the size at which the checkpoint was trained."""
        return detr_inputs.sizing_for(self.config, self.processing, image_size)

    def build(
        self,
        classes: Sequence[str],
        sizing: Sizing,
        *,
        max_detections: int = 100,
        load: bool = True,
        notify: Callable[..., None] = lambda message, kind: None,
    ) -> DetrDetector:
        """`load=False` downloads no weights, for a model that is about to load a checkpoint."""
        detr_inputs.require_whole_windows(self.config, sizing)
        if notice := detr_inputs.rounding_notice(sizing):
            notify(notice, kind="data")
        config = copy.deepcopy(self.config)
        known = [config.id2label.get(output, "") for output in range(config.num_labels)]
        kept = fine_tuning.outputs_for(classes, known) if self.pretrained else None
        if not kept:
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: output for output, name in enumerate(classes)}
        # With `eval_size`, transformers evaluates without the position embeddings that it trains.
        for fixed_size in ("anchor_image_size", "eval_size"):
            if hasattr(config, fixed_size):
                setattr(config, fixed_size, None)
        if not self.pretrained and hasattr(config, "freeze_backbone_batch_norms"):
            config.freeze_backbone_batch_norms = False  # there are no statistics yet to keep
        spec = ModelSpec(
            "transformers",
            list(classes),
            sizing,
            config.num_labels,
            kept or list(range(len(classes))),
            json.loads(config.to_json_string(use_diff=False)),
            *detr_inputs.normalisation(config, self.processing),
            max_detections,
        )
        detector = build_untrained(spec)
        if self.pretrained and load:
            new = self._load_into(detector.network, keep_head=bool(kept))
            summary = fine_tuning.loading_summary(self.name, detector.network, new, bool(kept))
            notify(summary, kind="data")
        return detector

    def _load_into(self, network: Any, keep_head: bool) -> set[str]:
        # Through transformers, which renames the tensors of older checkpoints.
        with self._loading(), torch.random.fork_rng(devices=[]):
            source, outcome = self.transformers.AutoModelForObjectDetection.from_pretrained(
                self.name, trust_remote_code=False, output_loading_info=True
            )
        dropped = () if keep_head else tuple(f"{name}." for name in class_layers(network))
        tensors = {
            name: tensor
            for name, tensor in source.state_dict().items()
            if name not in outcome["missing_keys"] and not name.startswith(dropped)
        }
        return fine_tuning.load_fitting(network, tensors)

    def _published_config(self, second_version: bool, depth: int) -> Any:
        """RT-DETR's published sizes. transformers' defaults are those with ResNet-50."""
        settings: dict[str, Any] = {}
        if depth < 50:
            settings = {
                "backbone_config": self.transformers.RTDetrResNetConfig(
                    layer_type="basic",
                    depths=[2, 2, 2, 2] if depth == 18 else [3, 4, 6, 3],
                    hidden_sizes=[64, 128, 256, 512],
                    out_indices=[2, 3, 4],
                ),
                "encoder_in_channels": [128, 256, 512],
                "hidden_expansion": 0.5,
                "decoder_layers": 3 if depth == 18 else 4,
            }
        model_type = "rt_detr_v2" if second_version else "rt_detr"
        return self.transformers.AutoConfig.for_model(model_type, **settings)

    def _processor_settings(self) -> dict[str, Any]:
        path = self.transformers.utils.cached_file(
            self.name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
        )
        return json.loads(Path(path).read_bytes()) if path else {}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Hides transformers' own tables and progress bars, and explains a failure."""
        logging = self.transformers.logging
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # the hub's client raises many kinds
            reason = first_line(error)
            raise DataError(
                f"options.model: {self.name} could not be loaded ({reason}). Check the name, or "
                "give a folder that holds the model, or set HF_ENDPOINT to a mirror of the hub. "
                "With options.pretrained=false, PekingU/rtdetr_r18vd builds untrained, offline."
            ) from None
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


def build_untrained(spec: ModelSpec) -> DetrDetector:
    """From the spec alone, which may come from an untrusted file: it downloads nothing."""
    transformers = import_transformers()
    settings = _without_sources(spec.architecture)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    network = transformers.AutoModelForObjectDetection.from_config(config, dtype=torch.float32)
    return DetrDetector(network, spec).train()


def _without_sources(settings: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that make transformers download weights, kernels or code."""
    clean = {}
    for key, value in settings.items():
        if key in ("backbone", "architecture") and re.search(r"[:/\\]", str(value or "")):
            raise DataError(f"The model's {key} must be a plain name, not {value!r}.")
        if not re.search("pretrained|auto_map|_implementation|name_or_path|custom_kernels", key):
            clean[key] = _without_sources(value) if isinstance(value, dict) else value
    return clean
