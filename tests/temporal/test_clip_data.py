"""How the images of a folder become clips."""

import numpy as np
import pytest
from PIL import Image

from robusttrain.vision import ClipData
from robusttrain.vision.datasets.boxes.demo_clips import write_clips
from robusttrain.vision.datasets.clips import find_clips


@pytest.mark.parametrize(
    ("files", "clips"),
    [
        ("a/10.jpg a/2.png b/1.jpg b/0.jpg", {"a/*": [1, 0], "b/*": [3, 2]}),
        ("c2_01.jpg c1_02.jpg c1_01.jpg", {"c1_*": [2, 1], "c2_*": [0]}),
        ("ulm_3_left8bit.png ulm_1_left8bit.png", {"ulm_*_left8bit": [1, 0]}),
        ("f9_jpg.rf.0a1b.jpg f8_jpg.rf.77fe.jpg", {"f*": [1, 0]}),
        ("cat.jpg dog.jpg", {"cat": [0], "dog": [1]}),
    ],
)
def test_names_give_the_clips_and_their_order(files, clips):
    assert find_clips(files.split()) == clips


def write_yolo(root, frames):
    """`frames` maps a name to its class, or to its class and its side."""
    for shade, (name, value) in enumerate(frames.items()):
        label, side = value if isinstance(value, tuple) else (value, 32)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", (side, side), (shade, 0, 0))
        picture.paste("green", (0, 0, 8, 8))
        picture.save(root / f"{name}.png")
        (root / f"{name}.txt").write_text(f"{label} 0.5 0.5 0.2 0.2\n")
    return root


def names(data, split):
    return [file.removeprefix(f"{data.path}/")[:-4] for file in data.split(split).files]


def said(data, **limits):
    lines = []
    data.announce(lambda message, kind: lines.append(message), **limits)
    return "\n".join(lines)


def test_whole_clips_are_held_out_and_frames_come_in_order(tmp_path):
    clips = {clip: [f"{clip}/{n}" for n in (1, 2, 10)] for clip in "abcde"}
    data = ClipData(write_yolo(tmp_path, {name: 0 for clip in clips.values() for name in clip}))

    held = names(data, "val")[0][0]
    assert names(data, "val") == clips.pop(held)
    assert names(data, "train") == [name for clip in clips.values() for name in clip]
    assert data.split("train").clip_ids.tolist() == np.repeat(range(4), 3).tolist()
    assert "Clips in train (4, of 3 to 3 frames" in said(data)
    assert f"{held}/*" in said(data)
    assert not data.findings


def test_of_a_single_clip_the_end_is_held_out(tmp_path):
    data = ClipData(write_yolo(tmp_path, {f"f{n}": 0 for n in range(1, 16)}))
    assert names(data, "val") == ["f13", "f14", "f15"]
    assert names(data, "train") == [f"f{n}" for n in range(1, 13)]


def test_photographs_are_not_taken_for_clips_in_silence(tmp_path):
    photos = {"cat": 0, "dog": 0, "img1": (0, 32), "img2": (0, 40), "img3": (0, 48)}
    data = ClipData(write_yolo(tmp_path, photos), val_fraction=0)
    found = {finding.kind: list(finding.files) for finding in data.findings}
    assert found == {"short_clip": ["cat", "dog"], "mixed_clip": ["img*"]}
    assert "more than options.instances=0 can hold" in said(data, instances=0)


def test_balancing_repeats_whole_clips(tmp_path):
    frames = {f"{clip}/{n}": int(clip == "e") for clip in "abcde" for n in range(3)}
    data = ClipData(write_yolo(tmp_path, frames), val_fraction=0, balance_classes=True)
    assert names(data, "train") == [*frames, "e/0", "e/1", "e/2"]
    assert data.split("train").clip_ids.tolist() == np.repeat(range(6), 3).tolist()


def test_a_test_split_is_read_as_clips_whose_hidden_boxes_count(tmp_path):
    write_clips(tmp_path, {"train": 1, "val": 1, "test": 2})
    data = ClipData(tmp_path)
    frames = data.split("test")
    lines = " ".join(message for message, _ in data.split_notices("test"))
    assert (frames.hidden.any(), frames.flags.any()) == (True, False)
    assert "Clips in test (2," in lines
    assert "ignored in scoring" not in lines + said(data)
