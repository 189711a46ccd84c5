"""Predict many images and videos, and write the masks, the overlays and predictions.json."""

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
from robusttrain.vision.datasets.clips import find_clips
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.deploy import results
from robusttrain.vision.deploy.inputs import (
    INDEX_FORMAT,
    INDEX_NAME,
    MASKS,
    OVERLAYS,
    Input,
    Inputs,
    pages_of,
)
from robusttrain.vision.deploy.predictor import ClipPredictor, Predictor
from robusttrain.wording import counted, listed

FORMAT_VERSION = 1
_PROGRESS_SECONDS = 10.0
_LARGEST_JPEG_SIDE = 65500


def predict_files(
    predictor: Predictor,
    inputs: Inputs,
    output: Path,
    settings: dict[str, Any],
    source: dict[str, Any],
) -> dict[str, Any]:
    """Write all results and return the index. Unreadable files are listed there.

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
        "passed_over": inputs.passed_over,
        "videos": [],
        "images": [],
    }
    progress = _ProgressLines()
    with _index_file(output, index):
        _predict_images(predictor, inputs.images, output, settings, index, progress)
        for item in inputs.videos:
            # Imported late: OpenCV is optional.
            from robusttrain.vision.deploy.video_outputs import predict_video

            if error := predict_video(predictor, item, output, settings, index["videos"], progress):
                _note_unreadable(index, item, error)
        index["complete"] = True
    return index


class _ProgressLines:
    """Prints a line if the last one is old enough."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, line: str) -> None:
        if time.monotonic() >= self._last + _PROGRESS_SECONDS:
            warn(line)
            self._last = time.monotonic()


def _predict_images(
    predictor: Predictor,
    inputs: Sequence[Input],
    output: Path,
    settings: dict[str, Any],
    index: dict[str, Any],
    progress: _ProgressLines,
) -> None:
    first_frames: set[Input] = set()
    bands = predictor.description.get("bands")
    inputs = [page for item in inputs for page in pages_of(item, bands)]
    if inputs and isinstance(predictor, ClipPredictor):
        inputs, first_frames = _as_clips(inputs)
    # Threads decode and encode a few images while the model runs.
    writing: deque[Future[dict[str, Any]]] = deque()
    with ThreadPoolExecutor(2 * results.IN_FLIGHT) as pool:
        for done, (item, reading) in enumerate(_read_ahead(pool, inputs, bands), 1):
            if isinstance(predictor, ClipPredictor) and item in first_frames:
                predictor.reset()
            try:
                image = reading.result()
            except DataError as error:
                _note_unreadable(index, item, str(error))
                continue
            result = predictor(image, **settings)
            writing.append(pool.submit(_write, predictor, item, image, result, output))
            if len(writing) > results.IN_FLIGHT:
                index["images"].append(writing.popleft().result())
            progress(f"Predicted {done:,} of {len(inputs):,}")
        index["images"] += [future.result() for future in writing]


def _note_unreadable(index: dict[str, Any], item: Input, error: str) -> None:
    warn(error)
    index["unreadable"].append({"file": item.name, "error": error})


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
    pool: ThreadPoolExecutor, inputs: Sequence[Input], bands: list[int] | None
) -> Iterator[tuple[Input, Future[np.ndarray]]]:
    pending: deque[tuple[Input, Future[np.ndarray]]] = deque()
    for item in inputs:
        pending.append((item, pool.submit(read_image, item.path, bands)))
        if len(pending) > results.IN_FLIGHT:
            yield pending.popleft()
    yield from pending


def _write(
    predictor: Predictor, item: Input, image: np.ndarray, result: Any, output: Path
) -> dict[str, Any]:
    entry: dict[str, Any] = {"file": item.name, "width": image.shape[1], "height": image.shape[0]}
    if results.is_drawable(predictor, result):
        suffix = "jpg" if max(image.shape) <= _LARGEST_JPEG_SIDE else "png"
        entry["overlay"] = f"{OVERLAYS}/{item.stem}.{suffix}"
        overlay = Image.fromarray(predictor.draw(image, result))
        results.save(overlay, output / entry["overlay"], quality=92, subsampling=0)
    return entry | results.record(predictor, result, output, f"{MASKS}/{item.stem}.png")


def _write_index(output: Path, index: dict[str, Any]) -> None:
    """One line per image or video, so that the file is easy to read and to grep."""

    def dump(key: str, value: Any) -> str:
        if key not in ("videos", "images"):
            return results.to_json(value)
        return "[" + ",".join(f"\n  {results.to_json(entry)}" for entry in value) + "\n ]"

    lines = ",\n".join(f' "{key}": {dump(key, value)}' for key, value in index.items())
    write_atomically(output / INDEX_NAME, results.encoded(f"{{\n{lines}\n}}\n"), durable=False)
