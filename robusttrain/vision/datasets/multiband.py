"""Images that Pillow cannot hold: TIFFs of many bands or pages, and colour of over 8 bits."""

import logging
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.errors import DataError

_MOST_BANDS_IN_A_ROW = 32
_BITS_TAG, _DESCRIPTION_TAG, _ORIENTATION_TAG, _SAMPLES_TAG = 258, 270, 274, 277

# Pillow logs an error for each file that is then read here.
logging.getLogger("PIL.TiffImagePlugin").addFilter(lambda line: "More samples" not in str(line.msg))


def completed(
    image: Any, file: str, page: int | None, bands: Sequence[int] | None, max_pixels: int
) -> Image.Image:
    """`image` itself if Pillow reads all that is wanted of it. Else it is closed, and replaced."""
    if image.format == "TIFF":
        samples, bits = image.tag_v2.get(_SAMPLES_TAG, 1), np.max(image.tag_v2.get(_BITS_TAG, 1))
        is_cut = samples > len(image.getbands()) or (samples > 1 and bits > 8)
        # Pillow swaps the bytes of these, and inverts the booleans that tifffile writes.
        is_cut |= bits > 8 and image.tag_v2.prefix == b"MM" and image.mode in ("I", "F")
        is_cut |= image.mode == "1" and str(image.tag_v2.get(_DESCRIPTION_TAG)).startswith(
            '{"shape'
        )
        if is_cut or page or image.is_animated or (bands and samples > 1):
            whole = read_tiff(file, page, bands, max_pixels, None if is_cut or bands else image)
            if whole is not image:
                image.close()
            return whole
    is_deep_png = image.format == "PNG" and str(image.tile[0][3]).startswith(("RGB;16", "RGBA;16"))
    if not (is_deep_png or bands):
        return image
    with image:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1) if image.format != "TIFF" else 1
        if is_deep_png:
            from imagecodecs import imread

            image.load()  # Pillow's errors say more about a damaged file
            return _from_array(imread(file, codec="png"), bands or (1, 2, 3), orientation, file)
        pixels = np.asarray(image.convert("RGB") if image.mode in ("P", "1") else image)
        return _from_array(pixels, bands, orientation, file)


def read_tiff(
    file: str, page: int | None, bands: Sequence[int] | None, max_pixels: int, plain: Any = None
) -> Image.Image:
    """`plain` is the file in Pillow, if that can decode its pages."""
    import tifffile

    try:
        with tifffile.TiffFile(file) as tiff:
            pages: Any = tiff.pages
            channels = _channels(tiff)
            first = pages[(page or 0) * channels]
            # Thumbnails and the levels of a pyramid are no pages of a stack.
            alike = takewhile(lambda x: x.shape == first.shape and not x.subfiletype & 5, pages)
            count = 1 if page is not None else max(sum(1 for _ in alike), 1)
            is_single = first.samplesperpixel == 1
            # tifffile saves an array of height, width and many bands with a page for each row.
            is_narrow = first.imagewidth < min(_MOST_BANDS_IN_A_ROW, count, first.imagelength)
            by_rows = is_single and tiff.is_shaped and is_narrow
            takes_all = by_rows or (is_single and bands and channels == 1)
            taken = count if takes_all else channels
            # Pillow would parse every page on its way to a late one.
            if plain and taken == 1 and not (page and first.photometric in (1, 2)):
                plain.seek(page or 0)
                plain.info["pages"] = count
                return plain
            if first.size // first.samplesperpixel > max_pixels or first.nbytes * taken > 2**31:
                raise DataError(f"{file}: is over {max_pixels:,} pixels or 2 GiB. Cut it in tiles.")
            pixels = (
                tiff.asarray(key=range(first.index, first.index + taken))
                if taken > 1
                else first.asarray()
            )
            if not by_rows and (taken > 1 or first.axes[0] == "S"):
                pixels = np.moveaxis(pixels, 0, -1)
            extra = [int(kind) for kind in first.extrasamples]
            is_rgba = first.photometric == 2 and extra in ([1], [2])
            orientation = int(first.tags.valueof(_ORIENTATION_TAG, 1))
    except (DataError, OSError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(str(error)[:200]) from None
    image = _from_array(pixels, bands or (1, 2, 3)[: 3 * is_rgba], orientation, file)
    image.info["pages"] = max(count // taken, 1)
    return image


def _channels(tiff: Any) -> int:
    """ImageJ and OME keep the channels of each slice on pages that follow each other."""
    if tiff.is_imagej or tiff.is_ome:
        series = tiff.series[0]
        # tifffile calls the slices of a plain stack channels too, but there are more of those.
        if series.axes.endswith("CYX") and (series.ndim > 3 or series.shape[0] <= 4):
            return series.shape[-3]
    return 1


def _from_array(
    pixels: np.ndarray, bands: Sequence[int] | None, turn: int, file: str
) -> Image.Image:
    pixels = np.atleast_3d(pixels)
    if pixels.ndim != 3 or pixels.dtype.kind not in "biuf" or not pixels.size:
        raise DataError(
            f"{file}: holds {pixels.dtype} of shape {pixels.shape}. Save it as 2-D images."
        )
    count = pixels.shape[2]
    if max(bands or [0]) > count:
        raise DataError(f"{file}: has {count} band(s), but options.bands is {list(bands or ())}.")
    chosen = pixels[..., [band - 1 for band in bands or (1, 2, 3)[: 3 if count > 2 else 1]]]
    if chosen.shape[2] == 1:  # it may be a mask, whose values must stay
        image = Image.fromarray(
            chosen[..., 0].astype(np.uint8 if chosen.dtype == np.uint8 else np.float32)
        )
    else:
        image = Image.fromarray(chosen if chosen.dtype == np.uint8 else to_eight_bits(chosen))
    image.info |= {"orientation": turn, "unread_bands": count * (not bands and count not in (1, 3))}
    return image


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Sensors put 10, 12 or 14 bits into 16, so the range comes from the brightest pixel."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    if (is_data := values > -9999).any() and not is_data.all():  # a map's "no data"
        values = np.where(is_data, values, min(values[is_data].min(), 0))
    low, high = float(values.min()), float(values.max())
    if low < 0 or high > 65535:
        scaled = (values.astype(np.float32) - low) * (255 / ((high - low) or 1))
    elif values.dtype.kind == "f" and high < 16:  # reflectance may pass 1 in a few pixels
        scaled = (
            np.minimum(values / (max(np.percentile(values, 99), 1) if high > 1 else 1), 1) * 255
        )
    elif not (values % np.int32(257)).any() or not (values % np.int32(256)).any():
        scaled = values // np.int32(256)  # widened from 8 bits, however dark it is
    else:
        high = values[values < 65535].max()  # without hot pixels, and "no data"
        bits = next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)
        scaled = np.minimum(values // np.int32(2 ** (bits - 8)), 255)
    return np.rint(scaled).astype(np.uint8)
