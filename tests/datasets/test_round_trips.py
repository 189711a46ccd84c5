"""Each reader gives back what was written, however it was saved. Damage gives a clear error."""

import random
import re

import numpy as np
import pytest
import writers
from faster_coco_eval.core import mask as coco_masks
from reading import Boxes, Masks, refusal
from writers import CLASSES, WITH_OUTLINES, WRITERS, random_scenes, write

from robusttrain import DataError
from robusttrain.vision.datasets import shapes

each_writer = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0a1b\nsize 1234\n"


def assert_read_back(root, scenes, writer):
    found = Boxes(root)
    assert found.classes == CLASSES
    assert found.objects == {
        f"images/{s.name}.png": [(x.label, x.box) for x in s.things] for s in scenes
    }
    assert [kind for kind, one in found.findings.items() if one.level == "warning"] == [
        "assumed_empty"
    ] * (writer is writers.via)
    if writer not in WITH_OUTLINES:
        return
    drawn = Masks(root)
    assert (drawn.classes, drawn.splits) == (["background", *CLASSES], found.splits)
    for scene in scenes:
        truth = np.zeros((scene.height, scene.width), np.uint8)
        for thing in scene.things:
            pixels = thing.pixels
            if writer is writers.isat or (writer is writers.labelme and not thing.as_mask):
                pixels = pixels | np.roll(pixels, 1, 0)  # these tools draw the outline too
                pixels = pixels | np.roll(pixels, 1, 1)
            truth[pixels] = CLASSES.index(thing.label) + 1
        np.testing.assert_array_equal(drawn.masks[f"images/{scene.name}.png"], truth)


@each_writer
def test_random_scenes_come_back(tmp_path, writer):
    for seed in range(8):
        scenes = random_scenes(random.Random(seed))
        assert_read_back(write(tmp_path / str(seed), scenes, writer(scenes)), scenes, writer)


def other_separators(name, text):
    if name.endswith(".csv"):
        return "Boxes;;\n" + re.sub(r"(\d)\.0", r"\1,0", text.replace(",", ";"))
    is_rows = name.endswith(".txt") and "/" in name
    return text.replace(" ", "\t ") if is_rows else text.replace("图 ", "images\\\\图 ")


def upper_case(name, text):
    header, end, rest = text.partition("\n")
    text = header.upper() + end + rest if name.endswith(".csv") else text
    return re.sub(
        r"</?\w+|\.png|(?<=: \")(polygon|mask|bitmap)(?=\",?\n)", lambda m: m[0].upper(), text
    )


@each_writer
def test_how_a_file_was_saved_changes_nothing(tmp_path, writer):
    scenes = random_scenes(random.Random(0))
    files = writer(scenes)
    shouted = {
        re.sub(r"\.\w+$", lambda m: m[0].upper(), n): upper_case(n, t) for n, t in files.items()
    }
    variants = [
        ({name: text.replace("\n", "\r\n\r\n") for name, text in files.items()}, "utf-8-sig"),
        ({name: text.replace("\n", " \r") for name, text in files.items()}, "utf-16"),
        ({name: other_separators(name, text) for name, text in files.items()}, "utf-8"),
        (shouted, "utf-8"),
    ]
    for place, (variant, encoding) in enumerate(variants):
        assert_read_back(write(tmp_path / str(place), scenes, variant, encoding), scenes, writer)


@each_writer
def test_damage_ends_in_a_reading_or_a_clear_error(tmp_path, writer):
    chance = random.Random(writer.__name__)
    scenes = random_scenes(chance)[:3]
    files = {name: text for name, text in writer(scenes).items() if text}
    pieces = ["null", "[]", "{}", '""', "-1", "1e999", "1e9", "NaN", "true", "0", "[[1]]", "x", ""]
    pieces += ["9" * 30, "\n", ",", "<", '"\\ud800"', '"\\u0000"']
    write(tmp_path, scenes, files)
    outcomes = set()
    for _ in range(60):
        name, text = chance.choice(list(files.items()))
        start, end = chance.choice(list(re.finditer(r'"[^"]*"|[\w.]+|\[[^\[\]]*]', text))).span()
        rest = text[end:] if chance.random() < 0.9 else ""
        (tmp_path / name).write_text(text[:start] + chance.choice(pieces) + rest, "utf-8")
        for task in (Boxes, Masks)[: 1 + (writer in WITH_OUTLINES)]:
            try:
                found = task(tmp_path)
            except DataError as error:
                assert str(tmp_path) in str(error)
            else:
                outcomes.add(task)
                assert len(set(found.classes)) == len(found.classes)
        (tmp_path / name).write_text(text, "utf-8")
    assert Boxes in outcomes


@each_writer
@pytest.mark.parametrize("task", [Boxes, Masks])
def test_git_lfs_pointers_are_named(tmp_path, writer, task):
    scenes = random_scenes(random.Random(0))
    files = dict.fromkeys(writer(scenes), LFS)
    message = refusal(task, write(tmp_path, scenes, files))
    assert "git lfs pull" in message
    assert any(f"{name}: is a Git LFS pointer" in message for name in files)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotations>&x;</annotations>', "entities"),
        ("a.xml", "<annotations>" + "<a>" * 10**6, "nests over 64"),
        ("images/图 0.a.xml", "<annotation>" + "<object>" * 10**6, "nests over 64"),
        ("a.json", '{"shape_attributes": ' + "[" * 10**6, "nests too deeply"),
        ("images/图 0.a.json", '{"shapes": ' + '{"a": ' * 10**6, "nests too deeply"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("task", [Boxes, Masks])
def test_entities_and_deep_nesting_are_refused(tmp_path, task, name, text, said):
    message = refusal(task, write(tmp_path, random_scenes(random.Random(0)), {name: text}))
    assert re.search(f"{name}: .*{said}", message)


def test_any_polygon_covers_the_pixels_that_the_coco_api_gives():
    chance = np.random.default_rng(0)
    differing = area = 0
    for _ in range(100):
        angles = np.sort(chance.uniform(0, 2 * np.pi, 9))
        radii, centre = chance.uniform(10, 45, 9), chance.uniform(10, 70, 2)
        points = (centre + np.c_[np.cos(angles), np.sin(angles)] * radii[:, None]).ravel().tolist()
        ours = shapes.draw(
            shapes.encode((90, 70), [(1, shapes.Shape(shapes.POLYGON, points))], (1, 1))
        )[0]
        theirs = coco_masks.decode(coco_masks.frPyObjects([points], 70, 90))[..., 0]
        differing, area = differing + (ours != theirs).sum(), area + theirs.sum()
        assert (ours != theirs).sum() < 40  # the API rounds the points to a fifth of a pixel
    assert differing < 0.01 * area
