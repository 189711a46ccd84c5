"""Read and write video files frame by frame, with OpenCV and the FFmpeg inside it.

OpenCV rather than PyAV, because PyAV's wheels hold x264 and x265, which are under the GPL.
"""

import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import cv2
import numpy as np

from robusttrain.errors import DataError
from robusttrain.rundir.console import warn

# FFmpeg chooses the format by content. A playlist named .mp4 would make it open what it lists.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,m4v,h264,hevc"
_OPTIONS = f"protocol_whitelist;file|format_whitelist;{_CONTAINERS}"
_FFMPEG_LINE = re.compile(rb"\[([^\]\n]+) @ \w+\] (.*)\n?")
_OPENCV_LINE = re.compile(rb"\[ ?(WARN|ERROR):.*\n?")
# Faults in the sound, which is not used, and what healthy files from webcams and editors cause.
_HARMLESS = re.compile(
    rb"^(aac|mp[23]|e?ac3|opus|vorbis)|unable to decode APP fields|mmco: unref short failure"
)
# MPEG-TS states no length, but consists of whole packets. Each has "G" as its byte 0 or 4.
_MPEG_TS_PACKETS = (188, 192, 204)
_FAILED_READS_AT_THE_END = 1000
_DEFAULT_RATE, _TIMER_RATE = 25.0, 1000.0
_LARGEST_SIDE = 8190


class VideoReader:
    """Gives each frame's time and upright RGB pixels. Afterwards, `damage` says what was wrong."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None
        self._complaint: str | None = None
        try:
            with path.open("rb") as file:
                self._head, self._bytes = file.read(512), path.stat().st_size
        except OSError as error:
            raise DataError(f"{path}: cannot be read ({error.strerror}).") from None
        if not self._head:
            raise DataError(f"{path}: is empty (0 bytes). Copy it again, or remove it.")
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with self._listening():
                self._capture = _open(path)
                stack.callback(self._capture.release)
                self.rate = self._capture.get(cv2.CAP_PROP_FPS)
                count = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
                # From the file's header, and 0 if that does not say.
                self.seconds = count / self.rate if min(count, self.rate) > 0 else 0.0
                if not 0 < self.rate < _TIMER_RATE:
                    self.rate = _measured_rate(path)
            if not self._capture.isOpened():
                raise DataError(f"{path}: {self._why_not_opened()}")
            self.close = stack.pop_all().close

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        frames, time = 0, 0.0
        while True:
            pixels = self._read()
            if self._complaint and not self.damage:
                self.damage = f"is truncated or damaged after {time:.2f} s ({self._complaint})"
            if pixels is None:
                break
            stamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # A frame without a time stamp gives 0.
            time = max(stamp, 0.0) if stamp > time or not frames else time + 1 / self.rate
            frames += 1
            yield time, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        if not self.damage:
            self._check_length(frames, time)

    def _read(self) -> np.ndarray | None:
        """OpenCV answers alike at a damaged frame and at the end, so try what follows."""
        with self._listening():
            for failures in range(_FAILED_READS_AT_THE_END):
                is_read, pixels = self._capture.read()
                if is_read:
                    if failures:
                        self._complaint = "a frame cannot be decoded"
                    return pixels
        return None

    def _check_length(self, frames: int, last_time: float) -> None:
        step = max(1 / self.rate, last_time / max(frames - 1, 1))
        missing = self.seconds - last_time - step
        ends = f"its frames end at {last_time + step:.2f} s of {self.seconds:.2f} s"
        if not frames:
            self.damage = "holds no frame that can be decoded"
        elif self._head[:4] == b"RIFF" and missing > 2.5 * step:  # only AVI's length is exact
            self.damage = f"is truncated or damaged ({ends})"
        elif self._is_mpeg_ts() and all(self._bytes % size for size in _MPEG_TS_PACKETS):
            self.damage = f"is truncated after {last_time:.2f} s (its last packet is not whole)"
        elif missing > max(0.5, 2.5 * step):
            warn(
                f"{self.path}: {ends}. That is normal if it was trimmed, or if its sound is "
                "longer. Otherwise it is truncated: copy it again."
            )

    def _is_mpeg_ts(self) -> bool:
        starts = itertools.product((0, 4), _MPEG_TS_PACKETS)
        return any(self._head[first::size][:3] == b"GGG" for first, size in starts)

    def _why_not_opened(self) -> str:
        if "moov atom" in (self._complaint or ""):
            return (
                "is truncated, or is not a video: the index of its frames is missing. Copy it "
                "again. A recording that was cut off has no index, and needs a repair tool."
            )
        if "whitelist" in (self._complaint or ""):
            return (
                "holds no video, but something else, such as a playlist or sound. Give the video "
                "file itself."
            )
        if self._complaint:
            return f"is damaged, or is not a video ({self._complaint}). Copy it again."
        return (
            "holds no pictures that can be decoded: it has only sound, or is not a video. If a "
            "player shows pictures, save it again as MP4 with H.264."
        )

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """FFmpeg hides damage in the picture, and reports it only on the process's stderr."""
        try:
            with _stderr_into(self._log):
                yield
        finally:
            self._log.seek(0)
            text = self._log.read()
            self._log.seek(0)
            self._log.truncate()
            for part, complaint in _FFMPEG_LINE.findall(text):
                if not self._complaint and not _HARMLESS.search(part + complaint):
                    self._complaint = complaint.decode(errors="replace").strip().rstrip(".")
            rest = _OPENCV_LINE.sub(b"", _FFMPEG_LINE.sub(b"", text)).decode(errors="replace")
            for other in rest.splitlines():  # from other threads
                if other.strip() and "Last message repeated" not in other:
                    warn(other)


class VideoWriter:
    """An MP4 file with MPEG-4 Part 2 video: OpenCV's wheels have no H.264, and VP9 is slow."""

    def __init__(self, path: Path, rate: float, height: int, width: int) -> None:
        self.path, self._frames = path, 0
        # The codec limits the size, and holds the rate as a fraction of 16-bit numbers.
        scale = min(1.0, _LARGEST_SIDE / max(height, width))
        self._size = max(1, round(width * scale)), max(1, round(height * scale))
        rate = round(rate, 3 if rate < 65 else 2 if rate < 655 else 0) or 0.001
        width, height = (side + side % 2 for side in self._size)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")  # OpenCV would not say why it cannot write
        with _name_for_opencv(path) as name:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, rate, (width, height))
        if not self._writer.isOpened():
            raise OSError(errno.EIO, "OpenCV cannot start an MP4 file there", str(path))

    def write(self, picture: np.ndarray) -> None:
        if picture.shape[1::-1] != self._size:
            picture = cv2.resize(picture, self._size, interpolation=cv2.INTER_AREA)
        # The codec needs even sides, and OpenCV would cut the last row and column off.
        width, height = self._size
        picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        self._frames += 1
        if self._writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)) is False:
            raise self._lost_frames()

    def close(self) -> None:
        """OpenCV 4 does not say when a write fails, so count the frames that the file has."""
        self._writer.release()
        capture = _open(self.path)
        stored = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        capture.release()
        if self._frames and stored != self._frames:
            raise self._lost_frames()

    def _lost_frames(self) -> OSError:
        return OSError(errno.EIO, "frames were lost; the disk may be full", str(self.path))


def _open(path: Path) -> cv2.VideoCapture:
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = _OPTIONS  # the only way to pass them
    for variable in ("OPENCV_FFMPEG_LOGLEVEL", "OPENCV_FFMPEG_DEBUG"):
        os.environ.pop(variable, None)  # each would take FFmpeg's reports away from stderr
    with _name_for_opencv(path) as name:
        # With more threads, FFmpeg would report damage while nobody listens.
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # some releases have it off
    return capture


def _measured_rate(path: Path) -> float:
    """From the first frames: a screen recording may give its timer's rate as its frame rate."""
    capture = _open(path)
    times = [capture.get(cv2.CAP_PROP_POS_MSEC) for _ in range(50) if capture.grab()]
    capture.release()
    span = max(times, default=0) - min(times, default=0)
    return 1000 * (len(times) - 1) / span if span > 0 else _DEFAULT_RATE


@contextmanager
def _name_for_opencv(path: Path) -> Iterator[str]:
    """Absolute, or FFmpeg reads `12:30.mp4` as a URL. A name that is not UTF-8 crashes OpenCV."""
    name = str(path.absolute())
    if name.encode(errors="replace") == os.fsencode(name):
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"video{path.suffix}")
        link.symlink_to(name)
        yield str(link)


@contextmanager
def _stderr_into(file: IO[bytes]) -> Iterator[None]:
    stderr = os.dup(2)
    try:
        os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
