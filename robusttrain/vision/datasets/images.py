"""Decode image files, including the unusual ones from cameras, scanners and microscopes."""

import base64
import hashlib
import io
import json
import os
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from robusttrain.config.file_names import blame_locale
from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets import multiband
from robusttrain.vision.drawing import edges_of

Bands = Sequence[int] | None  # one or three, counted from 1

MAX_PIXELS = 170_000_000
MAX_FILE_BYTES = 2**30
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .jp2 .avif".split()  # noqa: SIM905
)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG = 0x0100, 0x0101, 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)
_JPEG_END = b"\xff\xd9"
_PAGE = re.compile(r"(.*)#(\d+)", re.DOTALL)
_EMBEDDED = re.compile(r'"imageData"\s*:\s*("[^"]*")')
_DARKEST, _FEW_COLORS = 16, 16

# MAX_PIXELS is the limit here; Pillow starts to warn at half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class ImageFacts:
    """`width` and `height` are the upright ones: swapped, for EXIF orientations 5 to 8."""

    width: int
    height: int
    orientation: int
    mode: str
    digest: int  # a 63-bit hash of the pixels, to find duplicates
    look: str  # "black" if nothing can be seen; "flat" for few solid areas, "mask" if also grey
    bands: int  # how many there are, if some were left out unasked
    pages: int


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def refuse_lfs_pointer(start: str, path: Path | str) -> None:
    if start.startswith("version https://git-lfs"):
        raise DataError(f"{path}: is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_image(path: Path | str, bands: Bands = None) -> np.ndarray:
    """The image as upright RGB: uint8, of shape (height, width, 3)."""
    return np.array(open_rgb(path, bands))


def open_rgb(path: Path | str, bands: Bands = None, shrink: float = 1) -> Image.Image:
    """The same pixels as `read_image`, as a Pillow image. Alpha is dropped, not blended.

    With `shrink`, a JPEG may come up to that many times smaller, which is much quicker.
    """
    image, orientation = decode(path, None, shrink, bands)
    with _explained(path):
        return turn_upright(_as_rgb(image), orientation)


def inspect_image(path: Path | str, bands: Bands = None) -> ImageFacts:
    """Read the size and orientation, check that the file decodes, and look at its pixels."""
    with _explained(path), _open(path, None, bands) as image:
        orientation, mode, info = _orientation(image), image.mode, image.info
        tags = getattr(image, "tag_v2", {})  # for a TIFF, Pillow's size may be the upright one
        stored = tags.get(_WIDTH_TAG, image.width), tags.get(_HEIGHT_TAG, image.height)
        image.draft(None, (1, 1))  # a JPEG at an eighth of its size, which still reads every byte
        pixels = _stored_pixels(image, orientation, path, None)
        look = _look(pixels)
        if look and pixels.size != stored and image.format in ("JPEG", "MPO"):
            look = "black" * (look == "black" == _look(open_rgb(path)))  # small spots may be bright
    width, height = stored[::-1] if orientation >= 5 else stored
    digest = hashlib.sha256(repr((pixels.size, pixels.mode)).encode() + pixels.tobytes())
    short_digest = int.from_bytes(digest.digest()[:8], "big") >> 1
    extent = info.get("unread_bands", 0), info.get("pages", 1)
    return ImageFacts(width, height, orientation, mode, short_digest, look, *extent)


def count_pages(path: Path | str, bands: Bands = None) -> int:
    if not str(path).lower().endswith((".tif", ".tiff")):
        return 1
    with _explained(path), _open(path, None, bands) as image:
        return image.info.get("pages", 1)


def decode(
    path: Path | str, data: bytes | None = None, shrink: float = 1, bands: Bands = None
) -> tuple[Image.Image, int]:
    """The stored pixels in their own mode, and the EXIF orientation to apply to them.

    `path` may be a labelme file with a copy of its image, or `stack.tif#3` for a page, from 1.
    `data` holds the image's bytes, if it is embedded in another file. `path` is then that file.
    """
    with _explained(path), _open(path, data, bands) as image:
        orientation = _orientation(image)
        if shrink >= 2:
            image.draft(
                None, (max(int(image.width / shrink), 1), max(int(image.height / shrink), 1))
            )
        return _stored_pixels(image, orientation, path, data), orientation


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in _DEEP_MODES:
        image = Image.fromarray(multiband.to_eight_bits(np.asarray(image)))
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def _look(image: Image.Image) -> str:
    is_grey = image.mode == "P"
    image = image if image.mode == "L" else _as_rgb(image)
    extrema: Any = image.getextrema()
    lows, highs = zip(*([extrema] if image.mode == "L" else extrema), strict=True)
    if max(highs) < _DARKEST or lows == highs:
        return "black"
    if not (colors := image.getcolors(_FEW_COLORS)):
        return ""
    # The strokes of a scanned page or a drawing have few colours too, but no solid inside.
    drawn = image.width * image.height - max(colors)[0]
    if edges_of(np.asarray(image.convert("L"))).sum() / 2 >= 0.4 * drawn:
        return ""
    return "mask" if is_grey or len({*lows}) == len({*highs}) == 1 else "flat"


def _open(path: Path | str, data: bytes | None, bands: Bands) -> Image.Image:
    # A Path would intern each file's name, and so grow a loader worker over the epoch.
    file, page = os.fspath(path), None
    if data is None and file[-1].isdigit() and (named := _PAGE.fullmatch(file)):
        file, page = named[1], int(named[2]) - 1
    elif data is None and file[-5:].lower() == ".json":
        copy = _EMBEDDED.search(read_text(file, MAX_FILE_BYTES))
        data = (
            base64.b64decode(json.loads(copy[1], strict=False).rpartition(",")[2]) if copy else None
        )
    size = os.stat(file).st_size if data is None else len(data)
    if size == 0:
        raise DataError(f"{path}: is empty (0 bytes). Copy it again, or remove it.")
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{path}: is {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES // 2**30} GiB "
            "for one image. Cut it into tiles."
        )
    source = file if data is None else io.BytesIO(data)
    try:
        image = Image.open(source, formats=_formats(len(Image.OPEN)))
    except UnidentifiedImageError:
        with open(file, "rb") as stream:
            start = stream.read(64)
        refuse_lfs_pointer(start.decode("latin-1"), path)
        if start[:2] not in (b"II", b"MM"):
            raise
        return multiband.read_tiff(file, page, bands, MAX_PIXELS)
    try:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return multiband.completed(image, file, page, bands, MAX_PIXELS) if data is None else image
    except BaseException:
        image.close()
        raise


@lru_cache(maxsize=1)
def _formats(_registered: int) -> list[str]:
    """Of Pillow's own formats only the usual ones are tried, but all that the user registered."""
    Image.init()
    modules = {name: str(getattr(one[0], "__module__", "")) for name, one in Image.OPEN.items()}
    added = [name for name, module in modules.items() if not module.startswith("PIL.")]
    return [name for name in (*_FORMATS, *added) if name in Image.OPEN]


def _stored_pixels(
    image: Image.Image, orientation: int, path: Path | str, data: bytes | None
) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or (repaired := _without_end_marker(path, data)) is None:
            raise
        return repaired
    if image.format == "TIFF":  # undo Pillow's rotation: the labels may fit the stored pixels
        return turn_upright(image, {6: 8, 8: 6}.get(orientation, orientation))
    return image


@contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(
            f"{path}: has more than the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
        ) from None
    except UnidentifiedImageError:
        raise DataError(
            f"{path}: is not an image that can be read (JPEG, PNG, BMP, TIFF, WebP or GIF). Save "
            "it again as one of those, or remove it."
        ) from None
    except _DECODER_ERRORS as error:
        blame_locale(error, path)
        if reason := getattr(error, "strerror", None):
            raise DataError(f"{path}: cannot be read ({reason}).") from None
        raise DataError(
            f"{path}: is truncated or damaged ({error}). Copy it again, or remove it."
        ) from None


def _orientation(image: Image.Image) -> int:
    if "orientation" in image.info:  # from `multiband`
        return image.info["orientation"] if image.info["orientation"] in _TO_UPRIGHT else 1
    # Pillow would decode a whole PNG to look for a late EXIF block.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    except _DECODER_ERRORS:
        return 1
    return orientation if orientation in _TO_UPRIGHT else 1


def _without_end_marker(path: Path | str, data: bytes | None) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker, so that extra bytes change no pixel."""
    data = (data or Path(path).read_bytes()).removesuffix(b"\xff")
    first, second = (
        Image.open(io.BytesIO(data + filler + _JPEG_END)) for filler in (b"", b"\xa5" * 256)
    )
    return first if first.tobytes() == second.tobytes() else None
