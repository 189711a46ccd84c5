"""Predict one video, and write each frame's results as they come, so that memory stays flat."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.deploy import results
from robusttrain.vision.deploy.inputs import FRAMES, MASKS, OVERLAYS, Input
from robusttrain.vision.deploy.predictor import ClipPredictor, MaskPredictor, Predictor
from robusttrain.vision.deploy.video_files import VideoReader, VideoWriter
from robusttrain.wording import counted


def predict_video(
    predictor: Predictor,
    item: Input,
    output: Path,
    settings: dict[str, Any],
    entries: list[dict[str, Any]],
    report: Callable[[str], None],
) -> str | None:
    """Add the video's entry to `entries`, even if interrupted. Returns what was wrong with it."""
    try:
        reader = VideoReader(item.path)
    except DataError as error:
        return str(error)
    if isinstance(predictor, ClipPredictor):
        predictor.reset()
    files = _FrameFiles(predictor, item, output, reader.rate)
    length = f" of {reader.seconds:,.1f}" if reader.seconds else ""
    writing: deque[Future[None]] = deque()
    # One thread writes while the model runs. Ctrl-C does not reach it, so the files stay in step.
    with closing(reader), ThreadPoolExecutor(1) as writer:
        try:
            for done, (time, frame) in enumerate(reader, 1):
                writing.append(writer.submit(files.add, time, frame, predictor(frame, **settings)))
                if len(writing) > results.IN_FLIGHT:
                    writing.popleft().result()
                report(f"Predicted {counted(done, 'frame')} of {item.name}: {time:,.1f}{length} s")
            for future in writing:
                future.result()
        finally:
            writer.submit(files.close, entries).result()
    if reader.damage is None:
        files.entry["complete"] = True
        return None
    frames = files.entry["frames"]
    kept = f" The results of {counted(frames, 'frame')} are kept." if frames else ""
    return f"{item.path}: {reader.damage}.{kept} Copy it again, or save it again as MP4."


class _FrameFiles:
    """One video's annotated copy, lines of JSON and masks, and its `entry` in the index."""

    def __init__(self, predictor: Predictor, item: Input, output: Path, rate: float) -> None:
        self._predictor, self._output, self._rate = predictor, output, rate
        self._overlay = f"{OVERLAYS}/{item.stem}.mp4"
        self._lines = f"{FRAMES}/{item.stem}.jsonl"
        # With the extension: a folder of the same video's frames often has the name without it.
        self._masks = f"{MASKS}/{item.name}"
        self._video: VideoWriter | None = None
        self.entry: dict[str, Any] = {"file": item.name, "frames": 0, "complete": False}

    def add(self, time: float, frame: np.ndarray, result: Any) -> None:
        self._video = self._video or self._begin(*frame.shape[:2])
        number = self.entry["frames"]
        mask = f"{self._masks}/{number:06d}.png"
        facts = results.record(self._predictor, result, self._output, mask)
        line = results.to_json({"frame": number, "time": round(time, 6), **facts})
        if results.is_drawable(self._predictor, result):
            frame = self._predictor.draw(frame, result)
            self.entry["overlay"] = self._overlay
        self._video.write(frame)
        with (self._output / self._lines).open("ab") as file:
            file.write(results.encoded(f"{line}\n"))
        self.entry["frames"] += 1
        if "boxes" in facts:
            self.entry["box_count"] = self.entry.get("box_count", 0) + len(facts["boxes"])

    def close(self, entries: list[dict[str, Any]]) -> None:
        if self._video is None:
            return
        entries.append(self.entry)
        self._video.close()
        if "overlay" not in self.entry:  # nothing was drawn, so it is only a worse copy
            self._video.path.unlink()

    def _begin(self, height: int, width: int) -> VideoWriter:
        fps = round(self._rate, 6)
        self.entry.update(width=width, height=height, fps=fps, results=self._lines)
        if isinstance(self._predictor, MaskPredictor):
            self.entry["masks"] = self._masks
        for earlier in (self._output / self._masks).glob("[0-9]" * 6 + "*.png"):
            earlier.unlink()
        lines = self._output / self._lines
        lines.parent.mkdir(parents=True, exist_ok=True)
        lines.write_bytes(b"")
        return VideoWriter(self._output / self._overlay, self._rate, height, width)
