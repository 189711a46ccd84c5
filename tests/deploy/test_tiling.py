import numpy as np
import pytest
import torch

from robusttrain.vision import Boxes
from robusttrain.vision.tiling import blend_tiles, detect_in_tiles, tile_windows


def random_layouts(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        height, width = random.integers(1, 150, 2).tolist()
        yield height, width, int(random.integers(16, 80)), float(random.choice([0, 0.25, 0.8]))


def test_tiles_cover_the_picture_and_have_one_size():
    for height, width, size, overlap in random_layouts(200):
        seen = np.zeros((height, width), int)
        for window in tile_windows(height, width, size, overlap):
            assert seen[window].shape == (min(size, height), min(size, width))
            seen[window] += 1
        assert seen.min() >= 1


def test_a_pixelwise_model_gives_the_same_scores_tiled_and_whole():
    def score(picture):
        return torch.tensor(picture).permute(2, 0, 1).float()

    for height, width, size, overlap in random_layouts(40):
        image = np.random.default_rng(1).integers(0, 256, (height, width, 3), dtype=np.uint8)
        torch.testing.assert_close(blend_tiles(score, image, size, overlap), score(image))


def test_tiles_that_disagree_blend_without_a_seam():
    answers = iter([0.0, 1.0])
    image = np.zeros((8, 96, 3), np.uint8)
    row = blend_tiles(lambda _: torch.full((1, 8, 64), next(answers)), image, 64, 0.5)[0, 0]
    assert (row[0], row[-1]) == (0, 1)
    assert row.diff().abs().max() < 0.05


def painted(corners, shape=(300, 400)):
    image = np.zeros((*shape, 3), np.uint8)
    for number, (left, top, right, bottom) in enumerate(corners, 1):
        image[top:bottom, left:right] = number
    return image


def visible_parts(tile):
    """A perfect detector, which cannot know that an object goes on beyond the tile."""
    corners = []
    for number in np.unique(tile[tile > 0]):
        rows, columns = np.nonzero(tile[:, :, 0] == number)
        corners.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return Boxes(corners, [0] * len(corners), [0.9] * len(corners))


@pytest.mark.parametrize("overlap", [0.1, 0.25, 0.5])
def test_each_object_is_found_once_and_whole_wherever_tiles_cut_it(overlap):
    random = np.random.default_rng(2)
    for _ in range(10):
        corners = []
        for left in range(0, 400, 80):
            for top in range(0, 300, 75):
                x, y = random.integers(0, 30, 2) + np.array([left, top])
                corners.append([x, y, x + random.integers(6, 50), y + random.integers(6, 45)])
        found = detect_in_tiles(visible_parts, painted(corners), 128, overlap)
        assert sorted(found.xyxy.tolist()) == sorted(np.array(corners).tolist())


def test_an_object_larger_than_a_tile_is_joined():
    found = detect_in_tiles(visible_parts, painted([[20, 30, 380, 250]]), 100, 0.25)
    assert found.xyxy.tolist() == [[20, 30, 380, 250]]


def test_a_picture_with_nothing_in_it_gives_no_boxes():
    assert len(detect_in_tiles(visible_parts, painted([]), 128, 0.25)) == 0
