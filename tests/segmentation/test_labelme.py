"""labelme's JSON files become masks."""

import base64
import io
import json

import numpy as np
import pytest
from mask_sets import assert_clean, findings, loaded, names_in, read, save, scene, write_set
from PIL import Image

from robusttrain import DataError


def png_text(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def shapes_of(mask):
    shapes = []
    for value, label in ((1, "cat"), (2, "狗")):
        rows, columns = np.nonzero(mask == value)
        x0, y0, x1, y1 = map(float, (columns.min(), rows.min(), columns.max(), rows.max()))
        polygon = {"points": [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]}
        rectangle = {"points": [[x1, y1], [x0, y0]], "shape_type": "rectangle"}
        shapes.append({"label": label, **(polygon if value == 1 else rectangle)})
    return shapes


def write(root, image="{}.png", labels="{}.json", encoding="utf-8", extra=(), **fields):
    for seed in range(6):
        pixels, mask = scene(seed)
        name = f"s{seed:02}"
        document = {
            "version": "5.4.1",
            "shapes": [*shapes_of(mask)[:: -1 if seed % 2 else 1], *(extra if seed == 0 else ())],
            "imagePath": f"..\\elsewhere\\{name}.png",
            "imageData": None if image else png_text(pixels),
            "imageHeight": 48,
            "imageWidth": 64,
            **fields,
        }
        if image:
            save(root / image.format(name), pixels)
        path = root / labels.format(name, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(json.dumps(document, ensure_ascii=False).encode(encoding))
    return root


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"encoding": "gbk"},
        {"encoding": "utf-16"},
        {"encoding": "utf-8-sig"},
        {"image": "images/{}.jpg", "labels": "jsons/{}.json"},
        {"labels": "renamed/{1}.json"},
        {"image": None},
        {"imageWidth": None, "imageHeight": None},
    ],
)
def test_labelme_files_give_the_drawn_masks(tmp_path, how):
    data = read(write(tmp_path, **how))
    assert data.classes == ["background", "cat", "狗"]
    assert_clean(data)


def test_options_order_join_and_ignore_labels(tmp_path):
    write(tmp_path)
    for names in (["狗", "cat"], ["_background_", "狗", "cat"], ["背景", "狗", "cat"]):
        assert_clean(read(tmp_path, classes=names), classes=(0, 2, 1))
    assert_clean(read(tmp_path, label_map={"cat": "pet", "狗": "pet"}), classes=(0, 1, 1))
    assert_clean(read(tmp_path, ignore_value="cat"), classes=(0, 255, 1))


def test_a_listed_class_that_was_never_drawn_is_not_taken_for_the_background(tmp_path):
    data = read(write(tmp_path), classes=["bird", "cat", "狗"])
    assert data.classes == ["background", "bird", "cat", "狗"]


def test_every_shape_type(tmp_path):
    extra = [
        {"label": "disc", "shape_type": "circle", "points": [[12, 36], [12, 44]]},
        {"label": "dot", "shape_type": "point", "points": [[56, 6]]},
        {"label": "wire", "shape_type": "line", "points": [[36, 0], [36, 20]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[60, 44], [90, 90]]},
        {"label": "Cat", "shape_type": "polygon", "points": [[1, 1], [2, 2]]},
        {
            "label": "brush",
            "shape_type": "mask",
            "points": [[30, 44], [32, 46]],
            "mask": png_text(np.eye(3, dtype=np.uint8)),
        },
    ]
    data = read(write(tmp_path, extra=extra))
    mask = loaded(data)[0][1]
    area = {name: int((mask == index).sum()) for index, name in enumerate(data.classes)}
    assert area["disc"] == pytest.approx(np.pi * 8.5**2, rel=0.06)
    assert area["dot"] == pytest.approx(np.pi * 5.5**2, rel=0.06)
    assert area["wire"] == pytest.approx(200, rel=0.06)
    assert np.argwhere(mask == data.classes.index("brush")).tolist() == [
        [44, 30],
        [45, 31],
        [46, 32],
    ]
    assert (mask == 255).sum() == 16
    assert names_in(findings(data)["empty_shape"]) == ["s00.json"]


@pytest.mark.parametrize(
    "shape",
    [
        {"label": "cat"},
        {"label": "cat", "points": [[1, 2, 3]]},
        {"label": "cat", "points": [[1e30, 0], [0, 0], [5, 5]]},
        {"label": "cat", "points": [[1, 1], [4, 4]], "shape_type": "cuboid"},
        {"label": " ", "points": [[1, 1], [4, 4], [1, 4]]},
        {"label": "cat", "points": [[1, 1], [4, 4]], "shape_type": "mask", "mask": "AAAA"},
        None,
    ],
)
def test_a_file_with_a_broken_shape_is_left_out_and_named(tmp_path, shape):
    data = read(write(tmp_path, extra=[shape]))
    assert_clean(data, range(1, 6))
    assert names_in(findings(data)["unreadable"]) == ["s00.json"]


def test_labels_that_differ_by_case_are_pointed_out(tmp_path):
    data = read(write(tmp_path, extra=[{"label": "Cat", "points": [[1, 40], [9, 40], [1, 47]]}]))
    assert "['Cat', 'cat']" in findings(data)["similar_labels"].message


def test_an_accent_stored_apart_from_its_letter_makes_no_second_class(tmp_path):
    corners = {"points": [[1, 40], [9, 46]], "shape_type": "rectangle"}
    extra = [{"label": label, **corners} for label in ("caf\u00e9", "cafe\u0301")]
    assert read(write(tmp_path, extra=extra)).classes == ["background", "caf\u00e9", "cat", "狗"]


def test_points_are_in_the_upright_frame(tmp_path):
    write(tmp_path, image="{}.jpg")
    exif = Image.Exif()
    for seed, orientation, turns in ((0, 6, 1), (1, 3, 2)):
        exif[0x0112] = orientation
        save(tmp_path / f"s{seed:02}.jpg", np.rot90(scene(seed)[0], turns), exif=exif)
    assert_clean(read(tmp_path))


def test_a_mix_of_json_and_mask_images_is_refused(tmp_path):
    write(tmp_path)
    write_set(tmp_path, "{}.png", "{}_mask.png", (7, 8))
    with pytest.raises(DataError, match=r"options\.masks='\*\.json'"):
        read(tmp_path)
    assert_clean(read(tmp_path, masks="*.json"))
