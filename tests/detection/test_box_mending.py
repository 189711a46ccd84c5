"""Bad labels are repaired and counted. Ambiguous ones are refused, naming the option to set."""

import json

import numpy as np
import pytest
from box_sets import (
    COLORS,
    SCENES,
    Scene,
    as_read,
    coco_content,
    counts,
    stated,
    voc_text,
    write,
    write_set,
    yolo_text,
)
from PIL import Image

from robusttrain.errors import DataError
from robusttrain.vision import DetectionData
from robusttrain.vision.datasets.images import read_image

# What a camera does to the upright scene before it stores it under each EXIF tag.
STORING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def read(root, **settings):
    return DetectionData(root, val_fraction=0, **settings)


def box_of_color(picture, color):
    rows, columns = np.nonzero((np.asarray(picture) == color).all(2))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def write_turned(root, name, orientation, labelled):
    scene = Scene(name, SCENES[0].boxes)
    stored = scene.picture().transpose(STORING[orientation])
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(root / f"{name}.png", exif=exif)
    if labelled == "stored":
        scene = Scene(name, [(c, *box_of_color(stored, COLORS[c])) for c in (0, 1)], stored.size)
    write(root / f"{name}.xml", voc_text(scene))
    return scene


def test_bad_boxes(tmp_path):
    Scene("a").save(tmp_path)
    boxes = [(5, 5, 5, 9), (30, 20, 10, 5), (-4, 10, 90, 30), (85, 5, 95, 9), ("nan", 1, 5, 5)]
    write(tmp_path / "a.xml", voc_text(Scene("a", [(0, *box) for box in boxes])))
    data = read(tmp_path)
    assert as_read(data) == {"a": [("cat", 10, 5, 30, 20), ("cat", 0, 10, 80, 30)]}
    kinds = "empty_box", "inverted_box", "clipped_box", "outside_box", "invalid_box"
    assert counts(data) == dict.fromkeys([*kinds, "not_ready"], 1)


def test_broken_files_cost_only_their_own_image(tmp_path):
    scenes = [*SCENES, *(Scene(name, SCENES[1].boxes) for name in "def")]
    write_set(tmp_path, "yolo", scenes)
    write(tmp_path / "labels/d.txt", yolo_text(SCENES[0]) + "1 0.5 0.5\n")
    cut = tmp_path / "images/e.png"
    cut.write_bytes(cut.read_bytes()[:300])
    (tmp_path / "images/f.png").unlink()
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES)
    places = {finding.kind: finding.files[0] for finding in data.findings}
    assert places["unreadable_labels"].startswith("labels/d.txt:3")
    assert places["unreadable"].startswith("images/e.png")
    assert places["missing_image"].startswith("labels/f.txt")


@pytest.mark.parametrize("orientation", STORING)
@pytest.mark.parametrize("labelled", ["upright", "stored"])
def test_boxes_line_up_with_exif_rotated_images(tmp_path, orientation, labelled):
    write_turned(tmp_path, "a", orientation, labelled)
    must_be_told = labelled == "stored" and orientation < 5
    data = read(tmp_path, exif_boxes="stored" if must_be_told else "auto")
    picture = read_image(data.train.files[0])
    assert data.train.boxes.tolist() == [list(box_of_color(picture, color)) for color in COLORS]
    assert as_read(data) == stated(SCENES[:1])


def test_an_upside_down_image_follows_the_rest_of_the_set(tmp_path):
    write_turned(tmp_path, "a", 3, "stored")
    assert "options.exif_boxes=stored" in read(tmp_path).findings[0].message
    write_turned(tmp_path, "b", 6, "stored")
    assert as_read(read(tmp_path))["a"] == stated(SCENES)["a"]
    write_turned(tmp_path, "c", 8, "upright")
    with pytest.raises(DataError, match=r"a\.png.*options.exif_boxes"):
        read(tmp_path)


@pytest.mark.parametrize("declared", [(0, 0), (999, 777), (160, 80), (20, 10)])
def test_a_wrong_size_tag_leaves_the_boxes(tmp_path, declared):
    SCENES[0].save(tmp_path)
    write(tmp_path / "a.xml", voc_text(Scene("a", SCENES[0].boxes, declared)))
    data = read(tmp_path)
    assert as_read(data) == stated(SCENES[:1])
    assert counts(data) == {"size_mismatch": 1}


@pytest.mark.parametrize("factor", [4, 0.5])
def test_images_resized_after_labelling(tmp_path, factor):
    scenes = [Scene(str(index), SCENES[0].boxes) for index in range(10)]
    for scene in scenes:
        scene.save(tmp_path)
        boxes = [(c, *(value * factor for value in box)) for c, *box in scene.boxes]
        write(
            tmp_path / f"{scene.name}.xml",
            voc_text(Scene(scene.name, boxes, (80 * factor, 40 * factor))),
        )
    if factor < 1:
        with pytest.raises(DataError, match=r"0\.xml.*options.declared_size=rescale"):
            read(tmp_path)
    data = read(tmp_path, declared_size="rescale" if factor < 1 else "auto")
    assert as_read(data) == stated(scenes)
    assert counts(data) == {"rescaled": 10} | ({} if factor < 1 else {"not_ready": 1})


def test_two_formats_need_a_choice(tmp_path):
    write_set(tmp_path, "voc")
    write(tmp_path / "labels/a.txt", yolo_text(SCENES[1]))
    with pytest.raises(DataError, match=r"Annotations/a\.xml.*labels/a\.txt.*options.format=voc"):
        read(tmp_path)
    assert as_read(read(tmp_path, format="voc")) == stated(SCENES)


@pytest.mark.parametrize(
    ("kind", "file", "text", "expected"),
    [
        ("yolo", "labels/a.txt", "2 0.5 0.5 0.1 0.1", r"a\.txt: has class 2, but classes\.txt"),
        ("yolo", "data.yaml", "names: [cat, dog\ntrain: x", r"data\.yaml:2: is not valid YAML"),
        ("yolo", "data.yaml", "names: [a, b]\ntrain: gone", r"data\.yaml: train is 'gone'"),
        ("coco", "annotations/instances_.json", '{"images": [\n{', r"_\.json:2: is not valid"),
        ("coco", "annotations/instances_.json", '{"images": ' + "[" * 10**5, "nests too deeply"),
        ("coco", "annotations/b.json", json.dumps(coco_content(SCENES)), "options.val_data"),
        ("voc", "Annotations2/a.xml", voc_text(SCENES[0]), "labelled by both"),
    ],
    ids=range(7),
)
def test_refusals_name_the_file(tmp_path, kind, file, text, expected):
    write(write_set(tmp_path, kind) / file, text)
    with pytest.raises(DataError, match=expected):
        read(tmp_path)


def test_coco_boxes_in_another_convention_are_refused(tmp_path):
    scenes = [Scene(str(index), SCENES[0].boxes) for index in range(10)]
    write_set(tmp_path, "coco", scenes)
    for fault, change in {
        "two corners": lambda x, y, w, h: [x, y, x + w, y + h],
        "fractions": lambda x, y, w, h: [x / 80, y / 40, w / 80, h / 40],
    }.items():
        content = coco_content(scenes)
        for box in content["annotations"]:
            box["bbox"] = change(*box["bbox"])
        write(tmp_path / "annotations/instances_.json", json.dumps(content))
        with pytest.raises(DataError, match=fault):
            read(tmp_path)


def test_xml_entities_are_not_expanded(tmp_path):
    SCENES[0].save(tmp_path)
    write(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>')
    with pytest.raises(DataError, match="entities"):
        read(tmp_path)
