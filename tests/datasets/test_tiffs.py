"""TIFFs of many bands and pages, as tifffile writes them, and deep colour in PNG."""

import random

import imagecodecs
import numpy as np
import pytest
import tifffile

from robusttrain import DataError
from robusttrain.vision.datasets.images import count_pages, inspect_image, read_image
from robusttrain.vision.datasets.masks.decoding import read_mask

BANDS = np.random.default_rng(0).integers(0, 256, (24, 40, 6), np.uint8)
DEEP = BANDS.astype(np.uint16) * 16 + 7
GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (BANDS, {**GREY, "planarconfig": "contig"}),
        (DEEP, {**GREY, "planarconfig": "contig", "compression": "lzw", "predictor": True}),
        (DEEP, {"photometric": "rgb", "planarconfig": "contig", "byteorder": ">"}),
        (DEEP.transpose(2, 0, 1), {**GREY, "planarconfig": "separate", "tile": (16, 16)}),
        (DEEP.astype(np.int16), {**GREY, "planarconfig": "contig", "bigtiff": True}),
        (
            (BANDS / 255).astype(np.float32),
            {**GREY, "planarconfig": "contig", "compression": "zlib"},
        ),
        (BANDS / 255, {}),
    ],
    ids=range(7),
)
def test_any_bands_can_be_chosen(tmp_path, values, how):
    tifffile.imwrite(path := tmp_path / "a.tif", values, **how)
    np.testing.assert_array_equal(read_image(path), BANDS[..., :3])
    np.testing.assert_array_equal(read_image(path, [6, 4, 1]), BANDS[..., [5, 3, 0]])
    np.testing.assert_array_equal(read_image(path, [5]), BANDS[..., [4] * 3])
    facts = inspect_image(path)
    assert (facts.width, facts.height, facts.bands, facts.pages) == (40, 24, 6, 1)
    with pytest.raises(DataError, match=r"a\.tif: has 6 band.*options.bands is \[7\]"):
        read_image(path, [7])


def test_pages_are_images_or_bands_and_a_thumbnail_is_neither(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(DEEP.transpose(2, 0, 1), **GREY)
        file.write(DEEP[::2, ::2, 0], subfiletype=1)
    assert (count_pages(path), count_pages(path, [1, 2, 3])) == (6, 1)
    np.testing.assert_array_equal(read_image(f"{path}#4"), BANDS[..., [3] * 3])
    np.testing.assert_array_equal(read_image(path, [6, 4, 1]), BANDS[..., [5, 3, 0]])


@pytest.mark.parametrize(("dtype", "no_data"), [(np.uint16, 65535), (np.float32, -9999)])
def test_no_data_does_not_darken_the_rest(tmp_path, dtype, no_data):
    values = DEEP[..., :3].astype(dtype)
    values[0] = no_data
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[1:], BANDS[1:, :, :3])


def test_the_channels_of_an_imagej_stack_are_bands(tmp_path):
    slices = np.stack([BANDS[..., :3], BANDS[..., 3:]]).transpose(0, 3, 1, 2)
    tifffile.imwrite(path := tmp_path / "a.tif", slices, imagej=True, metadata={"axes": "ZCYX"})
    assert count_pages(path) == 2
    np.testing.assert_array_equal(read_image(f"{path}#2"), BANDS[..., 3:])


@pytest.mark.parametrize("how", [{}, {"byteorder": ">", "compression": "lzw"}])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32, np.int64])
def test_a_mask_keeps_its_values(tmp_path, dtype, how):
    values = np.tri(24, 40).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, **({} if dtype is bool else how))
    np.testing.assert_array_equal(read_mask(tmp_path / "a.tif").pixels, values)


def test_twelve_bits_of_colour_in_a_png(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., :3].copy()))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), BANDS[..., :3])


@pytest.mark.filterwarnings("ignore")  # Pillow warns of the damage too
@pytest.mark.parametrize("how", [{"planarconfig": "contig", "compression": "lzw"}, {}])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, how):
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP if how else DEEP.T, **GREY, **how)
    data, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(300)
        damaged = data[:at] + chance.randbytes(2) + data[at + 2 :]
        path.write_bytes(damaged[: chance.choice([None, None, chance.randrange(len(data))])])
        try:
            inspect_image(path)
        except DataError as error:
            refused += 1
            assert str(path) in str(error)
    assert refused > 30
