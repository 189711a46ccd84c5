"""Predict many images, and write the masks, the overlays and predictions.json."""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.console import say, warn
from robusttrain.rundir.files import write_atomically
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.clips import find_clips
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.deploy.inputs import INDEX_FORMAT, INDEX_NAME, MASKS, OVERLAYS, Input
from robusttrain.vision.deploy.predictor import ClipPredictor, MaskPredictor, Predictor
from robusttrain.vision.drawing import class_colors
from robusttrain.wording import counted, listed

FORMAT_VERSION = 1
_IN_FLIGHT = 2
_PROGRESS_SECONDS = 10.0
_LARGEST_JPEG_SIDE = 65500


def predict_files(
    predictor: Predictor,
    inputs: Sequence[Input],
    output: Path,
    settings: dict[str, Any],
    source: dict[str, Any],
) -> dict[str, Any]:
    """Write all results and return the index. Unreadable images are skipped and listed there.

    `settings` go to the predictor; `source` says in the index where the weights came from.
    """
    index: dict[str, Any] = {
        "format": INDEX_FORMAT,
        "version": FORMAT_VERSION,
        "task": predictor.description.get("task"),
        "classes": predictor.classes,
        **{k: v for k, v in predictor.description.items() if k in ("mask_values", "category_ids")},
        **source,
        **settings,
        "complete": False,
        "unreadable": [],
        "images": [],
    }
    first_frames: set[Input] = set()
    if isinstance(predictor, ClipPredictor):
        inputs, first_frames = _as_clips(inputs)
    # Threads decode and encode a few images while the model runs.
    next_line = time.monotonic() + _PROGRESS_SECONDS
    writing: deque[Future[dict[str, Any]]] = deque()
    with _index_file(output, index), ThreadPoolExecutor(2 * _IN_FLIGHT) as pool:
        for done, (item, reading) in enumerate(_read_ahead(pool, inputs), 1):
            if isinstance(predictor, ClipPredictor) and item in first_frames:
                predictor.reset()
            try:
                image = reading.result()
            except DataError as error:
                warn(str(error))
                index["unreadable"].append({"file": item.name, "error": str(error)})
                continue
            result = predictor(image, **settings)
            writing.append(pool.submit(_write, predictor, item, image, result, output))
            if len(writing) > _IN_FLIGHT:
                index["images"].append(writing.popleft().result())
            if time.monotonic() > next_line:
                warn(f"Predicted {done:,} of {len(inputs):,}")
                next_line = time.monotonic() + _PROGRESS_SECONDS
        index["images"] += [future.result() for future in writing]
        index["complete"] = True
    return index


def _as_clips(inputs: Sequence[Input]) -> tuple[list[Input], set[Input]]:
    """The frames in their order, and those that begin a clip."""
    clips = find_clips(item.name for item in inputs)
    say(
        f"The memory follows {counted(len(clips), 'clip')}, and is empty at the start of each "
        f"(* is the frame number): {listed(list(clips), 3)}."
    )
    if alone := [name for name, places in clips.items() if len(places) == 1]:
        warn(
            f"No memory helps with {counted(len(alone), 'image')} that no other frame belongs to, "
            f"such as {alone[0]}. Give a folder of frames whose names differ only in a number."
        )
    frames = [inputs[place] for places in clips.values() for place in places]
    return frames, {inputs[places[0]] for places in clips.values()}


@contextmanager
def _index_file(output: Path, index: dict[str, Any]) -> Iterator[None]:
    """Write the index before the block, and again after it, however it ends."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        _write_index(output, index)  # marks the folder as ours, so a killed command can run again
        try:
            yield
        finally:
            _write_index(output, index)
    except OSError as error:
        raise ConfigError(
            f"{error.filename or output}: cannot be written ({error.strerror or error}). "
            "Give another --output."
        ) from None


def _read_ahead(
    pool: ThreadPoolExecutor, inputs: Sequence[Input]
) -> Iterator[tuple[Input, Future[np.ndarray]]]:
    pending: deque[tuple[Input, Future[np.ndarray]]] = deque()
    for item in inputs:
        pending.append((item, pool.submit(read_image, item.path)))
        if len(pending) > _IN_FLIGHT:
            yield pending.popleft()
    yield from pending


def _write(
    predictor: Predictor, item: Input, image: np.ndarray, result: Any, output: Path
) -> dict[str, Any]:
    entry: dict[str, Any] = {"file": item.name, "width": image.shape[1], "height": image.shape[0]}
    is_mask = isinstance(predictor, MaskPredictor)
    if is_mask or isinstance(result, Boxes | str):
        suffix = "jpg" if max(image.shape) <= _LARGEST_JPEG_SIDE else "png"
        entry["overlay"] = f"{OVERLAYS}/{item.stem}.{suffix}"
        overlay = Image.fromarray(predictor.draw(image, result))
        _save(overlay, output / entry["overlay"], quality=92, subsampling=0)
    if is_mask:
        entry["mask"] = f"{MASKS}/{item.stem}.png"
        _save(_mask_image(result, predictor), output / entry["mask"])
        entry["pixels"] = np.bincount(result.ravel(), minlength=len(predictor.classes)).tolist()
    elif isinstance(result, Boxes):
        entry["boxes"] = _box_entries(result, predictor.classes)
    else:
        entry["prediction"] = result
    return entry


def _save(picture: Image.Image, path: Path, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def _mask_image(mask: np.ndarray, predictor: Predictor) -> Image.Image:
    """Pixel values are class indices. The palette gives them the colours of the user's masks."""
    if mask.dtype != np.uint8:
        return Image.fromarray(mask.astype(np.uint16))
    count = len(predictor.classes) or int(mask.max()) + 1
    picture = Image.fromarray(mask)
    palette = np.zeros((256, 3), np.uint8)  # full, or Pillow packs several pixels in a byte
    palette[:count] = predictor.description.get("colors") or class_colors(count)
    picture.putpalette(palette.tobytes())
    return picture


def _box_entries(boxes: Boxes, classes: Sequence[str]) -> list[dict[str, Any]]:
    scores = [1.0] * len(boxes) if boxes.scores is None else boxes.scores.tolist()
    rows = zip(boxes.xyxy.tolist(), boxes.labels.tolist(), scores, strict=True)
    entries = [
        {
            "class": classes[label] if 0 <= label < len(classes) else str(label),
            "label": label,
            "score": round(score, 8),
            "xyxy": [round(corner, 4) for corner in corners],
        }
        for corners, label, score in rows
    ]
    return sorted(entries, key=lambda entry: -entry["score"])


def _write_index(output: Path, index: dict[str, Any]) -> None:
    """One line per image, so that the file is easy to read and to grep."""

    def dump(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=_plain)

    lines = [f" {dump(key)}: {dump(value)}" for key, value in index.items() if key != "images"]
    images = ",".join(f"\n  {dump(entry)}" for entry in index["images"])
    text = "{\n" + ",\n".join([*lines, f' "images": [{images}\n ]']) + "\n}\n"
    # A file name that is not UTF-8 becomes a JSON escape.
    write_atomically(output / INDEX_NAME, text.encode("utf-8", "backslashreplace"), durable=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(
        f"The predictor returned a {type(value).__name__}, which JSON cannot hold. Return numbers, "
        "text, lists, dicts or arrays."
    )
