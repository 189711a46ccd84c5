import numpy as np
import pytest
import torch

from robusttrain.vision import Boxes, draw_labels
from robusttrain.vision.drawing import as_rgb, class_colors, shrink

GREY = np.full((60, 80, 3), 100, np.uint8)


def test_a_mask_tints_classes_spares_the_background_and_hatches_ignored_pixels():
    mask = np.zeros((60, 80), np.uint8)
    mask[10:30, 10:30], mask[40:, 40:] = 1, 255
    drawn = draw_labels(GREY, mask, ["background", "cell"], [[0, 0, 0], [255, 0, 0]])

    assert (drawn[mask == 0] == 100).all()
    assert drawn[20, 20, 0] > 150 > 100 > drawn[20, 20, 1]
    assert len(np.unique(drawn[45:55, 45:55])) == 2
    assert (GREY == 100).all()


def test_a_box_is_drawn_where_it_is_in_its_class_colour():
    drawn = draw_labels(GREY, Boxes(torch.tensor([[20, 25, 60, 55]]), [1]), ["a", "细胞"])
    color = class_colors(2)[1]
    assert (drawn[25:55, 20] == color).all()
    assert (drawn[54, 20:60] == color).all()
    assert (drawn[30:50, 25:55] == 100).all()
    assert (drawn[55:] == 100).all()


def test_odd_boxes_do_not_stop_the_drawing():
    corners = [[50, 50, 10, 10], [-9, -9, 999, 999], [np.nan, 0, 5, 5], [5, 5, 5, 5]]
    drawn = draw_labels(GREY, Boxes(corners, [0, 7, 0, 0], [0.1, 0.2, 0.3, 0.4]), ["a\nb"])
    assert drawn.shape == GREY.shape
    assert (drawn != GREY).any()


def test_colours_are_distinct_and_greys_are_not_used_for_overlays():
    assert len(np.unique(class_colors(300), axis=0)) == 300
    assert (class_colors(2, [[0, 0, 0], [255, 255, 255]]) == class_colors(2)).all()


def test_tensors_of_any_range_become_pictures():
    normalised = torch.linspace(-2, 2, 3 * 8 * 9).reshape(3, 8, 9)
    picture = as_rgb(normalised)
    assert (picture.shape, picture.min(), picture.max()) == ((8, 9, 3), 0, 255)
    assert as_rgb(torch.full((1, 8, 9), 0.5, dtype=torch.bfloat16))[0, 0].tolist() == [128] * 3


def test_shrinking_keeps_labels_in_place():
    mask = np.zeros((60, 80), np.int64)
    mask[20:40, 40:] = 300
    assert np.argwhere(shrink(GREY, mask, 40)[1] == 300)[[0, -1]].tolist() == [[10, 20], [19, 39]]
    assert shrink(GREY, Boxes([[8, 8, 80, 60]], [0]), 40)[1].xyxy.tolist() == [[4, 4, 40, 30]]


def test_labels_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="mask is"):
        draw_labels(GREY, np.zeros((5, 5), int))
    with pytest.raises(ValueError, match="one label"):
        Boxes([[0, 0, 1, 1]], [0, 1])
