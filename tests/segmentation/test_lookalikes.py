"""Folders that are easily mistaken for another layout."""

import numpy as np
import pytest
from mask_sets import assert_clean, findings, read, save, scene, write_set
from PIL import Image

from robusttrain import DataError


def test_predictions_inside_the_data_are_not_trained_on(tmp_path):
    write_set(tmp_path)
    write_set(tmp_path / "found", "overlays/{}.jpg", seeds=range(6, 9))
    (tmp_path / "found/predictions.json").write_text("{}")
    assert_clean(read(tmp_path))


def test_cityscapes_train_ids_under_other_names(tmp_path):
    write_set(tmp_path, encode=lambda mask, _: np.uint8([255, 0, 13])[mask])
    assert_clean(read(tmp_path, label_map="cityscapes"), classes=(255, 0, 13))


def test_white_ends_a_run_of_even_grey_levels(tmp_path):
    levels = np.linspace(0, 255, 13).astype(np.uint8)
    write_set(tmp_path, encode=lambda mask, seed: levels[(mask + 2 * seed) * (mask > 0)])
    assert read(tmp_path).classes == list(map(str, levels))


def test_white_beside_shades_is_refused_until_an_option_settles_it(tmp_path):
    write_set(tmp_path, encode=lambda mask, _: np.uint8([0, 240, 255])[mask])
    with pytest.raises(DataError, match=r"options\.ignore_value=null"):
        read(tmp_path)
    assert_clean(read(tmp_path, ignore_value=None))


def test_sixteen_bit_white_is_ignored_beside_class_numbers(tmp_path):
    write_set(tmp_path, encode=lambda mask, _: np.uint16([0, 1, 65535])[mask])
    assert_clean(read(tmp_path), classes=(0, 1, 255))


def test_a_black_class_on_a_transparent_ground_is_refused(tmp_path):
    colors = np.uint8([[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 255]])
    write_set(tmp_path, encode=lambda mask, _: colors[mask])
    with pytest.raises(DataError, match="transparent areas and black ones"):
        read(tmp_path)


def test_a_second_set_of_masks_under_other_names_is_not_passed_over(tmp_path):
    write_set(tmp_path, "images/{}_training.tif", "1st_manual/{}_manual1.gif")
    for seed in range(6):
        save(tmp_path / f"mask/s{seed:02}_training_mask.gif", 255 * np.tri(48, 64, dtype=np.uint8))
    with pytest.raises(DataError, match="both mask and 1st_manual"):
        read(tmp_path)
    assert_clean(read(tmp_path, images="images", masks="1st_manual"))


def test_a_turned_tiff_may_have_its_mask_as_stored(tmp_path):
    for seed in range(6):
        image, mask = (np.rot90(part) for part in scene(seed))
        save(tmp_path / f"images/s{seed:02}.tif", Image.fromarray(image), tiffinfo={274: 6})
        save(tmp_path / f"masks/s{seed:02}.png", mask)
    assert_clean(read(tmp_path))


def test_a_class_that_jpeg_has_hidden_is_hinted_at(tmp_path):
    colors = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
    write_set(tmp_path, mask="masks/{}.jpg", encode=lambda mask, _: colors[mask])
    data = read(tmp_path)
    assert len(data.classes) < 3
    assert "may have been missed" in findings(data)["blurred_masks"].message
