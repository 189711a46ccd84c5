"""Each way to store classes in a mask gives the same classes. An ambiguous one is reported."""

import json
import random

import numpy as np
import pytest
from mask_sets import (
    COLORS,
    assert_clean,
    findings,
    loaded,
    names_in,
    notes,
    read,
    save,
    scene,
    with_palette,
    write_set,
)
from PIL import Image, ImageFilter

from robusttrain import DataError

VOC = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def values(*three, dtype=np.uint8):
    return lambda mask, _: np.array(three, dtype)[mask]


def shuffled_palette(mask, seed):
    order = np.random.default_rng(seed).permutation(3)
    return with_palette(np.argsort(order)[mask], COLORS[order])


def transparent(mask, _):
    return np.array([[255, 255, 255, 0], [60, 16, 152, 255], [254, 221, 58, 128]], np.uint8)[mask]


ENCODINGS = {
    "grey levels": values(0, 128, 255),
    "other grey levels": values(0, 38, 75),
    "from one": values(1, 2, 3),
    "sparse": values(0, 7, 26),
    "sixteen bits": values(0, 1, 2, dtype=np.uint16),
    "wide ids": values(0, 1000, 65535, dtype=np.uint16),
    "indices in three channels": lambda mask, _: np.dstack([mask] * 3),
    "palette": lambda mask, _: with_palette(mask, COLORS),
    "black palette": lambda mask, _: with_palette(mask, np.zeros((3, 3))),
    "colours": lambda mask, _: COLORS[mask],
    "VOC's colours": lambda mask, _: VOC[mask],
    "a palette for each file": shuffled_palette,
    "palettes and colours": lambda m, seed: shuffled_palette(m, seed) if seed % 2 else COLORS[m],
    "palette and indices": lambda mask, seed: with_palette(mask, VOC) if seed % 2 else mask,
    "VOC's colours and indices": lambda mask, seed: VOC[mask] if seed % 2 else mask,
    "transparent background": transparent,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_encoding_gives_the_same_classes(tmp_path, encoding):
    data = read(write_set(tmp_path, encode=ENCODINGS[encoding]))
    assert len(data.classes) == 3
    assert_clean(data)
    named = read(tmp_path, classes=["sky", "red", "blue"])
    assert named.classes == ["sky", "red", "blue"]
    assert_clean(named)


@pytest.mark.parametrize(
    "encode",
    [
        values(0, 255, 255),
        values(0, 1, 1),
        lambda mask, _: Image.fromarray(mask > 0),
        lambda mask, _: with_palette(mask > 0, [[0, 0, 0], [255, 255, 255]]),
        lambda mask, _: np.array([[0] * 4, [0, 0, 0, 255], [0, 0, 0, 255]], np.uint8)[mask],
    ],
)
def test_binary_masks_have_two_classes(tmp_path, encode):
    assert_clean(read(write_set(tmp_path, encode=encode)), classes=(0, 1, 1))
    assert_clean(read(tmp_path, classes=["no", "yes"]), classes=(0, 1, 1))


def test_255_beside_indices_is_ignored_unless_told_otherwise(tmp_path):
    data = read(write_set(tmp_path, encode=values(0, 1, 255)))
    assert_clean(data, classes=(0, 1, 255))
    assert "ignored: 255" in notes(data)
    assert_clean(read(tmp_path, ignore_value=None))
    assert_clean(read(tmp_path, ignore_value=None, classes=["a", "b", "c"]))


def test_255_among_grey_levels_is_a_class_unless_told_otherwise(tmp_path):
    assert "255 is a class" in notes(read(write_set(tmp_path, encode=values(0, 128, 255))))
    assert_clean(read(tmp_path, ignore_value=255), classes=(0, 1, 255))
    assert_clean(read(tmp_path, ignore_value=255, classes=["a", "b"]), classes=(0, 1, 255))


@pytest.mark.parametrize("encoding", ["colours", "palette", "a palette for each file"])
@pytest.mark.parametrize("colour", ["#3C1098", "60,16,152", "3c1098"])
def test_a_colour_can_be_ignored(tmp_path, encoding, colour):
    write_set(tmp_path, encode=ENCODINGS[encoding])
    assert_clean(read(tmp_path, ignore_value=colour), classes=(0, 255, 1))


def test_names_start_at_one_when_zero_is_ignored(tmp_path):
    write_set(tmp_path, encode=values(0, 1, 3))
    data = read(tmp_path, ignore_value=0, classes=["wall", "floor", "sky"])
    assert data.classes == ["wall", "floor", "sky"]
    assert_clean(data, classes=(255, 0, 2))


@pytest.mark.parametrize(
    ("encode", "options", "message"),
    [
        (lambda m, seed: (m > 0) * np.uint8(255 if seed else 1), {}, "s01.png.*options.label_map"),
        (lambda m, seed: COLORS[m] if seed else m, {}, "s00.png: holds class numbers.*label_map"),
        (values(0, 0, 0), {}, "hold 1 classes"),
        (values(0, 255, 255), {"ignore_value": 255}, "options.ignore_value"),
        (values(0, 1, 2), {"ignore_value": 9}, "options.ignore_value is 9, but no mask"),
        (values(0, 1, 2), {"classes": ["cat", "dog"]}, "holds the value 2.*put `background` there"),
        (values(0, 128, 255), {"classes": ["cat", "dog"]}, "has 2 names.*3 classes"),
        (values(0, 128, 255), {"label_map": {0: "a", 128: "b"}}, "does not name: 255"),
        (values(0, 1, 2), {"label_map": "absent.txt"}, "no file"),
    ],
)
def test_doubt_is_refused_with_the_way_out(tmp_path, encode, options, message):
    with pytest.raises(DataError, match=message):
        read(write_set(tmp_path, encode=encode), **options)


@pytest.mark.parametrize(("encoding", "stray"), [("grey levels", 37), ("colours", (9, 200, 9))])
def test_stray_pixels_are_ignored_and_named(tmp_path, encoding, stray):
    write_set(tmp_path, seeds=range(8), encode=ENCODINGS[encoding])
    spoiled = ENCODINGS[encoding](scene(3)[1], 3)
    spoiled[-2:, :2] = stray
    save(tmp_path / "masks/s03.png", spoiled)
    data = read(tmp_path)
    assert len(data.classes) == 3
    assert (loaded(data)[3][1] == 255).sum() == 4
    assert names_in(findings(data)["stray_value"]) == ["s03.png"]


@pytest.mark.parametrize(
    ("levels", "noise"),
    [((0, 255, 255), [1]), ((0, 255, 255), [1, 254]), ((0, 128, 255), [1, 129])],
)
def test_noise_near_grey_levels_does_not_make_255_ignored(tmp_path, levels, noise):
    def encode(mask, seed):
        stored = values(*levels)(mask, seed)
        stored[-1, : len(noise)] = noise
        return stored

    data = read(write_set(tmp_path, encode=encode))
    assert data.classes == [str(level) for level in sorted(set(levels))]
    assert len(findings(data)["stray_value"].files) == 6


def test_scribbles_in_a_sea_of_255_need_a_word_from_the_user(tmp_path):
    def encode(mask, _):
        stored = np.full_like(mask, 255)
        stored[:4, :4], stored[-4:, -4:] = 0, 1
        return stored

    with pytest.raises(DataError, match=r"options\.ignore_value=255"):
        read(write_set(tmp_path, encode=encode))
    assert read(tmp_path, ignore_value=255).classes == ["0", "1"]


def test_a_rare_class_that_continues_the_numbering_is_kept(tmp_path):
    write_set(tmp_path, seeds=range(8))
    rare = scene(3)[1]
    rare[-2:, :2] = 3
    save(tmp_path / "masks/s03.png", rare)
    assert read(tmp_path).classes == ["0", "1", "2", "3"]


def blurred(encode):
    return lambda mask, seed: Image.fromarray(encode(mask, seed)).filter(
        ImageFilter.GaussianBlur(1)
    )


@pytest.mark.parametrize(
    ("suffix", "encode", "classes"),
    [
        ("jpg", values(0, 255, 255), (0, 1, 1)),
        ("jpg", values(0, 128, 255), (0, 1, 2)),
        ("jpg", ENCODINGS["colours"], (0, 1, 2)),
        ("png", blurred(values(0, 255, 255)), (0, 1, 1)),
        ("png", blurred(ENCODINGS["colours"]), (0, 1, 2)),
    ],
)
def test_blurred_masks_are_snapped_to_their_classes(tmp_path, suffix, encode, classes):
    size = {"height": 150, "width": 200}
    data = read(write_set(tmp_path, mask="masks/{}." + suffix, encode=encode, **size))
    assert len(data.classes) == max(classes) + 1
    assert "blurred_masks" in findings(data)
    for seed, (_, mask) in loaded(data).items():
        truth = np.array(classes)[scene(seed, **size)[1]]
        assert (mask == truth).mean() > 0.95
        assert ((mask != truth) & (mask != 255)).mean() < 0.005


def test_a_label_map_fits_jpeg_masks(tmp_path):
    size = {"height": 150, "width": 200}
    write_set(tmp_path, mask="masks/{}.jpg", encode=ENCODINGS["colours"], **size)
    data = read(tmp_path, label_map={"#000000": "a", "#3C1098": "b", "#FEDD3A": "c"})
    assert (loaded(data)[0][1] == scene(0, **size)[1]).mean() > 0.95


def test_indices_in_a_jpeg_are_refused(tmp_path):
    with pytest.raises(DataError, match="save the masks as PNG"):
        read(write_set(tmp_path, mask="masks/{}.jpg"))


def test_a_label_map_names_joins_and_ignores(tmp_path):
    write_set(tmp_path, encode=values(0, 128, 255))
    data = read(tmp_path, label_map={"255": "cell", "128": "cell", "0": "plasma"})
    assert data.classes == ["cell", "plasma"]
    assert_clean(data, classes=(1, 0, 0))
    assert_clean(read(tmp_path, label_map={0: "a", 128: "ignore", 255: "b"}), classes=(0, 255, 1))
    assert_clean(read(tmp_path, label_map={0: 0, 128: 2, 255: 1}), classes=(0, 2, 1))


COLOUR_MAPS = {
    "labelmap.txt": "# label:color_rgb:parts:actions\n背景:0,0,0::\nsand pit:254,221,58::\n"
    "roof:60,16,152::\n",
    "label_colors.txt": "0 0 0\t背景\n\n254 221 58\tsand pit\n60 16 152\troof",
    "class_dict.csv": "name,r,g,b\n背景,0,0,0\nsand pit, 254, 221, 58\nroof,60,16,152\n,,,\n",
    "classes.csv": "Classes\nColour;Name\n#000000;背景\n#FEDD3A;sand pit\n#3c1098;roof\n",
    "labels.txt": "#000000 背景\n#FEDD3A sand pit\n#3C1098 roof\n",
    "labelmap.json": json.dumps({"背景": [0, 0, 0], "sand pit": [254, 221, 58], "roof": "#3C1098"}),
    "label_map.yaml": "'#000000': 背景\n'254,221,58': sand pit\n'#3C1098': roof\n",
}
VALUE_MAPS = {
    "classes.txt": "背景\nsand pit\nroof\n",
    "class_names.txt": "__ignore__\n背景\nsand pit\nroof\n",
    "labels.txt": "0: 背景\n1: sand pit\n2: roof\n255: void\n",
    "_classes.csv": "Pixel Value, Class\n0, 背景\n1, sand pit\n2, roof",
    "classes.csv": "Class\n背景\nsand pit\nroof\n",
    "id2label.json": json.dumps({"2": "roof", "0": "背景", "1": "sand pit"}),
    "labelmap.txt": COLOUR_MAPS["labelmap.txt"],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_label_maps_in_the_folder_are_used(tmp_path, encoding):
    for maps, encode, order in (
        (COLOUR_MAPS, shuffled_palette, (0, 2, 1)),
        (VALUE_MAPS, None, (0, 1, 2)),
    ):
        root = write_set(tmp_path / str(order), encode=encode)
        for name, text in maps.items():
            (root / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
            for data in (read(root), read(root, label_map=name)):
                assert data.classes == ["背景", "sand pit", "roof"], name
                assert_clean(data, classes=order)
            (root / name).unlink()


def test_names_that_end_in_numbers_stay_names(tmp_path):
    (write_set(tmp_path) / "classes.txt").write_text("grade 0\ngrade 1\ngrade 2\n")
    assert read(tmp_path).classes == ["grade 0", "grade 1", "grade 2"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("map.txt", "sky:0;0;0::\nred:1;1;1::\nblue:2;2;2::\n", "is not a label map.*sky:0;0;0"),
        ("map.csv", "name,value\n", "names no class"),
        ("map.csv", "name,value\na,0\nb,1\nc,2\nd,\n", "'d' has no value"),
        ("map.json", '{"0": "", "1": "b", "2": "c"}', "empty name"),
        ("map.json", '{"0": "a", "1": "b", "2": "c", "by": "me"}', "'by' is no mask value"),
    ],
)
def test_a_garbled_label_map_gives_no_classes(tmp_path, name, text, said):
    (write_set(tmp_path) / name).write_text(text)
    with pytest.raises(DataError, match=f"{name}: .*{said}"):
        read(tmp_path, label_map=name)


def test_a_label_map_that_does_not_fit_is_passed_over_aloud(tmp_path):
    write_set(tmp_path, encode=ENCODINGS["colours"])
    wrong = [{"title": "Water", "color": "#50E3C2"}, {"title": "Road", "color": "#DE597F"}]
    (tmp_path / "classes.json").write_text(json.dumps({"classes": wrong}))
    data = read(tmp_path)
    assert_clean(data)
    assert names_in(findings(data)["unused_label_map"]) == ["classes.json"]


def test_exports_that_number_their_labels_differently_are_refused(tmp_path):
    write_set(tmp_path, "{}_json/img.png", "{}_json/label.png", range(2))
    (tmp_path / "s00_json/label_names.txt").write_text("_background_\ncat\ndog\n")
    (tmp_path / "s01_json/label_names.txt").write_text("_background_\ndog\ncat\n")
    with pytest.raises(DataError, match="one mask value may mean two classes"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "encode"),
    [
        ("labelIds", values(4, 7, 26)),
        ("labelTrainIds", values(255, 0, 13)),
        ("instanceIds", values(4, 7, 26003, dtype=np.uint16)),
        ("color", values([111, 74, 0], [128, 64, 128], [0, 0, 142])),
    ],
)
def test_cityscapes_gives_its_19_classes(tmp_path, kind, encode):
    for split, seeds in (("train", range(4)), ("val", (4, 5))):
        image = f"leftImg8bit/{split}/ulm/ulm_{{}}_leftImg8bit.png"
        write_set(tmp_path, image, f"gtFine/{split}/ulm/ulm_{{}}_gtFine_{kind}.png", seeds, encode)
        if kind != "color":
            write_set(tmp_path, image, f"gtFine/{split}/ulm/ulm_{{}}_gtFine_color.png", seeds)
    data = read(tmp_path)
    assert (len(data.classes), data.classes[0], data.classes[13]) == (19, "road", "car")
    assert_clean(data, classes=(255, 0, 13))


def test_cityscapes_ids_under_other_names(tmp_path):
    write_set(tmp_path, encode=values(4, 7, 26))
    assert_clean(read(tmp_path, label_map="cityscapes"), classes=(255, 0, 13))


def test_pixel_counts_are_those_of_the_masks(tmp_path):
    data = read(write_set(tmp_path, encode=shuffled_palette))
    for split in ("train", "val"):
        masks = np.stack([mask for _, mask in loaded(data, [split]).values()])
        counts = data.dataset(split).audit().class_counts
        assert list(counts.values()) == np.bincount(masks.ravel()).tolist()


# The stored pixels that each EXIF orientation shows upright, from the standard's own table.
STORED = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("width", [48, 64])
@pytest.mark.parametrize("frame", ["upright", "stored", "tagged"])
@pytest.mark.parametrize("orientation", STORED)
def test_masks_lie_on_exif_rotated_images(tmp_path, orientation, frame, width):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for seed in range(3):
        image, mask = scene(seed, width=width)
        save(tmp_path / f"images/s{seed:02}.jpg", STORED[orientation](image), exif=exif)
        mask = mask if frame == "upright" else STORED[orientation](mask)
        save(
            tmp_path / f"masks/s{seed:02}.png",
            mask,
            **({"exif": exif} if frame == "tagged" else {}),
        )
    data = read(tmp_path)
    assert_clean(data, range(3), width=width)
    if orientation < 5 or width == 48:
        assert "options.mask_frame" in findings(data)["exif_ambiguous"].message
        forced = read(tmp_path, mask_frame="upright" if frame == "stored" else "stored")
        assert (loaded(forced)[0][1] != scene(0, width=width)[1]).any()


@pytest.mark.parametrize("name", sorted({*COLOUR_MAPS, *VALUE_MAPS}))
def test_a_damaged_label_map_is_read_or_refused_but_never_crashes(tmp_path, name):
    write_set(tmp_path, seeds=range(2))
    draw = random.Random(name)
    text = (COLOUR_MAPS | VALUE_MAPS)[name]
    for _ in range(40):
        start = draw.randrange(len(text))
        piece = draw.choice(["", "-", "9" * 30, "\n", ",", ":", '"', "[", "{}", "1e999", "null"])
        (tmp_path / name).write_text(
            text[:start] + piece + text[start + draw.randrange(6) :], "utf-8"
        )
        try:
            data = read(tmp_path, label_map=name)
        except DataError as error:
            assert name in str(error) or "options." in str(error)
        else:
            assert len(set(data.classes)) == len(data.classes) >= 2
