"""Other people's datasets, compared with their files as Pillow alone reads them."""

import numpy as np
import pytest
from mask_sets import findings, names_in, read
from PIL import Image


def every_mask(data):
    for split in ("train", "val"):
        dataset = data.dataset(split)
        for index in range(len(dataset)):
            yield dataset.root / dataset.masks[index], np.asarray(dataset.load(index)[1])


def test_wbc_has_255_as_a_class(shared_data):
    data = read(shared_data / "wbc/Dataset 1")
    masks = dict(every_mask(data))
    assert len(masks) == 300
    for path, mask in masks.items():
        assert path.suffix == ".png"
        np.testing.assert_array_equal(np.array([0, 128, 255])[mask], Image.open(path))


def test_aerial_is_read_by_colour(shared_data):
    data = read(shared_data / "aerial")
    assert data.classes == ["#3C1098", "#6EC1E4", "#8429F6", "#9B9B9B", "#E2A929", "#FEDD3A"]
    colors = np.zeros((256, 3), np.uint8)  # its few black pixels are strays, so 255
    colors[:6] = [list(bytes.fromhex(name[1:])) for name in data.classes]
    masks = dict(every_mask(data))
    assert len(masks) == 27
    for path, mask in masks.items():
        assert (colors[mask] == np.asarray(Image.open(path).convert("RGB"))).all()
    assert names_in(findings(data)["stray_value"]) == ["image_part_006.png", "image_part_007.png"]
    assert len(findings(data)["palettes_differ"].files) == 9


def test_voc_tree(shared_data):
    data = read(shared_data / "layouts/voc/voc_dataset1")
    mask = np.asarray(data.dataset("train").load(0)[1])
    assert len(data.classes) == 21
    assert [data.classes[value] for value in np.unique(mask)] == ["bicycle"]


@pytest.mark.parametrize("tree", ["dataset", "train_dataset"])
def test_cityscapes_trees(shared_data, tree):
    data = read(shared_data / "layouts/cityscapes" / tree)
    masks = [mask.tolist() for _, mask in every_mask(data)]
    assert masks == [[[255, 255, data.classes.index("person"), 255, 255]], [[255] * 5]]
    assert "all_ignored" in findings(data)
