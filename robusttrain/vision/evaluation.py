"""Save an evaluation's details in the run folder for the report, and show them in TensorBoard."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image

from robusttrain.engine import set_labels
from robusttrain.rundir.files import write_atomically
from robusttrain.vision.boxes import as_array
from robusttrain.vision.drawing import Colors, class_colors, draw_labels, shrink

FORMAT_VERSION = 1
_EXAMPLES_AT_EACH_END = 4
_IMAGE_SIDE = 384


def record_evaluation(
    trainer: Any,
    *,
    classes: Sequence[str],
    class_scores: Mapping[str, Any] | None = None,
    confusion: Any = None,
    image_scores: Any = (),
    image_score_name: str = "score",
    example: Callable[[int], tuple[Any, Any, Any, Any]] | None = None,
    colors: Colors | None = None,
) -> None:
    """Write evaluation.json, or its like for the set being scored. Call it from `summarize`.

    `class_scores` maps a column's name to one score per class. `confusion` has the truth in rows
    and predictions in columns; an extra row and column stand for the background. `image_scores`
    ranks the validation images; higher is better. For the best and the worst few, `example(index)`
    gives (name, image, true labels, predicted labels), as `draw_labels` takes them.
    """
    # The report must never stop a run, so failures here are warnings.
    examples = []
    try:
        if example is not None:
            examples = _draw_examples(trainer, _numbers(image_scores), example, classes, colors)
    except Exception as error:
        trainer.notify(f"No sample predictions were drawn: {error!r}", kind="warning")
    record = {
        "version": FORMAT_VERSION,
        "step": trainer.step,
        "set": set_labels.current(),
        "classes": [str(name) for name in classes],
        "colors": class_colors(len(classes), colors).tolist(),
        "class_scores": {name: _numbers(row) for name, row in (class_scores or {}).items()},
        "confusion": None if confusion is None else as_array(confusion).tolist(),
        "image_score_name": image_score_name,
        "examples": examples,
    }
    file = file_of_set(trainer, "evaluation")
    try:
        write_atomically(file, json.dumps(record).encode())
    except OSError as error:
        trainer.notify(f"{file.name} could not be written: {error}", kind="warning")


def file_of_set(trainer: Any, stem: str) -> Path:
    """STEM.json for plain validation, else STEM-val-NAME.json or STEM-test.json."""
    label = set_labels.current()
    safe = re.sub(r"[^\w.-]", lambda found: quote(found[0], safe=""), label.replace("/", "-"))
    return Path(trainer.run_dir, f"{stem}.json" if label == "val" else f"{stem}-{safe}.json")


def nanmean(values: np.ndarray) -> float:
    """The mean of the values that are not NaN. Unlike NumPy's, it is silent if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _numbers(values: Any) -> list[float | None]:
    numbers = [math.nan if value is None else float(value) for value in values]
    return [number if math.isfinite(number) else None for number in numbers]


def _draw_examples(
    trainer: Any,
    scores: list[float | None],
    example: Callable[[int], tuple[Any, Any, Any, Any]],
    classes: Sequence[str],
    colors: Colors | None,
) -> list[dict[str, Any]]:
    ranked = sorted((score, index) for index, score in enumerate(scores) if score is not None)
    worst = ranked[: min(_EXAMPLES_AT_EACH_END, len(ranked) // 2)]
    best = ranked[len(worst) :][::-1][:_EXAMPLES_AT_EACH_END]
    drawn = []
    for group, members in (("worst", worst), ("best", best)):
        for place, (score, index) in enumerate(members, 1):
            with torch.no_grad():
                name, image, truth, prediction = example(index)
            panels = {"image": shrink(image, None, _IMAGE_SIDE)[0]}
            for title, labels in (("truth", truth), ("prediction", prediction)):
                panels[title] = draw_labels(*shrink(image, labels, _IMAGE_SIDE), classes, colors)
            trainer.log_image(
                f"{set_labels.current()}/{group}_{place}", np.hstack(list(panels.values()))
            )
            pictures = {title: _jpeg(panel) for title, panel in panels.items()}
            drawn.append({"group": group, "name": str(name), "score": score, **pictures})
    return drawn


def _jpeg(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
