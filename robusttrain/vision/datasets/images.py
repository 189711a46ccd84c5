"""Decode image files, including the unusual ones from cameras, scanners and microscopes."""

import hashlib
import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from robusttrain.config.file_names import blame_locale
from robusttrain.errors import DataError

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


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_image(path: Path | str) -> np.ndarray:
    """The image as upright RGB: uint8, of shape (height, width, 3)."""
    return np.array(open_rgb(path))


def open_rgb(path: Path | str, data: bytes | None = None, shrink: float = 1) -> Image.Image:
    """The same pixels as `read_image`, as a Pillow image. Alpha is dropped, not blended.

    With `shrink`, a JPEG may come up to that many times smaller, which is much quicker.
    """
    image, orientation = decode(path, data, shrink)
    if image.mode in _DEEP_MODES:
        image = Image.fromarray(_to_eight_bits(np.asarray(image)))
    if image.mode != "RGB":
        image.info.pop("transparency", None)
        with _explained(path):
            image = image.convert("RGB")
    return turn_upright(image, orientation)


def inspect_image(path: Path | str, data: bytes | None = None) -> ImageFacts:
    """Read the size and orientation, check that the file decodes, and hash its pixels."""
    with _explained(path), _open(path, data) as image:
        orientation, mode = _orientation(image), image.mode
        tags = getattr(image, "tag_v2", {})  # for a TIFF, Pillow's size may be the upright one
        stored = tags.get(_WIDTH_TAG, image.width), tags.get(_HEIGHT_TAG, image.height)
        image.draft(None, (1, 1))  # a JPEG at an eighth of its size, which still reads every byte
        pixels = _stored_pixels(image, orientation, path, data)
    width, height = stored[::-1] if orientation >= 5 else stored
    digest = hashlib.sha256(repr((pixels.size, pixels.mode)).encode())
    digest.update(pixels.tobytes())
    short_digest = int.from_bytes(digest.digest()[:8], "big") >> 1
    return ImageFacts(width, height, orientation, mode, short_digest)


def decode(
    path: Path | str, data: bytes | None = None, shrink: float = 1
) -> tuple[Image.Image, int]:
    """The stored pixels in their own mode, and the EXIF orientation to apply to them.

    `data` holds the image's bytes, if it is embedded in another file. `path` is then that file.
    """
    with _explained(path), _open(path, data) as image:
        orientation = _orientation(image)
        if shrink >= 2:
            image.draft(
                None, (max(int(image.width / shrink), 1), max(int(image.height / shrink), 1))
            )
        return _stored_pixels(image, orientation, path, data), orientation


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _open(path: Path | str, data: bytes | None) -> Image.Image:
    # A Path would intern each file's name, and so grow a loader worker over the epoch.
    size = os.stat(path).st_size if data is None else len(data)
    if size == 0:
        raise DataError(f"{path}: is empty (0 bytes). Copy it again, or remove it.")
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{path}: is {size / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES // 2**30} GiB "
            "for one image. Cut it into tiles."
        )
    Image.init()
    source = path if data is None else io.BytesIO(data)
    added = [name for name, (opener, _) in Image.OPEN.items() if not _is_pillows(opener)]
    image = Image.open(source, formats=[name for name in (*_FORMATS, *added) if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _is_pillows(opener: object) -> bool:
    """Of Pillow's own formats only the usual ones are tried, but all that the user registered."""
    return str(getattr(opener, "__module__", "")).startswith("PIL.")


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
            f"{path}: is not an image that can be read (JPEG, PNG, BMP, TIFF, WebP or GIF, of at "
            "most four bands). Save it again as one of those, or remove it."
        ) from None
    except _DECODER_ERRORS as error:
        blame_locale(error, path)
        if reason := getattr(error, "strerror", None):
            raise DataError(f"{path}: cannot be read ({reason}).") from None
        raise DataError(
            f"{path}: is truncated or damaged ({error}). Copy it again, or remove it."
        ) from None


def _orientation(image: Image.Image) -> int:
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


def _to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Sensors put 10, 12 or 14 bits into 16, so the range comes from the brightest pixel."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low < 0 or high > 65535:
        scaled = (values.astype(np.float32) - low) * (255 / ((high - low) or 1))
    elif values.dtype.kind == "f" and high <= 1:
        scaled = values * 255
    elif not (values % 257).any() or not (values % 256).any():
        scaled = values // 256  # widened from 8 bits, however dark it is
    else:
        bits = next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)
        scaled = values // 2 ** (bits - 8)
    return np.rint(scaled).astype(np.uint8)
