"""The rules that both tasks share: splits, matching, choosing a format, and what is not ready."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import writers
from awkward_folders import _box, _mask, _photo, _save, _voc, _write, _yolo_row
from PIL import Image
from reading import Boxes, Masks, advice, refusal, sizes

from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector
from robusttrain.vision import DetectionData, SegmentationData

both_tasks = pytest.mark.parametrize("task", [Boxes, Masks])


def labelled(task, root, home, numbers, name="{}"):
    """Each task gets its own usual layout: YOLO's boxes, or mask images."""
    for number in numbers:
        stem = name.format(number)
        _save(_photo(number), root / home / f"{stem}.jpg")
        if task is Boxes:
            _write(root / home / f"{stem}.txt", _yolo_row(number))
        else:
            _save(_mask(number), root / home / f"{stem}.png")
    return root


@both_tasks
@pytest.mark.parametrize(
    "homes",
    ["TrainImages ValImages", "train minival", "trainval test", "训练数据 验证数据", "a eval"],
)
def test_the_same_words_name_splits(tmp_path, task, homes):
    train, val = homes.split()
    found = task(labelled(task, labelled(task, tmp_path, train, range(4)), val, range(4, 7)))
    assert [{Path(x).parent.name for x in part} for part in found.splits.values()] == [
        {train},
        {val},
    ]


@both_tasks
def test_images_that_are_in_no_split(tmp_path, task):
    labelled(task, labelled(task, tmp_path, "train", range(2)), "all", range(2, 10))
    assert sizes(found := task(tmp_path)) == (8, 2)
    assert sum(sizes(task(tmp_path, **advice(found.findings["loose_images"].message)[0]))) == 2
    # Now they are the originals, beside the copies that a script has divided.
    labelled(task, labelled(task, tmp_path, "train", range(2, 8)), "val", [8, 9])
    assert sizes(found := task(tmp_path)) == (8, 2)
    assert found.findings["no_split" if task is Boxes else "unlisted"].count == 8


@both_tasks
def test_an_image_in_both_lists_is_not_trained_on(tmp_path, task):
    labelled(task, tmp_path, "all", range(4))
    _write(tmp_path / "train.txt", "0\n1\n2\n")
    _write(tmp_path / "val.txt", "2\n3\n")
    found = task(tmp_path)
    assert (sizes(found), found.findings["listed_twice"].count) == ((2, 2), 1)


@both_tasks
def test_folds_need_a_choice(tmp_path, task):
    labelled(task, tmp_path, "all", range(4))
    for fold, (train, val) in enumerate([("0\n1\n2", "3"), ("1\n2\n3", "0")]):
        _write(tmp_path / f"fold{fold}/train.txt", train)
        _write(tmp_path / f"fold{fold}/val.txt", val)
    held = [task(tmp_path, **choice).splits["val"] for choice in advice(refusal(task, tmp_path))]
    assert sorted(held) == [["all/0.jpg"], ["all/3.jpg"]]


@both_tasks
def test_copies_across_the_datas_own_splits_are_reported(tmp_path, task):
    labelled(task, tmp_path, "train", range(3), "a_jpg.rf.0{}")
    labelled(
        task, labelled(task, tmp_path, "valid", [3], "a_jpg.rf.0{}"), "valid", [4], "b_jpg.rf.{}"
    )
    assert task(tmp_path).findings["copies_in_both_splits"].count == 1


def test_an_xmls_file_name_wins_unless_the_files_were_renamed(tmp_path):
    def write(stated):
        for number in range(6):
            _save(_photo(number), tmp_path / f"{number}.jpg")
            _write(tmp_path / f"{number}.xml", _voc(f"{stated(number)}.jpg", number, ["cat"]))

    def first_box(**options):
        return Boxes(tmp_path, **options).objects["1.jpg"][0][1]

    for stale in (lambda number: f"IMG_{number}", lambda number: 3):
        write(stale)
        assert first_box() == _box(1)
    write(lambda number: (number + 1) % 6)
    assert [first_box(**x) for x in advice(refusal(Boxes, tmp_path))] == [_box(0), _box(1)]
    _save(_photo(1).resize((100, 70)), tmp_path / "1.jpg")  # now the stated sizes show the truth
    _write(
        tmp_path / "0.xml",
        _voc("1.jpg", 0, ["cat"]).replace(">96<", ">100<").replace(">64<", ">70<"),
    )
    assert first_box() == _box(0)
    assert advice(Boxes(tmp_path).findings["stated_name"].message) == [{"match_by": "name"}]


def test_a_stray_file_or_a_copy_in_another_format_decides_nothing(tmp_path):
    scenes = [x for seed in range(3) for x in writers.random_scenes(random.Random(seed))]
    for number, scene in enumerate(scenes):
        scene.name = str(number)
    root = writers.write(tmp_path, scenes, writers.cvat(scenes) | writers.voc(scenes[:1]))
    assert len(Boxes(root).objects) == 15
    assert advice(Boxes(root).findings["unused_labels"].message) == [{"format": "voc"}]
    writers.write(root, [], writers.via(scenes))
    assert advice(refusal(Boxes, root))[:2] == [{"format": "via"}, {"format": "cvat"}]
    writers.write(root, [], writers.voc(scenes))
    assert "VOC XML" in Boxes(root).data.notes[0]


def test_boxes_alone_make_masks_only_when_asked(tmp_path):
    (choice,) = advice(refusal(Masks, labelled(Boxes, tmp_path, "all", range(3))))
    found = Masks(tmp_path, **choice, classes=["sea", "boat"][1:])
    assert found.classes == ["background", "boat"]
    assert [mask.sum() for mask in found.masks.values()] == [16 * 24] * 3
    assert found.findings["box_as_mask"].count == 3


@both_tasks
def test_a_label_file_that_cannot_be_used_is_named(tmp_path, task):
    _save(_photo(0), tmp_path / "images/0.jpg")
    _write(tmp_path / "README.txt", "Boats")
    _write(tmp_path / "export/tasks.json", [{"data": {"image": "0.jpg"}, "result": []}])
    assert "export/tasks.json" in refusal(task, tmp_path)


def test_a_pointer_in_place_of_the_validation_labels_is_not_passed_over(tmp_path):
    scenes = writers.random_scenes(random.Random(0))
    files = {"train.json": writers.coco(scenes)["annotations.json"]}
    files["val.json"] = "version https://git-lfs.github.com/spec/v1\n"
    assert "val.json: is a Git LFS" in refusal(Boxes, writers.write(tmp_path, scenes, files))


def test_two_annotators_are_not_two_classes(tmp_path):
    for number in range(4):
        _save(_photo(number), tmp_path / f"images/{number}.jpg")
        _save(_mask(number), tmp_path / f"masks/first/{number}.png")
        _save(_mask(number + 1), tmp_path / f"masks/second/{number}.png")
    readings = [Masks(tmp_path, **choice).classes for choice in advice(refusal(Masks, tmp_path))]
    assert readings == [["0", "255"], ["0", "255"], ["background", "first", "second"]]


def test_masks_with_more_objects_than_there_can_be_classes_are_joined(tmp_path):
    for number in range(3):
        mask = np.zeros((64, 96), np.uint16)
        mask[:40, : 60 + 2 * number] = (
            np.arange(1, 601 + 20 * number).reshape(20, -1).repeat(2, 0).repeat(2, 1)
        )
        _save(_photo(number), tmp_path / f"images/{number}.jpg")
        _save(Image.fromarray(mask), tmp_path / f"masks/{number}.png")
    found = Masks(tmp_path)
    assert (found.classes, found.masks["images/2.jpg"].sum()) == (["background", "object"], 40 * 64)


@both_tasks
def test_many_photographs_of_one_name_are_not_copies(tmp_path, task):
    labelled(task, labelled(task, tmp_path, ".", range(38), "image_jpg.rf.{}"), ".", [38, 39])
    assert sizes(task(tmp_path)) == (32, 8)


def test_a_preview_does_not_replace_a_converted_photograph(tmp_path):
    for number in range(3):
        _save(_photo(number), tmp_path / f"data/{number}.png")
        _save(_photo(number), tmp_path / f"preview/{number}.jpg")
        _write(tmp_path / f"data/{number}.xml", _voc(f"{number}.jpg", number, ["cat"]))
    assert sorted(Boxes(tmp_path).objects) == [f"data/{number}.png" for number in range(3)]


def test_two_subsets_may_have_images_of_one_name(tmp_path):
    box = '<box label="{0}" xtl="1" ytl="2" xbr="30" ybr="40"/>'
    image = f'<image name="0.jpg" subset="{{0}}">{box}</image>'.format
    _write(
        tmp_path / "annotations.xml",
        f"<annotations>{image('Train')}{image('Validation')}</annotations>",
    )
    for seed, subset in enumerate(["Train", "Validation"]):
        _save(_photo(seed), tmp_path / f"images/{subset}/0.jpg")
    found = Boxes(tmp_path)
    assert found.splits == {"train": ["images/Train/0.jpg"], "val": ["images/Validation/0.jpg"]}
    assert found.objects["images/Train/0.jpg"] == [("Train", (1, 2, 30, 40))]


def test_a_field_of_view_is_noticed_whatever_the_names_end_in(tmp_path):
    for name in (f"{number}_{group}" for number in range(3) for group in ("h", "dr", "g")):
        _save(_photo(len(name)), tmp_path / f"images/{name}.jpg")
        _save(_mask(0), tmp_path / f"manual1/{name}.tif")
        _save(_mask(0, (0,), ground=255), tmp_path / f"mask/{name}_mask.tif")
    assert {"masks": "manual1"} in advice(refusal(Masks, tmp_path))


def test_stray_masks_in_subfolders_make_no_classes(tmp_path):
    for number in range(6):
        _save(_photo(number), tmp_path / f"images/{number}.jpg")
        _save(_mask(number), tmp_path / f"masks/{number}.png")
    _save(_mask(1), tmp_path / "masks/old/1.png")
    _save(_mask(1, (0, 255)), tmp_path / "masks/todo/1.png")
    assert (Masks(tmp_path).classes, sum(sizes(Masks(tmp_path)))) == (["0", "255"], 6)


def test_a_label_map_renames_and_keeps_the_rest(tmp_path):
    scenes = writers.random_scenes(random.Random(0))
    root, joined = writers.write(tmp_path, scenes, writers.coco(scenes)), {"船": "boat"}
    assert Boxes(root, label_map=joined).classes == ["R&D", "boat", "sea lion"]
    assert Masks(root, label_map=joined).classes == ["background", "R&D", "boat", "sea lion"]
    assert all("sea lion" in refusal(task, root, label_map={"x": "y"}) for task in (Boxes, Masks))


def test_a_table_whose_meaning_is_open_is_refused(tmp_path):
    _save(_photo(0), tmp_path / "0.jpg")
    _write(tmp_path / "boxes.csv", "what,a,b,c,d,e\n0.jpg,10,30,20,50,boat")
    assert "boxes.csv" in refusal(Boxes, tmp_path)
    _write(tmp_path / "boxes.csv", "image,x,y,w,h\n0.jpg,0.5,0.5,0.25,0.25")
    readings = [
        Boxes(tmp_path, **x).objects["0.jpg"][0][1] for x in advice(refusal(Boxes, tmp_path))
    ]
    assert readings == [(36, 24, 60, 40), (48, 32, 72, 48)]


def test_holes_overlaps_and_a_choice_of_classes(tmp_path):
    def square(low, high):
        return [[low, low], [high, low], [high, high], [low, high]]

    points = {"exterior": square(10, 50), "interior": [square(20, 30), square(35, 40)]}
    objects = [{"classTitle": "lake", "geometryType": "polygon", "points": points}]
    _save(_photo(0), tmp_path / "holes/img/0.jpg")
    _write(
        tmp_path / "holes/ann/0.jpg.json", {"size": {"width": 96, "height": 64}, "objects": objects}
    )
    assert Masks(tmp_path / "holes").masks["img/0.jpg"].sum() == 1600 - 100 - 25

    _save(_photo(0), tmp_path / "nested/0.jpg")
    rows = [
        f"{n} " + " ".join(f"{x / 96} {y / 64}" for x, y in square(*s))
        for n, s in enumerate([(20, 30), (10, 50)])
    ]
    _write(tmp_path / "nested/0.txt", "\n".join(rows))
    _write(tmp_path / "nested/classes.txt", "boat\nlake")
    assert np.bincount(Masks(tmp_path / "nested").masks["0.jpg"].ravel())[1:].tolist() == [
        100,
        1500,
    ]
    lakes = Masks(tmp_path / "nested", classes=["lake"]).masks["0.jpg"]
    assert np.bincount(lakes.ravel()).tolist() == [96 * 64 - 1500, 1500]


SPOILT = {
    "black": lambda number: Image.fromarray(np.array(_photo(number)) // 32),
    "masks": lambda number: _mask(number, (255, 128)),
}


@both_tasks
@pytest.mark.parametrize("fault", SPOILT)
@pytest.mark.parametrize("count", [1, 4])
def test_a_set_of_mostly_spoilt_images_is_not_ready(tmp_path, task, fault, count):
    for number in range(6):
        _save(
            (SPOILT[fault] if number < count else _photo)(number), tmp_path / f"images/{number}.png"
        )
        if task is Boxes:
            _write(tmp_path / f"labels/{number}.txt", _yolo_row(number))
        else:
            _save(_mask(number), tmp_path / f"labels/{number}.png")
    found = task(tmp_path).findings
    assert found["black_image" if fault == "black" else "mask_as_image"].count == count
    assert ("not_ready" in found) == (count > 3)


def test_stars_scanned_pages_and_flat_drawings_raise_no_alarm(tmp_path):
    stars, page = np.zeros((2, 256, 256), np.uint8)
    stars[::50, ::50] = 255
    page[:] = np.where(np.random.default_rng(0).random((256, 256)) < 0.1, 0, 255)
    drawing = _mask(0, ["red", "yellow"], "RGB", "navy")
    for name, image in {
        "a.jpg": Image.fromarray(stars),
        "b.png": Image.fromarray(page),
        "c.png": drawing,
    }.items():
        _save(image, tmp_path / name)
        _write(tmp_path / f"{name[0]}.txt", _yolo_row(0))
    assert Boxes(tmp_path).findings == {}


@pytest.mark.parametrize("row", ["0 0.5 0.5 0 0", "0 0.95 0.95 0.5 0.5", None])
def test_a_mend_of_most_of_the_set_is_not_ready(tmp_path, row):
    labelled(Boxes, tmp_path, ".", range(6))
    for number in range(4):
        (tmp_path / f"{number}.txt").unlink()
        if row:
            _write(tmp_path / f"{number}.txt", row)
    message = Boxes(tmp_path).findings["not_ready"].message
    assert "4 of the 6" in message
    for choice in advice(message):
        assert "not_ready" not in Boxes(tmp_path, **choice).findings


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("images/0.jpg,10,20,30,50,boat\nimages/1.jpg,,,,,", {}),
        ('image_id,width,height,bbox,label\n0,96,64,"[10.0, 20, 20, 30]",boat', {}),
        ("Image Name\tx_center\ty_center\tw\th\tCategory\n0.jpg\t20\t35\t20\t30\tboat", {}),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nboat,10,20,20,30,0.jpg", {}),
        (
            "ImageID,LabelName,XMin,XMax,YMin,YMax\n"
            f"0,boat,{10 / 96},{30 / 96},{20 / 64},{50 / 64}",
            {},
        ),
        ("file,x1,y1,x2,y2,species\n0.jpg,10,20,30,50,boat", {"class_field": "Species"}),
    ],
    ids=range(6),
)
def test_tables_as_tools_write_them(tmp_path, text, options):
    for number in range(2):
        _save(_photo(number), tmp_path / f"images/{number}.jpg")
    _write(tmp_path / "boxes.csv", text)
    assert Boxes(tmp_path, **options).objects["images/0.jpg"] == [("boat", (10, 20, 30, 50))]
    assert ("no_class_column" in Boxes(tmp_path).findings) == bool(options)


@pytest.mark.parametrize(
    "text",
    [
        '<annotations><image name="0.jpg"><box label="boat" xtl="20" ytl="26" xbr="70" ybr="36" '
        'rotation="90"/></image></annotations>',
        '<annotations><image name="0.jpg"><ellipse label="boat" cx="45" cy="31" rx="25" ry="5" '
        'rotation="270"/></image></annotations>',
        "<annotation><object><name>boat</name><robndbox><cx>45</cx><cy>31</cy><w>50</w><h>10</h>"
        "<angle>1.5707963</angle></robndbox></object></annotation>",
        "<annotation><object><name>boat</name><bndbox><xmin>20</xmin><ymin>26</ymin><xmax>70</xmax>"
        "<ymax>36</ymax></bndbox><attributes><attribute><name>rotation</name><value>90.0</value>"
        "</attribute></attributes></object></annotation>",
    ],
    ids=range(4),
)
def test_a_stated_rotation_is_applied(tmp_path, text):
    _save(_photo(0), tmp_path / "0.jpg")
    _write(tmp_path / "0.xml", text)
    assert Boxes(tmp_path).objects == {"0.jpg": [("boat", (40, 6, 50, 56))]}


def test_a_vias_class_attribute_may_need_a_choice(tmp_path):
    _save(_photo(0), tmp_path / "0.jpg")
    shape = {"name": "rect", "x": 1, "y": 2, "width": 3, "height": 4}
    region = {"shape_attributes": shape, "region_attributes": {"kind": "boat", "state": "new"}}
    _write(
        tmp_path / "via.json", json.dumps({"0": {"filename": "0.jpg", "regions": {"0": region}}})
    )
    assert [Boxes(tmp_path, **x).classes for x in advice(refusal(Boxes, tmp_path))] == [
        ["boat"],
        ["new"],
    ]


def test_a_trainers_own_option_may_have_a_data_options_name(tmp_path):
    @dataclass
    class Counting(Detector.Options):
        bands: int = 4
        images: int = 4

    @dataclass
    class Own:
        data: str
        format: str = "png"

    labelled(Boxes, tmp_path / "boxes", ".", range(3))
    assert DetectionData.from_options(Counting(str(tmp_path / "boxes"))).bands is None
    assert DetectionData.from_options(
        Detector.Options(str(tmp_path / "boxes"), bands=[2])
    ).bands == [2]
    shutil.rmtree(tmp_path / "boxes")
    assert SegmentationData(Own(str(labelled(Masks, tmp_path, ".", range(3))))).classes == [
        "0",
        "255",
    ]
    assert DeepLab.Options("a", None, "images", "masks").masks == "masks"


def test_a_validation_folder_numbers_its_classes_as_training_does(tmp_path):
    labelled(Boxes, labelled(Boxes, tmp_path, "train", range(2)), "valid", [2])
    _write(tmp_path / "data.yaml", "train: train\nnames: [cat, dog]")
    found = Boxes(tmp_path, val_data=tmp_path / "valid", classes=["dog", "cat"])
    assert {objects[0][0] for objects in found.objects.values()} == {"cat"}
    _save(_photo(5), tmp_path / "voc/5.jpg")
    _write(tmp_path / "voc/5.xml", _voc("5.jpg", 5, ["cat"]))
    assert "options.classes" in refusal(Boxes, tmp_path / "voc", val_data=tmp_path / "valid")


def test_an_edit_to_a_manifest_outside_the_folder_is_seen(tmp_path):
    labelled(Boxes, tmp_path / "set", "train", range(2))
    for name in ("cat", "lynx"):
        _write(tmp_path / "config/d.yaml", f"path: ../set\ntrain: train\nnames: [{name}]")
        assert DetectionData(tmp_path / "config/d.yaml").classes == [name]


@both_tasks
def test_polygons_that_are_mostly_cut_off_are_not_ready(tmp_path, task):
    for number in range(3):
        _save(_photo(number), tmp_path / f"{number}.jpg")
        _write(tmp_path / f"{number}.txt", "0 0.5 0.5 1.6 0.5 1.6 1.6 0.5 1.6")
    assert "3 of the 3" in task(tmp_path).findings["not_ready"].message


@both_tasks
def test_unlisted_images_are_counted_whatever_their_folder_is_called(tmp_path, task):
    labelled(task, tmp_path, "train_val", range(5))
    _write(tmp_path / "train_val/train.txt", "0\n1")
    _write(tmp_path / "train_val/val.txt", "2")
    assert task(tmp_path).findings["no_split" if task is Boxes else "unlisted"].count == 2


def test_masks_beside_yolo_labels_are_no_backgrounds(tmp_path):
    for number in range(3):
        _save(_mask(number), labelled(Boxes, tmp_path, ".", [number]) / f"{number}_mask.png")
    assert sorted(Boxes(tmp_path).objects) == ["0.jpg", "1.jpg", "2.jpg"]


def test_classes_are_chosen_after_the_label_map_and_a_typo_is_reported(tmp_path):
    scenes = writers.random_scenes(random.Random(0))
    root = writers.write(tmp_path, scenes, writers.coco(scenes))
    for task in (Boxes, Masks):
        found = task(root, label_map={"boat": "ship", "Sea lion": "seal"}, classes=["ship"])
        assert [name for name in found.classes if name != "background"] == ["ship"]
        assert "Sea lion" in found.findings["unused_name"].message
