"""Tiny made-up folders, each like a public dataset or export that is easy to misread."""

import json
import struct

import numpy as np
from PIL import Image, ImageDraw

W, H = 96, 64


def _save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def _photo(seed):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 220, (6, 8, 3), dtype=np.uint8))
    smooth = np.array(coarse.resize((W, H), Image.BICUBIC)).astype(int)
    return Image.fromarray(np.clip(smooth + rng.integers(-9, 9, smooth.shape), 0, 255).astype("u1"))


def _box(seed, slot=0):
    left, top = 4 + 22 * slot + seed % 3, 8 + seed % 17
    return left, top, left + 16, top + 24


def _mask(seed, values=(255,), mode="L", ground=0):
    mask = Image.new(mode, (W, H), ground)
    for slot, value in enumerate(values):
        ImageDraw.Draw(mask).rectangle(_box(seed, slot), fill=value)
    return mask


def _outline(seed, slot=0):
    left, top, right, bottom = _box(seed, slot)
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _yolo_row(seed, label=0, slot=0):
    left, top, right, bottom = _box(seed, slot)
    return f"{label} {(left + right) / 2 / W} {(top + bottom) / 2 / H} {16 / W} {24 / H}\n"


def _voc(name, seed, labels):
    objects = "".join(
        f"<object><name>{label}</name><bndbox>"
        + "".join(
            f"<{k}>{v}</{k}>"
            for k, v in zip(("xmin", "ymin", "xmax", "ymax"), _box(seed, slot), strict=True)
        )
        + "</bndbox></object>"
        for slot, label in enumerate(labels)
    )
    size = f"<size><width>{W}</width><height>{H}</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"


def _tiff(path, values, rgb):
    """Uncompressed and interleaved. With rgb=False the bands are tagged as GDAL tags them."""
    height, width, bands = values.shape
    data = values.astype(values.dtype.newbyteorder("<")).tobytes()
    tags = {
        256: [width],
        257: [height],
        258: [values.itemsize * 8] * bands,
        259: [1],
        262: [2 if rgb else 1],
        273: [8],
        277: [bands],
        278: [height],
        279: [len(data)],
        284: [1],
        339: [3 if values.dtype.kind == "f" else 1] * bands,
    }
    if extra := bands - (3 if rgb else 1):
        tags[338] = [0] * extra
    tail, table = b"", b""
    for tag, numbers in sorted(tags.items()):
        kind, code = (4, "I") if tag in (273, 279) else (3, "H")
        packed = struct.pack(f"<{len(numbers)}{code}", *numbers)
        if len(packed) > 4:
            packed, tail = struct.pack("<I", 8 + len(data) + len(tail)), tail + packed
        table += struct.pack("<HHI", tag, kind, len(numbers)) + packed.ljust(4, b"\0")
    path.parent.mkdir(parents=True, exist_ok=True)
    head = b"II*\0" + struct.pack("<I", 8 + len(data) + len(tail))
    path.write_bytes(head + data + tail + struct.pack("<H", len(tags)) + table + b"\0" * 4)


def _coco(target, annotations, count=6, folder="images"):
    for i in range(count):
        _save(_photo(i), target / folder / f"{i}.jpg")
    images = [{"id": i + 1, "file_name": f"{i}.jpg", "width": W, "height": H} for i in range(count)]
    annotations = [
        {"id": n + 1, "category_id": 1, "iscrowd": 0, **a} for n, a in enumerate(annotations)
    ]
    content = {
        "images": images,
        "categories": [{"id": 1, "name": "boat"}],
        "annotations": annotations,
    }
    _write(target / "annotations/instances_default.json", content)


def det_xml_beside_trimaps(target):
    for i in range(6):
        _save(_photo(i), target / f"images/breed_{i}.jpg")
        _save(_mask(i, (1, 3), ground=2), target / f"annotations/trimaps/breed_{i}.png")
        _write(target / f"annotations/xmls/breed_{i}.xml", _voc(f"breed_{i}.jpg", i, ["cat"]))


def seg_rgb_11_bits_in_16(target):
    for i in range(6):
        _tiff(target / f"images/{i}.tif", np.array(_photo(i)).astype("u2") * 8 + 3, rgb=True)
        _save(_mask(i), target / f"masks/{i}.png")


def seg_field_of_view_as_label(target):
    disc = Image.new("L", (W, H))
    ImageDraw.Draw(disc).ellipse((5, 0, 90, 63), fill=255)
    for i in range(21, 29):
        _save(_photo(i), target / f"training/images/{i}_training.tif")
        _save(disc, target / f"training/mask/{i}_training_mask.gif")
        if i != 25:
            _save(_mask(i), target / f"training/1st_manual/{i}_manual1.gif")


def det_cvat_rotated_boxes(target):
    box = {
        "bbox": [20, 26, 50, 10],
        "area": 500,
        "attributes": {"occluded": False, "rotation": 90.0},
    }
    _coco(target, [{"image_id": i + 1, **box} for i in range(6)])


def det_cvat_brush_all_crowd(target):
    rle = {"counts": [20 * H, 10 * H, 66 * H], "size": [H, W]}
    mask = {"bbox": [20, 0, 10, H], "area": 10 * H, "iscrowd": 1, "segmentation": rle}
    _coco(target, [{"image_id": i + 1, **mask} for i in range(6)])


def seg_numbered_objects(target):
    for i in range(12):
        _save(_photo(i), target / f"PNGImages/walk{i:02}.png")
        _save(
            _mask(i, range(1, (1, 1, 2, 2, 3, 4)[i % 6] + 1)),
            target / f"PedMasks/walk{i:02}_mask.png",
        )


def seg_void_first_in_names(target):
    for i in range(6):
        _save(_photo(i), target / f"images/{i}.jpg")
        _save(_mask(i, (1, 2)), target / f"masks/{i}.png")
    _write(target / "classes.txt", "void\nroad\ncar\nbus\n")


def seg_tiff_stacks(target):
    for name in "ab":
        for folder, pages in (
            ("images", [_photo(i + ord(name) * 40).convert("L") for i in range(30)]),
            ("masks", [_mask(i) for i in range(30)]),
        ):
            _save(pages[0], target / f"{folder}/{name}.tif", save_all=True, append_images=pages[1:])


def seg_list_pairs_overruled(target):
    for split, numbers in (("train", range(1, 9)), ("val", range(9, 12))):
        for i in numbers:
            _save(_photo(i), target / f"images/{i}.jpg")
            _save(_mask(5 * i, (1, 2)), target / f"labels/{i - 1}.png")
        _write(
            target / f"{split}_list.txt",
            "".join(f"images/{i}.jpg labels/{i - 1}.png\n" for i in numbers),
        )


def det_label_without_image(target):
    for split, numbers in (("train", range(4)), ("val", range(4, 6))):
        for i in numbers:
            _save(_photo(i), target / f"images/{split}/{i}.jpg")
            _write(target / f"labels/{split}/{i}.txt", _yolo_row(i))
    _write(target / "labels/train/9.txt", _yolo_row(9))
    _write(target / "data.yaml", "train: images/train\nval: images/val\nnames: [boat]\n")


def det_roboflow_copies_in_both_splits(target):
    for i in range(5):
        for copy, turn in enumerate(
            (None, Image.FLIP_LEFT_RIGHT, Image.FLIP_TOP_BOTTOM, Image.ROTATE_180)
        ):
            name = f"train/shot{i}_jpg.rf.{(i * 7 + copy + 1) * 0x9E3779B97F4A7C15:032x}"
            _save(_photo(i) if turn is None else _photo(i).transpose(turn), target / f"{name}.jpg")
            _write(target / f"{name}.txt", "0 0.5 0.5 0.3 0.4\n")


def det_init_from_other_class_order(target):
    for i in range(6):
        for name in ("first", "second"):
            _save(_photo(i), target / f"{name}/images/{i}.jpg")
        _write(target / f"first/labels/{i}.txt", _yolo_row(i, 0) + _yolo_row(i, 1, 1))
        _write(target / f"second/Annotations/{i}.xml", _voc(f"{i}.jpg", i, ["dog", "cat"]))
    _write(target / "first/classes.txt", "dog\ncat\n")


def det_voc_holding_xywh(target):
    for i in range(10):
        _save(_photo(i), target / f"JPEGImages/{i}.jpg")
        corners = f"<xmin>{30 + 4 * i}</xmin><ymin>{26 + i}</ymin><xmax>16</xmax><ymax>24</ymax>"
        box = f"<object><name>boat</name><bndbox>{corners}</bndbox></object>"
        _write(
            target / f"Annotations/{i}.xml",
            _voc(f"{i}.jpg", i, []).replace("</size>", "</size>" + box),
        )


def seg_smooth_masks_and_a_figure(target):
    for i in range(12):
        _save(_photo(i), target / f"Imgs/part{i}.jpg")
        mask = _mask(i, (255, 255, 255))
        for step, shade in enumerate((68, 85)):
            ImageDraw.Draw(mask).point([(5 + step, 50 + i % 5)], shade)
        _save(mask, target / f"Imgs/part{i}.png")
    _save(_photo(99), target / "dataset.jpg")
    figure = Image.new("L", (W, H))
    ImageDraw.Draw(figure).rectangle((4, 4, 60, 50), fill=85)
    ImageDraw.Draw(figure).rectangle((70, 4, 77, 11), fill=68)
    _save(figure, target / "dataset.png")


def seg_four_band_tiff(target):
    for i in range(6):
        _tiff(
            target / f"images/{i}.tif",
            np.array(_photo(i).convert("RGBA")).astype("u2") * 8,
            rgb=False,
        )
        _save(_mask(i), target / f"masks/{i}.png")


def seg_mask_folder_for_each_class(target):
    for i in range(6):
        _save(_photo(i), target / f"images/{i}.jpg")
        _save(_mask(i), target / f"masks/crack/{i}.png")
        _save(_mask(i, (0, 255)), target / f"masks/rust/{i}.png")


def det_two_name_lists(target):
    for i in range(6):
        _save(_photo(i), target / f"train/{i}.jpg")
        _write(target / f"train/{i}.txt", _yolo_row(i, i % 2))
    _write(target / "train/_darknet.labels", "boat\nplane\n")
    _write(target / "aerial.names", "plane\nboat\n")


def seg_coco_polygons(target):
    _coco(
        target,
        [
            {
                "image_id": i + 1,
                "bbox": [*_box(i)[:2], 16, 24],
                "area": 384,
                "segmentation": [[value for point in _outline(i) for value in point]],
            }
            for i in range(6)
        ],
    )


def seg_yolo_polygons(target):
    for i in range(6):
        split = "train" if i < 4 else "val"
        _save(_photo(i), target / f"images/{split}/{i}.jpg")
        _write(
            target / f"labels/{split}/{i}.txt",
            "0 " + " ".join(f"{x / W} {y / H}" for x, y in _outline(i)),
        )
    _write(target / "data.yaml", "train: images/train\nval: images/val\nnames: [boat]\n")


def seg_isat_json(target):
    for i in range(6):
        _save(_photo(i), target / f"{i}.jpg")
        info = {"description": "ISAT", "name": f"{i}.jpg", "width": W, "height": H}
        shape = {"category": "boat", "group": 1, "layer": 1, "segmentation": _outline(i)}
        _write(target / f"{i}.json", {"info": info, "objects": [shape]})


def both_via_json(target):
    entries = {}
    for i in range(6):
        _save(_photo(i), target / f"train/{i}.jpg")
        xs, ys = zip(*_outline(i), strict=True)
        shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        region = {"shape_attributes": shape, "region_attributes": {"name": "boat"}}
        entries[f"{i}.jpg1000"] = {"filename": f"{i}.jpg", "size": 1000, "regions": [region]}
    _write(target / "train/via_region_data.json", entries)


def both_supervisely(target):
    _write(
        target / "meta.json",
        {"classes": [{"title": "boat", "shape": "polygon", "color": "#2040C0"}]},
    )
    for i in range(6):
        _save(_photo(i), target / f"ds1/img/{i}.jpg")
        shape = {
            "classTitle": "boat",
            "geometryType": "polygon",
            "points": {"exterior": _outline(i), "interior": []},
        }
        _write(
            target / f"ds1/ann/{i}.jpg.json",
            {"size": {"width": W, "height": H}, "objects": [shape]},
        )


def det_cvat_xml(target):
    rows = ""
    for i in range(6):
        _save(_photo(i), target / f"images/{i}.jpg")
        box = '<box label="boat" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*_box(i))
        rows += f'<image id="{i}" name="{i}.jpg" width="{W}" height="{H}">{box}</image>'
    _write(target / "annotations.xml", f"<annotations><version>1.1</version>{rows}</annotations>")


def det_roboflow_csv(target):
    for split, numbers in (("train", range(4)), ("valid", range(4, 6))):
        rows = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        for i in numbers:
            _save(_photo(i), target / f"{split}/{i}.jpg")
            rows += f"{i}.jpg,{W},{H},boat," + ",".join(map(str, _box(i))) + "\n"
        _write(target / f"{split}/_annotations.csv", rows)


def det_dota(target):
    for i in range(6):
        _save(_photo(i), target / f"images/P{i}.png")
        corners = " ".join(f"{x} {y}" for x, y in _outline(i))
        _write(target / f"labelTxt/P{i}.txt", f"imagesource:drawn\ngsd:0.5\n{corners} boat 0\n")


def det_kitti(target):
    for i in range(6):
        _save(_photo(i), target / f"training/image_2/{i:06}.png")
        _write(target / f"training/calib/{i:06}.txt", "P0: 700 0 48 0 0 700 32 0 0 0 1 0\n")
        box = " ".join(f"{value:.2f}" for value in _box(i))
        _write(
            target / f"training/label_2/{i:06}.txt",
            f"Car 0.00 0 1.20 {box} 1.5 1.6 3.9 2.0 1.7 20.0 1.30\n",
        )
