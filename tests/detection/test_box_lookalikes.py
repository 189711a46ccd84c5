"""Labels that are easily mistaken for another format or meaning."""

import pytest
from box_sets import SCENES, Scene, as_read, stated, voc_text, write, write_set, yolo_text

from robusttrain import DataError
from robusttrain.vision import DetectionData


def test_fractions_in_voc_are_refused(tmp_path):
    write_set(tmp_path, "voc", [Scene(name, [(0, 0.1, 0.2, 0.5, 0.6)]) for name in "ab"])
    with pytest.raises(DataError, match="fractions of the image"):
        DetectionData(tmp_path)


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    SCENES[0].save(tmp_path)
    write(tmp_path / "a.txt", "0 0.3 0.4 0.2 0.2 0.3 0.3 1 0.35 0.45 0\n")
    with pytest.raises(DataError, match="kpt_shape"):
        DetectionData(tmp_path)


def test_an_object_with_two_boxes_keeps_both_and_odd_spaces_make_no_new_class(tmp_path):
    scene = Scene("a", [(0, 10, 5, 30, 25), (0, 50, 10, 75, 35), (1, 1, 1, 9, 9)])
    scene.save(tmp_path)
    joint = "</object>\n<object><name>red cat</name><difficult>0</difficult>"
    write(tmp_path / "a.xml", voc_text(scene, ["red cat", "red\u00a0cat"]).replace(joint, ""))
    data = DetectionData(tmp_path, val_fraction=0)
    assert as_read(data) == stated([scene], ["red cat"] * 2)


def test_a_yolo_validation_folder_takes_the_training_names(tmp_path):
    write_set(tmp_path / "first", "yolo")
    SCENES[0].save(tmp_path / "second")
    write(tmp_path / "second/a.txt", yolo_text(SCENES[0]))
    data = DetectionData(tmp_path / "first", val_data=tmp_path / "second")
    assert (data.classes, as_read(data, "val")) == (["cat", "dog"], stated(SCENES[:1]))


def test_a_listed_folder_of_backgrounds_is_trained_on(tmp_path):
    SCENES[0].save(tmp_path / "images/train")
    SCENES[2].save(tmp_path / "images/backgrounds")
    write(tmp_path / "labels/train/a.txt", yolo_text(SCENES[0]))
    write(tmp_path / "data.yaml", "train: [images/train, images/backgrounds]\nnames: [cat, dog]")
    assert as_read(DetectionData(tmp_path, val_fraction=0)) == stated(SCENES[::2])
