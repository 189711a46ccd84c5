"""Images are matched with their masks, and put in their splits, in the layouts that people have."""

import os
import random
import shutil
import sys

import numpy as np
import pytest
from mask_sets import assert_clean, findings, loaded, names_in, notes, read, save, scene, write_set

from robusttrain import DataError

LAYOUTS = [
    ("images/{}.jpg", "masks/{}.png"),
    ("{}.bmp", "{}.png"),
    ("{}.png", "{}.bmp"),
    ("{}.JPG", "{}.png"),
    ("{}.png", "{}_mask.png"),
    ("{}.png", "{}-GT.PNG"),
    ("{}.png", "{}Mask.png"),
    ("{}_sat.jpg", "{}_mask.png"),
    ("img_{}.png", "mask_{}.png"),
    ("{}.png", "{}_L.png"),
    ("images/{}.jpg", "masks/{}.jpg.png"),
    ("images/{}.png", "images/{}_label.png"),
    ("images/{}.png", "images/masks/{}.png"),
    ("{}.png", "labels/{}.png"),
    ("images/mask_{}.png", "masks/mask_{}.png"),
    ("images/image_{}.png", "masks/image_{}.png"),
    ("segmentation/{}.jpg", "segmentation/{}.png"),
    ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
    ("images/{}.jpg", "annotations/trimaps/{}.png"),
    ("Original/{}.tif", "Ground Truth/{}.tif"),
    ("A/{}.png", "B/{}.png"),
    ("701_StillsRaw_full/{}.png", "LabeledApproved_full/{}_L.png"),
    ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
    ("{}/img.png", "{}/label.png"),
    ("case {}/scan.png", "case {}/scan_seg.png"),
    ("我的 数据/原图/细胞 {}.png", "我的 数据/标注/细胞 {}.png"),
    ("a/b/c/images/d/{}.webp", "a/b/c/masks/d/{}.png"),
]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_a_layout_is_read_without_options(tmp_path, image, mask):
    data = read(write_set(tmp_path, image, mask))
    assert_clean(data)
    assert findings(data) == {}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("SPLIT/images/{}.png", "SPLIT/masks/{}.png"),
        ("images/SPLIT/{}.png", "masks/SPLIT/{}.png"),
        ("img_dir/SPLIT/{}.png", "ann_dir/SPLIT/{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT/{}.png", "SPLIT_labels/{}_L.png"),
        ("SPLIT_images/{}.png", "SPLIT_masks/{}.png"),
        ("SPLIT/{}.jpg", "SPLIT/{}_mask.png"),
        ("SPLIT/Urban/images_png/{}.png", "SPLIT/Urban/masks_png/{}.png"),
        ("Task1-2_SPLIT_Input/{}.jpg", "Task1_SPLIT_GroundTruth/{}_segmentation.png"),
        ("images/SPLIT/{}.png", "masks/{}.png"),
    ],
)
def test_split_folders_are_kept(tmp_path, image, mask):
    for split, seeds in (("train", range(3)), ("val", (3, 4)), ("test", (5,))):
        write_set(tmp_path, image.replace("SPLIT", split), mask.replace("SPLIT", split), seeds)
    data = read(tmp_path)
    assert_clean(data, range(5))
    assert sorted(loaded(data, ["val"])) == [3, 4]


@pytest.mark.parametrize(("images", "masks"), [("images", "masks"), ("A", "B")])
def test_equal_names_in_different_folders_stay_apart(tmp_path, images, masks):
    for seed in range(6):
        image, mask = scene(seed)
        save(tmp_path / images / f"s{seed:02}" / "0.png", image)
        save(tmp_path / masks / f"s{seed:02}" / "0.png", mask)
    assert_clean(read(tmp_path))


def test_leftovers_of_different_folders_are_not_paired(tmp_path):
    write_set(tmp_path / "east", seeds=range(3))
    write_set(tmp_path / "west", seeds=range(3, 6))
    save(tmp_path / "east/images/s09.png", scene(9)[0])
    save(tmp_path / "west/masks/s09.png", scene(8)[1])
    data = read(tmp_path)
    assert_clean(data)
    assert [str(f) for f in findings(data)["unpaired_image"].files] == [
        str(tmp_path / "east/images/s09.png")
    ]
    assert names_in(findings(data)["unpaired_mask"]) == ["s09.png"]


def test_two_sets_of_masks_are_refused_until_one_is_chosen(tmp_path):
    write_set(tmp_path)
    write_set(tmp_path, mask="labels/{}.png", encode=lambda mask, _: 2 - mask)
    with pytest.raises(DataError, match=r"s00.png.*options\.masks='labels'"):
        read(tmp_path)
    assert_clean(read(tmp_path, masks="labels"), classes=(2, 1, 0))
    assert_clean(read(tmp_path, masks="masks/*.png"))


def test_patterns_pair_names_that_nothing_else_would(tmp_path):
    write_set(tmp_path, "x{}a.png", "y{}b.png")
    with pytest.raises(DataError, match=r"options\.images and options\.masks"):
        read(tmp_path)
    assert_clean(read(tmp_path, images="x*a.png", masks="y*b.png"))
    with pytest.raises(DataError, match=r"options\.masks='z\*'"):
        read(tmp_path, masks="z*")


def test_litter_changes_nothing_and_nothing_is_written(tmp_path):
    write_set(tmp_path)
    for name in (".DS_Store", "images/._s00.png", "__MACOSX/masks/s01.png", "notes.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    before = sorted(tmp_path.rglob("*"))
    data = read(tmp_path)
    assert_clean(data)
    assert findings(data) == {}
    assert sorted(tmp_path.rglob("*")) == before


def write_voc(root):
    write_set(root, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    write_set(root, "JPEGImages/{}.jpg", "SegmentationObject/{}.png", encode=lambda m, _: m * 3)
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/val.txt").write_text("s00\n")
    (root / "ImageSets/Segmentation").mkdir()
    return root / "ImageSets/Segmentation"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "  {}.jpg ",
        "{} 1 2",
        "JPEGImages/{0}.jpg SegmentationClass/{0}.png",
        "D:\\我的 数据\\JPEGImages\\{}.jpg",
    ],
)
def test_split_lists_as_people_write_them(tmp_path, encoding, line):
    lists = write_voc(tmp_path / "VOCdevkit/VOC2007")
    for name, seeds in (("train", (0, 1, 2, 3)), ("val", (4, 5)), ("test", ())):
        text = "\r\n\r\n".join(line.format(f"s{seed:02}") for seed in seeds)
        (lists / f"{name}.txt").write_bytes(text.encode(encoding))
    data = read(tmp_path)
    assert_clean(data)
    assert sorted(loaded(data, ["val"])) == [4, 5]
    assert findings(data) == {}


def test_faults_in_split_lists_are_reported(tmp_path):
    lists = write_voc(tmp_path)
    (lists / "train.txt").write_text("s00\ns01\ns02\ns03\ngone\n")
    (lists / "val.txt").write_text("s03\ns04\n")
    data = read(tmp_path)
    assert sorted(loaded(data, ["train"])) == [0, 1, 2]
    assert names_in(findings(data)["listed_twice"]) == ["s03.jpg"]
    assert names_in(findings(data)["unlisted"]) == ["s05.jpg"]
    assert "gone" in str(findings(data)["missing_file"].files[0])


def test_a_split_list_that_fits_no_image_is_not_passed_over_in_silence(tmp_path):
    (write_set(tmp_path) / "val.txt").write_text("scene 4\nscene 5\n")
    assert len(findings(read(tmp_path))["missing_file"].files) == 2


def test_sbd_masks_fill_in_for_voc(tmp_path):
    lists = write_voc(tmp_path)
    write_set(tmp_path, "JPEGImages/{}.jpg", "SegmentationClassAug/{}.png", (6,))
    save(tmp_path / "SegmentationClassAug/s00.png", scene(1)[1])
    (lists / "train.txt").write_text("s00\ns01\n")
    (lists / "train_aug.txt").write_text("s00\ns01\ns02\ns03\ns06\n")
    (lists / "val.txt").write_text("s04\ns05\n")
    assert_clean(read(tmp_path), range(7))


def test_the_test_split_is_scored_only_for_want_of_another(tmp_path):
    write_set(tmp_path / "train", seeds=range(4))
    write_set(tmp_path / "test", seeds=(4, 5))
    data = read(tmp_path)
    assert sorted(loaded(data, ["val"])) == [4, 5]
    assert "test split" in notes(data)


def test_val_data_replaces_the_split(tmp_path):
    write_set(tmp_path / "a", seeds=range(4))
    other = write_set(tmp_path / "b", "{}.jpg", "{}_gt.png", (4, 5))
    for root in (tmp_path / "a", tmp_path):
        data = read(root, val_data=str(other))
        assert_clean(data)
        assert sorted(loaded(data, ["val"])) == [4, 5]


def test_a_seeded_split_keeps_copies_together(tmp_path):
    write_set(tmp_path, seeds=range(10))
    for kind in ("images", "masks"):
        for seed in range(10):
            shutil.copy(tmp_path / kind / f"s{seed:02}.png", tmp_path / kind / f"s{seed + 50}.png")
    splits = [set(loaded(read(tmp_path, split_seed=seed), ["val"])) for seed in (0, 0, 1, 2)]
    assert splits[0] == splits[1]
    assert len({frozenset(split) for split in splits}) > 1
    for split in splits:
        assert len(split) == 4
        assert {seed + 50 for seed in split if seed < 50} < split


def test_a_seeded_split_does_not_depend_on_the_layout(tmp_path):
    one = read(write_set(tmp_path / "a", seeds=range(15)))
    other = read(write_set(tmp_path / "b", "x/{}.bmp", "x/{}_gt.png", range(15)))
    assert sorted(loaded(one, ["val"])) == sorted(loaded(other, ["val"]))


def test_unusable_pairs_are_left_out_and_named(tmp_path):
    write_set(tmp_path, seeds=range(12))
    cut = tmp_path / "images/s08.png"
    cut.write_bytes(cut.read_bytes()[:900])
    (tmp_path / "masks/s09.png").write_text("not a picture")
    save(tmp_path / "masks/s10.png", scene(10, 64, 48)[1])
    save(tmp_path / "masks/s11.png", scene(11)[0])
    save(tmp_path / "masks/s07.png", np.kron(scene(7)[1], np.ones((2, 2), np.uint8)))
    data = read(tmp_path)
    assert_clean(data, range(8))
    named = [(one.kind, names_in(one)) for one in data.dataset("train").audit().findings]
    assert sorted(named) == [
        ("not_a_mask", ["s11.png"]),
        ("size_mismatch", ["s07.png"]),
        ("size_mismatch", ["s10.png"]),
        ("unreadable", ["s08.png", "s09.png"]),
    ]


def test_photographs_for_masks_are_refused(tmp_path):
    write_set(tmp_path, encode=lambda _, seed: scene(seed)[0])
    with pytest.raises(DataError, match=r"s00.png: has the many shades.*options\.masks"):
        read(tmp_path)


def test_jpeg_photographs_for_masks_are_refused(tmp_path):
    write_set(tmp_path, mask="masks/{}.jpg", encode=lambda _, seed: scene(seed)[0])
    with pytest.raises(DataError, match=r"s00.jpg"):
        read(tmp_path)


def test_images_without_any_mask_are_refused(tmp_path):
    for folder in ("monday", "tuesday"):
        save(tmp_path / folder / "0.png", scene(len(folder))[0])
    with pytest.raises(DataError, match=r"has 2 images, such as monday/0\.png, but no masks"):
        read(tmp_path)


def test_any_mix_of_names_pairs_each_image_with_its_own_mask(tmp_path):
    draw = random.Random(0)
    for trial in range(12):
        root = tmp_path / str(trial)
        for group in range(3):
            image, mask = draw.choice(LAYOUTS[:12])
            seeds = range(2 * group, 2 * group + 2)
            write_set(
                root / draw.choice(["site", "地点 ", "v1."]) / f"x{group}", image, mask, seeds
            )
        assert_clean(read(root))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_names_that_an_archive_left_in_gbk(tmp_path):
    garbled = os.fsdecode("细胞".encode("gbk"))
    write_set(tmp_path / garbled, f"images/{garbled}{{}}.png", f"masks/{garbled}{{}}.png")
    for _ in ("scanned", "cached"):
        assert_clean(read(tmp_path / garbled))
