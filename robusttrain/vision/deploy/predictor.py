"""Predictors, which are trained models with their preprocessing, and how they are loaded."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from robusttrain.checkpoint.weights import Weights, find_weights, read_weights
from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.deploy import loading, settings
from robusttrain.vision.drawing import as_rgb, draw_labels
from robusttrain.vision.segmentation.inference import Scaling, best_classes, class_scores, upsample
from robusttrain.vision.tiling import blended_bands, detect_in_tiles


class Predictor:
    """Call it with an image file, a Pillow image or an HxWx3 uint8 array.

    For a task of your own, subclass it as `Predictor` inside your trainer and write `predict`.
    """

    input_note: Any = "The picture at its own size."
    """How `prepare` resizes, for those who run the ONNX file."""
    output_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, model: nn.Module, description: Mapping[str, Any], device: str | torch.device = "cpu"
    ) -> None:
        self.device = torch.device(device)
        self.model = model.to(self.device).eval()
        self.description = dict(description)
        self.classes: list[str] = [str(name) for name in description.get("classes", ())]

    @staticmethod
    def load(
        run_or_weights: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        trainer: type | str | None = None,
        config: loading.AnyConfig | None = None,
    ) -> "Predictor":
        """Rebuild a predictor from a run folder or a weights file, offline.

        Code that the file names is never imported. A model of your own needs `trainer`: your
        Trainer subclass, or its "module:Class". A file that robusttrain did not write needs
        `config`, whose trainer gives the network, the classes and the preprocessing.
        """
        return load_predictor(Path(run_or_weights), device, trainer, config)[0]

    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module | None:
        """The untrained network, from the description alone. None leaves it to the trainer."""
        return None

    def prepare(self, image: np.ndarray) -> torch.Tensor:
        """The network's input for one image, on the CPU. By default [1, 3, H, W] in uint8."""
        return torch.from_numpy(image.transpose(2, 0, 1).copy())[None]

    def exported(self) -> nn.Module:
        """What `export` writes: a module from the tensor of `prepare` to one or more tensors."""
        return self.model

    def predict(self, image: np.ndarray) -> Any:
        """The result for one image: a mask, `Boxes`, or anything that JSON can hold."""
        return self.model(self.prepare(image).to(self.device))[0].tolist()

    def __call__(
        self,
        image: Any,
        *,
        tile: int | None = None,
        overlap: float = settings.OVERLAP,
        threshold: float = settings.THRESHOLD,
    ) -> Any:
        """The prediction, in the upright image's own pixels.

        With `tile`, a larger image is cut into squares of that many pixels, which overlap
        by the fraction `overlap`. Boxes that score under `threshold` are left out.
        """
        settings.validate(tile, overlap, threshold)
        picture = upright_image(image, self.description.get("bands"))
        with torch.no_grad():
            if tile is not None and max(picture.shape[:2]) > tile:
                result = self._predict_tiles(picture, tile, overlap, threshold)
            else:
                result = self.predict(picture)
        if isinstance(result, Boxes) and result.scores is not None:
            return result[result.scores >= threshold]
        return result

    def draw(self, image: Any, prediction: Any) -> np.ndarray:
        """The image with the prediction on it."""
        colors = self.description.get("colors")
        return draw_labels(
            upright_image(image, self.description.get("bands")), prediction, self.classes, colors
        )

    def _predict_tiles(self, image: np.ndarray, size: int, overlap: float, threshold: float) -> Any:
        raise ConfigError("Tiling needs a model that gives masks or boxes. Leave out the tile.")


class MaskPredictor(Predictor):
    """Gives an HxW array of class indices."""

    output_names = ("logits",)

    def logits(self, image: np.ndarray) -> torch.Tensor:
        """Class scores [C, H, W] at the image's own size."""
        scores = self.model(self.prepare(image).to(self.device))
        return nn.functional.interpolate(scores, image.shape[:2], mode="bilinear")[0]

    def predict(self, image: np.ndarray) -> np.ndarray:
        return _best_class(self.logits(image))

    def _predict_tiles(self, image: np.ndarray, size: int, overlap: float, threshold: float) -> Any:
        bands = blended_bands(self.logits, image, size, overlap)
        return np.concatenate([_best_class(band) for band in bands])


class BoxPredictor(Predictor):
    """Gives `Boxes`."""

    output_names = ("boxes", "scores", "labels")

    def detect(self, image: np.ndarray) -> Boxes:
        """Every box that the model finds, in the image's own pixels."""
        batch = self.prepare(image)
        corners, scores, labels = self.exported()(batch.to(self.device))
        found = Boxes(corners, labels, scores)
        found.xyxy *= np.tile(np.divide(image.shape[:2], batch.shape[-2:])[::-1], 2)
        return found

    def predict(self, image: np.ndarray) -> Boxes:
        return self.detect(image)

    def _predict_tiles(self, image: np.ndarray, size: int, overlap: float, threshold: float) -> Any:
        def detect(tile: np.ndarray) -> Boxes:
            found = self.detect(tile)  # lower scores cannot affect a box that passes the threshold
            return found if found.scores is None else found[found.scores >= threshold / 2]

        return detect_in_tiles(detect, image, size, overlap)


# The recipes' predictors import their tasks late, since timm and torchvision take seconds to load.


class SegmentationPredictor(MaskPredictor):
    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module | None:
        from robusttrain.vision.segmentation.description import build_segmenter

        return build_segmenter(description)

    @cached_property
    def sizing(self) -> Scaling:
        """A user's trainer may describe no sizing. Images are then not resized."""
        return Scaling(**self.description.get("sizing", vars(Scaling(0, False, 2**31))))

    @property
    def input_note(self) -> str:  # type: ignore[override]
        size, tile = self.sizing.image_size, self.sizing.tile_size
        scale = (
            f"The picture scaled (bilinear, antialiased) to {size} px on its shorter side, or to "
            f"{4 * size} px on its longer side if that is smaller"
        )
        scale = scale if self.sizing.resize else "The picture at its own size"
        return f"{scale}. Beyond {tile} px, robusttrain blends tiles of that size."

    def prepare(self, image: np.ndarray) -> torch.Tensor:
        return super().prepare(np.asarray(self.sizing.to_working_size(Image.fromarray(image))))

    def logits(self, image: np.ndarray) -> torch.Tensor:
        return upsample(self._scores(image), image.shape[:2])

    def predict(self, image: np.ndarray) -> np.ndarray:
        return best_classes(self._scores(image), image.shape[:2]).cpu().numpy()

    def _scores(self, image: np.ndarray) -> torch.Tensor:
        pixels = self.prepare(image)[0].to(self.device)
        return class_scores(self.model, pixels, self.sizing.tile_size)


class DetectionPredictor(BoxPredictor):
    model: Any  # a DetectionModel

    def __init__(
        self, model: Any, description: Mapping[str, Any], device: str | torch.device = "cpu"
    ) -> None:
        quick = model.for_inference() if hasattr(model, "for_inference") else model
        super().__init__(quick, description, device)

    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module:
        from robusttrain.vision.detection.inference import build_detector

        return build_detector(description)

    @property
    def input_note(self) -> str:
        return self.model.spec.sizing.describe()

    def prepare(self, image: np.ndarray) -> torch.Tensor:
        return self.model.spec.sizing.resize(image)[None]

    def exported(self) -> nn.Module:
        from robusttrain.vision.detection.inference import SingleImageDetector

        return SingleImageDetector(self.model).eval()


class ClipPredictor(BoxPredictor):
    """Call it with a clip's frames in order, and call `reset()` before the next clip."""

    model: Any  # a MemoryDetector
    _memory: torch.Tensor | None = None

    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module:
        from robusttrain.vision.detection.inference import build_detector
        from robusttrain.vision.temporal.model import MemoryDetector

        return build_detector(description, MemoryDetector)

    def reset(self) -> None:
        self._memory = None

    def detect(self, image: np.ndarray) -> Boxes:
        from robusttrain.vision.temporal.inference import next_frame

        found, self._memory = next_frame(self.model, image, self._memory)
        return found

    def exported(self) -> nn.Module:
        raise ConfigError(
            "This model carries a memory from frame to frame, which an ONNX file of one image "
            "would lose, so none is written. Use `robusttrain predict` on a video or a folder of "
            "frames, or Predictor.load in Python."
        )

    def _predict_tiles(self, image: np.ndarray, size: int, overlap: float, threshold: float) -> Any:
        raise ConfigError(
            "This model's memory follows whole frames. Leave out the tile. For small objects, "
            "train with a larger options.image_size."
        )


# A weights file chooses one of these by its "task". No name in the file is ever imported.
_BUILT_IN = {
    "segmentation": SegmentationPredictor,
    "detection": DetectionPredictor,
    "temporal": ClipPredictor,
}


def load_predictor(
    path: Path,
    device: str | torch.device,
    trainer: type | str | None,
    config: loading.AnyConfig | None = None,
) -> tuple[Predictor, Weights]:
    target = loading.choose_device(device)
    weights = read_weights(find_weights(path.expanduser()))
    trainer_class = loading.import_trainer_class(trainer) if isinstance(trainer, str) else trainer
    # Building a network draws random numbers. Leave the caller's generator as it was.
    with torch.random.fork_rng(devices=[]):
        if config is None and weights.is_described:
            description = weights.description
            kind = _predictor_class(weights, description, trainer_class)
            model = loading.load_model(kind.build_model, weights, description, trainer_class)
        else:
            configured = loading.configured_trainer(weights, config, trainer_class)
            model, description = loading.from_config(configured, weights)
            kind = _predictor_class(weights, description, type(configured))
    return kind(model, description, target), weights


def _predictor_class(
    weights: Weights, description: Mapping[str, Any], trainer_class: Any
) -> type[Predictor]:
    built_in = _BUILT_IN.get(str(description.get("task"))) if "model_class" in description else None
    kind = getattr(trainer_class, "Predictor", None) or built_in
    if kind is None and trainer_class is None:
        raise loading.needs_code(weights, "was not trained by a recipe")
    if not (isinstance(kind, type) and issubclass(kind, Predictor)):
        raise ConfigError(
            f"{getattr(trainer_class, '__name__', trainer_class)} does not say how to predict. "
            "Give it a nested `class Predictor(vision.Predictor)`, as in docs/deploying.md."
        )
    return kind


def _best_class(scores: torch.Tensor) -> np.ndarray:
    # `max` is several times faster than `argmax` over the leading dimension on a CPU.
    indices = scores.max(dim=0).indices
    return indices.to(torch.uint8 if len(scores) <= 256 else torch.int32).cpu().numpy()


def upright_image(image: Any, bands: list[int] | None = None) -> np.ndarray:
    """The image as training would have read it. `bands` are chosen from files only."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), bands)
    if isinstance(image, Image.Image):
        return as_rgb(ImageOps.exif_transpose(image))
    if "uint8" not in str(getattr(image, "dtype", "")):
        raise DataError(
            f"A predictor takes a path, a Pillow image or a uint8 RGB array, not "
            f"{getattr(image, 'dtype', type(image).__name__)}. It does its own normalising."
        )
    return as_rgb(image)
