"""`predict` on videos, which the tests write themselves."""

import json
import os
import shutil
import struct
import sys
import wave
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from robusttrain import ConfigError
from robusttrain.vision import Boxes, Predictor
from robusttrain.vision.deploy import outputs
from robusttrain.vision.deploy.inputs import find_inputs
from robusttrain.vision.deploy.predictor import ClipPredictor

cv2 = pytest.importorskip("cv2")

pytestmark = pytest.mark.usefixtures("command")  # for its working directory


def write_video(name, frames, codec="FFV1", rate=12.5, backend=cv2.CAP_FFMPEG):
    Path(name).parent.mkdir(exist_ok=True)
    size = frames[0].shape[1::-1]
    writer = cv2.VideoWriter(name, backend, cv2.VideoWriter.fourcc(*codec), rate, size)
    for frame in frames:
        writer.write(frame[:, :, ::-1].copy())
    writer.release()
    return Path(name)


def read_video(name):
    capture, frames = cv2.VideoCapture(f"./{name}"), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[:, :, ::-1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


def noise(count, height=48, width=64):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def scenes(trained):
    files = sorted((trained.data / "val/images").iterdir())[:3]
    return [np.array(Image.open(file).resize((80, 64))) for file in files]


def read_results():
    index = json.loads(Path("predictions/predictions.json").read_text("utf-8"))
    files = [Path("predictions", video["results"]) for video in index["videos"]]
    return index, *[list(map(json.loads, file.read_bytes().splitlines())) for file in files]


class Corner(Predictor):
    """A task of the user's own: the brightness of the top left corner, as text."""

    def __init__(self):
        super().__init__(torch.nn.Identity(), {})

    def predict(self, image):
        return "bright" if image[:8, :8].mean() > 200 else "dark"


def predict(source, predictor=None):
    inputs = find_inputs(Path(source), Path("predictions"), False, False)
    outputs.predict_files(predictor or Corner(), inputs, Path("predictions"), {}, {})
    return read_results()


def test_boxes_are_those_of_each_frame(detector, command, monkeypatch):
    monkeypatch.setattr(outputs, "_PROGRESS_SECONDS", 0)
    frames, predictor = scenes(detector), Predictor.load(detector.run)
    write_video("a.mkv", frames).rename("12:30 猫%d.MKV")
    done = command("predict", detector.run, "12:30 猫%d.MKV", "--threshold", 0.1)

    assert done.status == 0, done.text
    assert "Predicted 2 frames of 12:30" in done.text
    index, lines = read_results()
    (video,) = index["videos"]
    assert (index["complete"], video["complete"], video["frames"]) == (True, True, 3)
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (1, 0.08), (2, 0.16)]
    assert video["box_count"] == sum(len(line["boxes"]) for line in lines) > 0
    shown, rate = read_video(f"predictions/{video['overlay']}")
    assert rate == video["fps"] == 12.5
    for frame, line, picture in zip(frames, lines, shown, strict=True):
        boxes = predictor(frame, threshold=0.1)
        np.testing.assert_allclose([box["xyxy"] for box in line["boxes"]], boxes.xyxy, atol=1e-3)
        drawn = predictor.draw(frame, boxes).astype(int)
        assert abs(picture - drawn).mean() < abs(picture - frame.astype(int)).mean()


def test_masks_are_those_of_each_frame_and_replace_earlier_ones(segmenter, command):
    frames, predictor = scenes(segmenter), Predictor.load(segmenter.run)
    for count in (3, 2):  # the results lie inside the input folder, and must not be read
        write_video("a.mkv", frames[:count])
        assert command("predict", segmenter.run, ".", "--tile", 48).status == 0

    index, lines = read_results()
    assert (index["images"], [video["file"] for video in index["videos"]]) == ([], ["a.mkv"])
    assert len(os.listdir(f"predictions/{index['videos'][0]['masks']}")) == 2
    for frame, line in zip(frames[:2], lines, strict=True):
        mask = np.array(Image.open(f"predictions/{line['mask']}"))
        np.testing.assert_array_equal(mask, predictor(frame, tile=48))
        assert (mask != predictor(frame)).any()


def test_a_video_among_images_needs_a_flag_and_damage_fails_the_command(segmenter, command):
    whole = write_video("in/a.mkv", noise(4)).read_bytes()
    Path("in/a.mkv").write_bytes(whole[: len(whole) * 2 // 3])
    shutil.copy(segmenter.data / "val/images/20.png", "in/a.png")
    done = command("predict", segmenter.run, "in")
    assert (done.status, "--include-videos" in done.text) == (0, True)
    assert read_results()[0]["passed_over"]["videos"] == ["a.mkv"]

    done = command("predict", segmenter.run, "in", "--include-videos")
    assert (done.status, "a.mkv: is truncated" in done.text) == (2, True)
    index, lines = read_results()
    assert (index["images"][0]["mask"], len(lines)) == ("masks/a.png", 2)


def test_a_phones_rotation_is_applied():
    frames = np.zeros((2, 48, 64, 3), np.uint8)
    frames[:, -16:, :16] = 255  # a quarter turn clockwise brings it to the top left
    content = bytearray(write_video("a.mov", frames, "mp4v").read_bytes())
    matrix = content.index(b"tkhd") + 44
    struct.pack_into(">9i", content, matrix, 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    Path("a.mov").write_bytes(content)
    index, lines = predict("a.mov")

    assert [line["prediction"] for line in lines] == ["bright"] * 2
    assert (index["videos"][0]["height"], index["videos"][0]["width"]) == (64, 48)
    assert read_video("predictions/overlays/a.mp4")[0][0].shape == (64, 48, 3)


def test_an_odd_size_loses_no_pixel():
    write_video("a.avi", noise(2, 47, 63), "MJPG", 10, cv2.CAP_OPENCV_MJPEG)
    (video,) = predict("a.avi")[0]["videos"]
    assert (video["height"], video["width"]) == (47, 63)
    assert read_video("predictions/overlays/a.mp4")[0][0].shape == (48, 64, 3)


@pytest.mark.parametrize("rate", [30000 / 1001, 239.123])
def test_the_frame_rate_is_kept(rate):
    content = bytearray(write_video("a.avi", noise(3), "MJPG").read_bytes())
    struct.pack_into("<2I", content, content.index(b"vids") + 20, 1001, round(1001 * rate))
    Path("a.avi").write_bytes(content)
    predict("a.avi")
    assert read_video("predictions/overlays/a.mp4")[1] == pytest.approx(rate, abs=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8():
    name = os.fsdecode("猫.mkv".encode("gbk") + b"\xff.mkv")
    write_video("a.mkv", noise(2)).rename(name)
    (video,) = predict(name)[0]["videos"]
    assert (video["file"], video["frames"]) == (name, 2)
    assert Path("predictions", video["overlay"]).stat().st_size > 0


@pytest.mark.parametrize(
    ("name", "codec", "damage"),
    [
        ("a.mkv", "FFV1", "cut"),
        ("a.avi", "MJPG", "cut between frames"),
        ("a.ts", "mpg2", "cut in the last packet"),
        ("a.mp4", "mp4v", "hole"),
    ],
)
def test_a_damaged_video_is_reported_and_keeps_its_other_frames(name, codec, damage):
    whole = write_video(name, noise(30), codec, 25).read_bytes()
    assert predict(name)[0]["unreadable"] == []
    half = len(whole) // 2
    damaged = {
        "cut": whole[:half],
        "cut between frames": whole[: whole.find(b"00dc", half)],
        "cut in the last packet": whole + whole[:100],
        "hole": whole[:half] + bytes(half // 4) + whole[half + half // 4 :],
    }
    Path(name).write_bytes(damaged[damage])
    index, lines = predict(name)

    assert "is truncated" in index["unreadable"][0]["error"]
    assert index["videos"][0]["complete"] is False
    assert len(read_video("predictions/overlays/a.mp4")[0]) == len(lines) > 5
    if damage == "hole":
        assert lines[-1]["time"] == pytest.approx(29 / 25)


def test_a_program_stream_is_not_taken_for_a_cut_transport_stream():
    whole = bytearray(write_video("a.vob", noise(30), "mpg2", 25).read_bytes())
    assert len(whole) % 188 and len(whole) % 192 and len(whole) % 204
    whole[4] = 0x47  # here the clock's top bits; in a transport stream, the start of a packet
    Path("a.mpg").write_bytes(whole)
    index, lines = predict("a.mpg")
    assert (index["unreadable"], len(lines)) == ([], 30)


def test_files_without_frames_are_explained_and_the_others_predicted():
    whole = write_video("in/whole.mp4", noise(4), "mp4v").read_bytes()
    Path("in/cut.mp4").write_bytes(whole[: len(whole) // 2])
    Path("in/empty.mp4").touch()
    with wave.open("in/sound.avi", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    index, lines = predict("in")

    cut, empty, sound = (entry["error"] for entry in index["unreadable"])
    assert "the index of its frames is missing" in cut
    assert "is empty" in empty
    assert "sound" in sound.partition(": ")[2]
    assert (len(lines), os.listdir("predictions/overlays")) == (4, ["whole.mp4"])


def test_a_playlist_opens_nothing_else():
    write_video("other.mkv", noise(2))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    assert "playlist" in predict("list.mp4")[0]["unreadable"][0]["error"]


def test_a_full_disk_is_not_a_success():
    resource = pytest.importorskip("resource")
    write_video("a.mkv", noise(10, 256, 256))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(ConfigError, match="the disk may be full"):
            predict("a.mkv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_results()[0]["complete"] is False


def test_ctrl_c_leaves_a_video_that_plays():
    class Interrupted(Corner):
        calls = 0

        def predict(self, image):
            self.calls += 1
            if self.calls == 6:
                raise KeyboardInterrupt
            return super().predict(image)

    write_video("a.mkv", noise(10))
    with pytest.raises(KeyboardInterrupt):
        predict("a.mkv", Interrupted())

    index, lines = read_results()
    assert (index["complete"], index["videos"][0]["complete"]) == (False, False)
    assert len(read_video("predictions/overlays/a.mp4")[0]) == len(lines) == 5


def test_frames_and_results_are_not_kept():
    class Counting(Corner):
        def predict(self, image):
            result = np.array([sum(ref() is not None for ref in given)])
            given.extend(map(weakref.ref, (image, result)))
            return result

    given = []
    write_video("a.mkv", noise(60))
    index, lines = predict("a.mkv", Counting())

    assert 0 < max(line["prediction"][0] for line in lines) <= 10
    assert "overlay" not in index["videos"][0]  # numbers cannot be drawn
    assert os.listdir("predictions/overlays") == []


def test_a_memory_follows_each_video_from_its_start():
    class Adding(ClipPredictor):
        total = 1000.0

        def reset(self):
            self.total = 0.0

        def detect(self, image):
            self.total += float(image[0, 0, 0])
            return Boxes(np.array([[0, 0, self.total, 1]]), np.array([0]), np.array([1.0]))

    for name in ("in/a.mkv", "in/b.mkv"):
        write_video(name, [np.full((48, 64, 3), value, np.uint8) for value in (1, 2, 4)])
    _, *videos = predict("in", Adding(torch.nn.Identity(), {}))
    assert [[line["boxes"][0]["xyxy"][2] for line in lines] for lines in videos] == [[1, 3, 7]] * 2


def test_nothing_of_the_users_is_overwritten():
    write_video("a.mkv", noise(2))
    Path("predictions/frames").mkdir(parents=True)
    with pytest.raises(ConfigError, match="frames: exists, and is not from predict"):
        predict("a.mkv")
    Path("predictions/frames").rmdir()
    predict("a.mkv")
    with pytest.raises(ConfigError, match="overwritten by its own results"):
        predict("predictions/overlays/a.mp4")


def test_only_videos_need_the_extra(monkeypatch):
    write_video("in/a.mkv", noise(2))
    Image.fromarray(noise(1)[0]).save("in/b.png")
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ConfigError, match="pip install opencv-python-headless"):
        predict("in/a.mkv")
    assert len(predict("in")[0]["images"]) == 1
