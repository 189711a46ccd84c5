"""Folders that are easy to misread give their right reading, or a refusal whose advice works."""

import awkward_folders as folders
import numpy as np
import pytest
import torch
from awkward_folders import _box, _mask, _photo
from reading import Boxes, Masks, advice, refusal, sizes
from safetensors.torch import load_file

from robusttrain import load_config
from robusttrain.recipes.yolo import YOLO


@pytest.fixture
def build(tmp_path):
    def make(name):
        getattr(folders, name)(tmp_path / name)
        return tmp_path / name

    return make


def number_in(name):
    return int("".join(filter(str.isdigit, name.rpartition("/")[2])))


@pytest.mark.parametrize(
    ("case", "label", "split"),
    [
        ("det_xml_beside_trimaps", "cat", (5, 1)),
        ("det_cvat_xml", "boat", (5, 1)),
        ("det_roboflow_csv", "boat", (4, 2)),
        ("det_dota", "boat", (5, 1)),
        ("det_kitti", "Car", (5, 1)),
        ("det_label_without_image", "boat", (4, 2)),
        ("both_via_json", "boat", (5, 1)),
        ("both_supervisely", "boat", (5, 1)),
        ("seg_coco_polygons", "boat", (5, 1)),
        ("seg_yolo_polygons", "boat", (4, 2)),
        ("seg_isat_json", "boat", (5, 1)),
    ],
)
def test_each_photograph_has_its_box(build, case, label, split):
    found = Boxes(build(case))
    assert (found.classes, sizes(found)) == ([label], split)
    assert found.objects == {name: [(label, _box(number_in(name)))] for name in found.objects}
    assert not any("trimaps" in name for name in found.objects)
    warnings = {kind: x.files for kind, x in found.findings.items() if x.level == "warning"}
    assert warnings == ({"missing_image": ["labels/train/9.txt"]} if "without" in case else {})


@pytest.mark.parametrize(
    "case",
    [
        "seg_coco_polygons",
        "seg_yolo_polygons",
        "seg_isat_json",
        "both_via_json",
        "both_supervisely",
    ],
)
def test_each_photograph_has_its_mask_and_the_detectors_split(build, case):
    found = Masks(root := build(case))
    assert (found.classes, found.findings) == (["background", "boat"], {})
    assert found.splits == Boxes(root).splits
    assert len(found.masks) == 6
    for name, mask in found.masks.items():
        left, top, right, bottom = _box(number_in(name))
        truth, outline = np.zeros_like(mask), case == "seg_isat_json"
        truth[top : bottom + outline, left : right + outline] = 1
        np.testing.assert_array_equal(mask, truth)


def test_a_mask_does_not_stand_in_for_a_missing_photograph(build):
    (root := build("det_xml_beside_trimaps")).joinpath("images/breed_3.jpg").unlink()
    found = Boxes(root)
    assert sorted(found.objects) == [f"images/breed_{n}.jpg" for n in (0, 1, 2, 4, 5)]
    assert found.findings["missing_image"].count == 1


def test_eleven_bits_of_colour_are_scaled_as_grey_is(build):
    for name, image in Masks(build("seg_rgb_11_bits_in_16")).images.items():
        np.testing.assert_array_equal(image, np.array(_photo(number_in(name))) // 2)


def test_four_bands_are_read_with_a_choice(build):
    found = Masks(root := build("seg_four_band_tiff"))
    (choice,) = advice(found.findings["unread_bands"].message)
    chosen = Masks(root, **choice)
    assert "unread_bands" not in chosen.findings
    for name, image in found.images.items():
        np.testing.assert_array_equal(image, np.array(_photo(number_in(name))) // 2)
        np.testing.assert_array_equal(chosen.images[name], image[..., ::-1])


@pytest.mark.parametrize(
    "also_missing", ["", "mask/22_training_mask.gif", "images/22_training.tif"]
)
def test_a_field_of_view_is_not_taken_for_the_labels(build, also_missing):
    root = build("seg_field_of_view_as_label")
    if also_missing:
        (root / "training" / also_missing).unlink()
    message = refusal(Masks, root)
    assert "training/mask" in message and "training/1st_manual" in message
    images, labels, _ = advice(message)
    masks = Masks(root, **images, **labels).masks
    assert len(masks) == 7 - ("images" in also_missing)
    for name, mask in masks.items():
        np.testing.assert_array_equal(mask * 255, _mask(number_in(name)))


def test_turned_boxes_and_brush_masks_from_cvat(build):
    for case, box in (("rotated_boxes", (40, 6, 50, 56)), ("brush_all_crowd", (20, 0, 30, 64))):
        assert list(Boxes(build(f"det_cvat_{case}")).objects.values()) == [[("boat", box)]] * 6


def test_masks_that_may_number_objects(build):
    warning = Masks(root := build("seg_numbered_objects")).findings["numbered_objects"]
    (choice,) = advice(warning.message)
    joined = Masks(root, **choice, classes=["street", "person"])
    assert (warning.level, joined.classes) == ("warning", ["street", "person"])
    assert advice(refusal(Boxes, root)) == [choice]
    objects = Boxes(root, **choice).objects
    for name, mask in joined.masks.items():
        seed = number_in(name)
        count = (1, 1, 2, 2, 3, 4)[seed % 6]
        np.testing.assert_array_equal(mask, _mask(seed, [1] * count))
        boxes = [tuple(np.add(_box(seed, slot), (0, 0, 1, 1))) for slot in range(count)]
        assert objects[name] == [("object", box) for box in boxes]


def test_void_in_the_first_line_is_value_zero(build):
    found = Masks(build("seg_void_first_in_names"))
    assert found.classes == ["road", "car", "bus"]
    assert "0 = ignored, 1 = road, 2 = car, 3 = bus" in found.findings["named_by_order"].message
    for name, mask in found.masks.items():
        np.testing.assert_array_equal(mask, _mask(number_in(name), (0, 1), ground=255))


def test_each_page_of_a_stack_is_an_image_and_a_stack_stays_in_one_split(build):
    found = Masks(build("seg_tiff_stacks"))
    assert sizes(found) == (30, 30)
    assert len({name.partition("#")[0] for name in found.splits["val"]}) == 1
    for stack, page in ((stack, page) for stack in "ab" for page in range(30)):
        name, photo = f"images/{stack}.tif#{page + 1}", _photo(page + ord(stack) * 40)
        np.testing.assert_array_equal(found.images[name][..., 0], photo.convert("L"))
        np.testing.assert_array_equal(found.masks[name] * 255, _mask(page))


def test_a_lists_second_column_gives_the_mask_even_if_one_is_missing(build):
    root = build("seg_list_pairs_overruled")
    for split in ((8, 3), (7, 3)):
        found = Masks(root)
        assert sizes(found) == split
        for name, mask in found.masks.items():
            np.testing.assert_array_equal(mask, _mask(5 * number_in(name), (1, 2)))
        (root / "labels/3.png").unlink(missing_ok=True)
    assert found.findings["unpaired_image"].count == 1


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_one_photograph_stay_on_one_side(build, seed):
    splits = Boxes(build("det_roboflow_copies_in_both_splits"), split_seed=seed).splits
    train, val = ({name.partition(".rf.")[0] for name in part} for part in splits.values())
    assert (len(train), len(val), train & val) == (4, 1, set())


def test_a_head_follows_its_classes_names(build, tmp_path, capsys):
    root = build("det_init_from_other_class_order")
    quick = ["train.steps=1", "train.batch_size=2", "run.devices=1", "data.workers=0"]
    quick += ["options.image_size=64", "options.pretrained=false", "log.tensorboard=false"]
    weights, still = [], ["optim.lr=1e-12", f"train.init_from={tmp_path / 'first'}"]
    for name, more in (("first", ["optim.lr=0.1", "optim.warmup_steps=0"]), ("second", still)):
        places = [f"options.data={root / name}", f"run.dir={tmp_path / name}"]
        YOLO(load_config("configs/yolo.yaml", quick + places + more)).fit()
        weights.append(load_file(tmp_path / name / "model.safetensors"))
    heads = [key for key, value in weights[0].items() if value.ndim == 4 and len(value) == 2]
    assert heads
    for key in heads:
        assert not torch.allclose(weights[0][key], weights[0][key].flip(0))
        torch.testing.assert_close(weights[1][key], weights[0][key].flip(0))


def test_corners_that_hold_a_width_and_a_height(build):
    as_sizes, as_corners = advice(refusal(Boxes, root := build("det_voc_holding_xywh")))
    for name, objects in Boxes(root, **as_sizes).objects.items():
        left, top = 30 + 4 * number_in(name), 26 + number_in(name)
        assert objects == [("boat", (left, top, left + 16, top + 24))]
    assert Boxes(root, **as_corners).objects["JPEGImages/0.jpg"] == [("boat", (16, 24, 30, 26))]


def test_a_figure_beside_smooth_masks(build):
    found = Masks(build("seg_smooth_masks_and_a_figure"))
    assert (found.classes, len(found.masks)) == (["0", "255"], 12)
    assert [file.name for file in found.findings["stray_pair"].files] == ["dataset.png"]
    for name, mask in found.masks.items():
        np.testing.assert_array_equal(mask == 1, _mask(number_in(name), (1, 1, 1)))


def test_a_folder_of_masks_for_each_class(build):
    found = Masks(root := build("seg_mask_folder_for_each_class"))
    assert (found.classes, len(found.masks)) == (["background", "crack", "rust"], 6)
    for name, mask in found.masks.items():
        np.testing.assert_array_equal(mask, _mask(number_in(name), (1, 2)))
    (root / "masks/crack/2.png").unlink()
    found = Masks(root)
    assert found.findings["absent_class"].count == 1
    np.testing.assert_array_equal(found.masks["images/2.jpg"], _mask(2, (0, 2)))


def test_two_lists_of_names(build):
    choices = advice(refusal(Boxes, root := build("det_two_name_lists")))
    choices += [{"classes": ["plane", "boat"]}, {"classes": ["boat", "plane"]}]
    firsts = [Boxes(root, **choice).objects["train/0.jpg"][0][0] for choice in choices]
    assert firsts == ["plane", "boat", "plane", "boat"]
    assert "as aerial.names lists them" in Boxes(root, **choices[0]).data.notes[-1]
