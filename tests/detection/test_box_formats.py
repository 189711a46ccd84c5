"""Each format, layout and encoding gives the boxes that were written."""

import json
import random
import re

import pytest
from box_sets import (
    CLASSES,
    SCENES,
    Scene,
    as_read,
    coco_content,
    counts,
    labelme_content,
    stated,
    voc_text,
    write,
    write_set,
    yolo_text,
)

from robusttrain.errors import DataError
from robusttrain.vision import DetectionData
from robusttrain.vision.datasets import scan

FORMATS = ["coco", "voc", "yolo", "labelme"]
OTHERS = [Scene("a", [(1, 1, 2, 41, 22)]), Scene("z", [(0, 4, 4, 20, 36)])]


def read(root, **settings):
    return DetectionData(root, **{"val_fraction": 0, **settings})


def label_files(root):
    return [p for p in sorted(root.rglob("*")) if p.suffix in (".json", ".xml", ".txt")]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_encodings_and_litter_change_nothing(tmp_path, kind, encoding):
    classes = ["猫", "小 狗"]
    # Unlike 图, 照 in GBK is not valid UTF-8, so no file here can be read in two ways.
    scenes = [Scene(f"照 片.{s.name}", s.boxes) for s in SCENES]
    root = write_set(tmp_path / "我的 数据", kind, scenes, classes)
    for path in label_files(root):
        write(path, "\r\n" + path.read_text().replace("\n", "\r\n\r\n"), encoding)
        write(path.with_name(f"._{path.name}"), "\0\5\x16\7")
    for path in list(root.rglob("*.png")):
        path.rename(path.with_suffix(".JPG"))
    before = sorted(root.rglob("*"))
    data = read(root)
    assert as_read(data) == stated(scenes, classes)
    assert counts(data) == {"empty_image": 1}
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("kind", FORMATS)
def test_splits_by_folder_keep_images_of_one_name_apart(tmp_path, kind):
    write_set(tmp_path, kind, split="train2017")
    write_set(tmp_path, kind, OTHERS, split="valid")
    data = read(tmp_path)
    assert (as_read(data), as_read(data, "val")) == (stated(SCENES), stated(OTHERS))

    next(tmp_path.rglob("train2017/a.png")).unlink()
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES[1:])
    assert counts(data)["missing_image"] == 1


def test_seeded_split_is_the_same_in_every_format(tmp_path):
    scenes = [Scene(f"{index}", [(index % 2, 5, 5, 20, 20)]) for index in range(10)]
    held = [
        set(as_read(DetectionData(write_set(tmp_path / kind, kind, scenes)), "val"))
        for kind in FORMATS
    ]
    assert len(held[0]) == 2
    assert all(each == held[0] for each in held)
    assert set(as_read(DetectionData(tmp_path / "voc", split_seed=1), "val")) != held[0]


def test_voc_lists(tmp_path):
    write_set(tmp_path, "voc")
    lists = tmp_path / "ImageSets"
    write(lists / "Segmentation/train.txt", "b\n")
    write(lists / "Main/trainval.txt", "# all\na\nc  -1\ngone\n")
    write(lists / "Main/test.txt", "b.png\n")
    data = read(tmp_path)
    assert (list(as_read(data)), list(as_read(data, "val"))) == (["a", "c"], ["b"])
    assert counts(data)["unknown_list_entry"] == 1

    write(lists / "Main/val.txt", "c\n")
    data = read(tmp_path)
    assert (list(as_read(data)), list(as_read(data, "val"))) == (["a"], ["c"])
    assert list(as_read(read(tmp_path, val_split="test"), "val")) == ["b"]
    with pytest.raises(DataError, match=r"options.train_split.*has val, trainval, test"):
        read(tmp_path, train_split="train")


def test_voc_years_side_by_side(tmp_path):
    write_set(tmp_path / "VOC2007", "voc")
    write_set(tmp_path / "VOC2012", "voc", OTHERS)
    write(tmp_path / "VOC2007/ImageSets/Main/train.txt", "a\nb\nc\n")
    write(tmp_path / "VOC2012/ImageSets/Main/val.txt", "a\nz\n")
    data = read(tmp_path)
    assert (as_read(data), as_read(data, "val")) == (stated(SCENES), stated(OTHERS))
    assert data.val.image_id(0) == "a"


def test_frames_of_one_name_in_many_clips(tmp_path):
    for clip, scene in enumerate([SCENES[0], OTHERS[0]] * 2):
        scene.save(tmp_path / f"Data/VID/clip {clip}")
        write(tmp_path / f"Annotations/VID/clip {clip}/a.xml", voc_text(scene))
    (tmp_path / "Data/VID/clip 3/a.png").unlink()
    part = read(tmp_path).train
    assert [len(part.objects(index)) for index in range(len(part))] == [2, 1, 2]
    assert part.image_id(1) == "Data/VID/clip 1/a.png"


def test_voc_quirks(tmp_path):
    write_set(tmp_path, "voc")
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1"
    text = voc_text(SCENES[0]).replace("<difficult>0", part, 1).replace(">10<", "> 10,0 <")
    text = text.replace("<filename>a.png", "<path>D:\\R&D\\b.png</path><filename>b.png")
    write(tmp_path / "Annotations/a.xml", text)
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES)
    assert counts(data) == {"empty_image": 1, "foreign_path": 1, "stale_name": 1, "difficult": 1}


def test_coco_ids_of_every_kind(tmp_path):
    write_set(tmp_path, "coco")
    content = coco_content(SCENES)
    content["categories"] = [
        {"id": 90, "name": "dog", "supercategory": "pets"},
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 3, "name": "cat", "supercategory": "pets"},
    ]
    for image, own in zip(content["images"], ["frame-a", 0, "007"], strict=True):
        image.update(id=own, file_name=f"C:\\Users\\li\\pets\\{image['file_name']}")
    for row, box in enumerate(content["annotations"]):
        image_id = {1: "frame-a", 2: "0"}[box["image_id"]]
        box.update(id=row, image_id=image_id, category_id={1: 3.0, 2: "90"}[box["category_id"]])
    del content["annotations"][2]["bbox"]
    content["annotations"][2]["segmentation"] = [[20, 20, 30, 22, 25, 25], [60, 30, 50, 28, 55, 29]]
    content["annotations"].append({"image_id": 5, "category_id": 3, "bbox": [1, 1, 2, 2]})
    write(tmp_path / "annotations/instances_.json", json.dumps(content))
    write(tmp_path / "annotations/captions_.json", json.dumps(coco_content(OTHERS)))
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES)
    assert (data.classes, data.category_ids) == (CLASSES, [3, 90])
    assert [data.train.image_id(index) for index in range(3)] == ["frame-a", 0, "007"]
    assert {"zero_id", "unused_category", "foreign_path", "orphan_box"} <= counts(data).keys()


def test_coco_files_that_number_classes_differently(tmp_path):
    write_set(tmp_path, "coco", split="train")
    write_set(tmp_path, "coco", OTHERS, classes=CLASSES[::-1], split="val")
    files = [tmp_path / f"annotations/instances_{split}.json" for split in ("train", "val")]
    for data in (read(tmp_path), DetectionData(*files)):
        assert as_read(data, "val") == stated(OTHERS, CLASSES[::-1])
        assert (data.classes, data.category_ids) == (CLASSES, [2, 1])


@pytest.mark.parametrize(
    "entries",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /home/li/sets/pets\ntrain: [train/images]\nval: valid",
        "train: D:\\pets\\train\\images\nval: lists/held.txt",
    ],
)
def test_yolo_manifest_paths(tmp_path, entries):
    for split, scenes in (("train", SCENES), ("valid", OTHERS)):
        write_set(tmp_path / split, "yolo", scenes)
    write(tmp_path / "lists/held.txt", "/content/pets/valid/images/a.png\n./valid/images/z.png\n")
    manifest = write(tmp_path / "data.yaml", f"{entries}\nnames:\n  1: 010\n  0: no\n")
    for data in (read(tmp_path), read(manifest)):
        assert as_read(data) == stated(SCENES, ["no", "010"])
        assert as_read(data, "val") == stated(OTHERS, ["no", "010"])


def test_yolo_manifest_that_lies_elsewhere(tmp_path):
    write_set(tmp_path / "sets/pets", "yolo", split="train")
    text = "path: ../sets/pets\ntrain: images/train\nnames: [x, y]"
    assert as_read(read(write(tmp_path / "cfg/pets.yaml", text))) == stated(SCENES, "xy")


def test_yolo_rows_and_names(tmp_path):
    write_set(tmp_path, "yolo")
    (tmp_path / "classes.txt").unlink()
    (tmp_path / "labels/c.txt").unlink()
    write(tmp_path / "labels/a.txt", yolo_text(SCENES[0]).replace(".", ",").replace("\n", " 0,9\n"))
    write(tmp_path / "labels/b.txt", "1.0\t0.25 0.5 0.75 0.6 0.5 0.75")
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES, "01")
    assert counts(data) == {"assumed_empty": 1, "empty_image": 1, "polygon": 1, "scored_row": 2}
    assert as_read(read(tmp_path, classes=CLASSES)) == stated(SCENES)
    assert list(as_read(read(tmp_path, unlabelled="skip"))) == ["a", "b"]


def test_yolo_keypoints_are_not_a_polygon(tmp_path):
    write_set(tmp_path, "yolo", SCENES[1:2])
    write(tmp_path / "labels/b.txt", yolo_text(SCENES[1]).strip() + " 0.3 0.6 2 0.4 0.6 2")
    with pytest.raises(DataError, match="kpt_shape"):
        read(tmp_path)
    write(tmp_path / "data.yaml", "names: [cat, dog]\nkpt_shape: [2, 3]")
    assert as_read(read(tmp_path)) == stated(SCENES[1:2])


def test_labelme_shapes(tmp_path):
    scene = Scene("a")
    scene.save(tmp_path / "pictures")
    content = {**labelme_content(scene), "imagePath": "..\\pictures\\a.png"}
    content["shapes"] = [
        {"label": "cat", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "dog", "group_id": 1, "points": [[40, 5], [50, 5], [45, 9]]},
        {"label": "dog", "group_id": 1, "points": [[60, 30], [70, 35], [65, 20]]},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
    ]
    write(tmp_path / "json/a.json", json.dumps(content))
    data = read(tmp_path)
    assert as_read(data) == {"a": [("cat", 15, 15, 25, 25), ("dog", 40, 5, 70, 35)]}
    assert counts(data) == {"not_a_region": 1, "polygon": 3}


def test_classes_choose_and_order(tmp_path):
    data = read(write_set(tmp_path, "voc"), classes=["fox", "dog"])
    assert data.classes == ["fox", "dog"]
    assert data.train.labels.tolist() == [1, 1]
    assert counts(data) == {"other_class": 1, "unused_class": 1, "empty_image": 1}


def test_a_second_scan_opens_nothing_until_a_label_changes(tmp_path, monkeypatch):
    first = as_read(read(write_set(tmp_path, "yolo")))
    with monkeypatch.context() as patch:
        patch.setattr(scan, "read_labels", None)
        assert as_read(read(tmp_path)) == first
    write(tmp_path / "labels/a.txt", "")
    assert as_read(read(tmp_path)) == {**first, "a": []}


@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_labels_are_read_or_refused_but_never_crash(tmp_path, kind):
    write_set(tmp_path, kind)
    if kind == "yolo":
        write(tmp_path / "data.yaml", "train: images\nnames: [cat, dog]\n")
    originals = {
        path: path.read_text() for path in [*label_files(tmp_path), *tmp_path.glob("*.yaml")]
    }
    chance = random.Random(0)
    pieces = [
        "null",
        "[]",
        "{}",
        '""',
        "-1",
        "1e999",
        "NaN",
        "true",
        "0",
        "[[1]]",
        "x",
        "",
        "9" * 30,
    ]
    outcomes = set()
    for _ in range(120):
        path = chance.choice([path for path, text in originals.items() if text])
        spots = list(re.finditer(r'"[^"]*"|[\w.]+|\[[^\[\]]*\]', originals[path]))
        start, end = chance.choice(spots).span()
        write(path, originals[path][:start] + chance.choice(pieces) + originals[path][end:])
        try:
            part = read(tmp_path).train
            assert ((part.boxes[:, :2] >= 0) & (part.boxes[:, :2] < part.boxes[:, 2:])).all()
            assert (part.boxes[:, 2:] <= (80, 40)).all()
            outcomes.add("read")
        except DataError as error:
            assert str(tmp_path) in str(error)
        write(path, originals[path])
    assert "read" in outcomes
