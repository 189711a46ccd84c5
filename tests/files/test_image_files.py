"""Images decode to the same upright RGB pixels however they were saved."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from robusttrain import DataError
from robusttrain.vision.datasets import images
from robusttrain.vision.datasets.images import inspect_image, read_image

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., 0]
WIDE = GREY.astype(np.uint16)


@pytest.mark.parametrize(
    ("stored", "file_format", "expected"),
    [
        (Image.fromarray(RGB), "BMP", RGB),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF", RGB),
        (Image.fromarray(np.dstack([RGB, GREY])), "PNG", RGB),
        (Image.fromarray(GREY), "PNG", GREY),
        (Image.fromarray(GREY).convert("LA"), "PNG", GREY),
        (Image.fromarray(GREY).convert("P"), "GIF", GREY),
        (Image.fromarray(WIDE * 257), "PNG", GREY),
        (Image.fromarray(WIDE * 256 + 99), "TIFF", GREY),
        (Image.fromarray(WIDE // 20 * 257), "PNG", GREY // 20),
        (Image.fromarray(WIDE * 16 + 5), "PNG", GREY),
        (Image.fromarray(WIDE), "PNG", GREY),
        (Image.fromarray((GREY / 255).astype(np.float32)), "TIFF", GREY),
    ],
)
def test_every_mode_under_a_wrong_extension(tmp_path, stored, file_format, expected):
    stored.save(tmp_path / "图 片.JPG", file_format)
    pixels = read_image(tmp_path / "图 片.JPG")
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, np.broadcast_to(np.atleast_3d(expected), RGB.shape))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_image(path), expected)
    header = inspect_image(path)
    assert (header.height, header.width) == ((40, 24) if orientation >= 5 else (24, 40))


def test_real_rotated_photographs_load_upright(shared_data):
    upright, *others = (read_image(path) for path in sorted((shared_data / "exif").glob("*.jpg")))
    for other in others:
        assert np.abs(other[::9, ::9].astype(int) - upright[::9, ::9]).mean() < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
def test_a_cut_file_gives_all_its_pixels_or_an_error_that_names_it(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path)
    whole, data = read_image(path), path.read_bytes()
    refused = 0
    for length in [0, len(data) - 2, *random.Random(0).sample(range(len(data)), 40)]:
        path.write_bytes(data[:length])
        try:
            inspect_image(path)
        except DataError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(read_image(path), whole)
    assert refused >= 35


def test_a_jpeg_without_its_end_marker_is_whole(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path)
    whole = read_image(path)
    path.write_bytes(path.read_bytes()[:-2])
    np.testing.assert_array_equal(read_image(path), whole)


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "big.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(DataError, match=r"big\.png: has more than the limit of 170,000,000"):
        read_image(tmp_path / "big.png")


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.tif").open("wb") as file:
        file.truncate(images.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="over the limit of 1 GiB"):
        read_image(tmp_path / "big.tif")


def test_copies_share_a_digest_across_formats(tmp_path):
    for name, pixels in (("a.png", RGB), ("b.bmp", RGB), ("c.png", RGB[::-1])):
        Image.fromarray(pixels).save(tmp_path / name)
    a, b, c = (inspect_image(path).digest for path in sorted(tmp_path.iterdir()))
    assert a == b != c
