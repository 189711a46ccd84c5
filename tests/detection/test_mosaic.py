"""Mosaic and mixup: the boxes stay on their objects, and a bad partner is blamed for itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from box_sets import COLORS, Scene, write_set
from harness import PYTHON
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from robusttrain.data.reading import Reader
from robusttrain.data.sampling import Choice, Draw, Request
from robusttrain.vision import DetectionData, DetectionDataset, MosaicAugmentation, Sizing
from robusttrain.vision.datasets.images import open_rgb, read_image
from robusttrain.vision.detection import mosaic

SCENES = [
    Scene("a", [(0, 20, 10, 60, 50), (1, 100, 20, 150, 70)], (160, 80)),
    Scene("b", [(1, 20, 100, 120, 200)], (150, 300)),
    Scene("c", [(0, 5, 5, 30, 30)], (40, 40)),
    Scene("d", [], (90, 60)),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mosaic")
    for split in ("train", "val"):
        write_set(folder, "coco", SCENES, split=split)
    return DetectionData(folder)


def samples(data, count, progress=0.0, **settings):
    settings = {"color": 0, "mixup": 0, **settings}
    dataset = DetectionDataset(data, "train", Sizing(128), MosaicAugmentation(**settings))
    dataset.set_progress(progress)
    for seed in range(count):
        torch.manual_seed(seed)
        yield dataset[seed % len(dataset)]


@pytest.mark.parametrize(("is_mosaic", "mixup"), [(1, 0), (1, 1), (0, 1)])
def test_the_boxes_cover_their_objects_and_nothing_else(data, monkeypatch, is_mosaic, mixup):
    monkeypatch.setattr("robusttrain.vision.detection.augmentation._LEAST_VISIBLE_SHARE", 0)
    counts = []
    for sample in samples(data, 60, mosaic=is_mosaic, mixup=mixup, vertical_flip=0.5):
        assert sample.image.shape == (3, 128, 128)
        counts.append(len(sample.objects))
        for label, color in enumerate(COLORS):
            # The padding's colour has 124 of red. Mixup halves each image's.
            strength = sample.image[np.argmax(color)].numpy()
            covered = np.zeros(strength.shape, bool)
            for box in sample.objects.xyxy[sample.objects.labels == label]:
                left, top, right, bottom = np.rint(box).astype(int)
                inner = strength[top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0)]
                assert (inner > (120 if mixup else 240)).all()
                covered[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
            assert (strength[~covered] > 185).sum() <= 3
    assert max(counts) > 2, "no partner was drawn"


def test_a_sample_follows_from_its_seed_alone(data):
    first, again = (list(samples(data, 8, color=1, mixup=0.5)) for _ in range(2))
    assert all(torch.equal(a.image, b.image) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].image, first[4].image)


def test_near_the_end_samples_are_single_images(data):
    plain = DetectionDataset(data, "train", Sizing(128))
    for index, sample in enumerate(samples(data, 4, 0.9, mixup=1, flip=0, strong_until=0.9)):
        assert torch.equal(sample.image, plain[index].image)


def test_colour_jitter_is_mild(data):
    pairs = zip(samples(data, 12, flip=0), samples(data, 12, flip=0, color=1), strict=True)
    changes = [(a.image.float() - b.image).abs().mean() for a, b in pairs]
    assert min(changes) > 0 and max(changes) < 40


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_smaller_and_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Scene("a", [(0, 80, 40, 400, 200)], (803, 405)).picture().save(tmp_path / "a.jpg", exif=exif)
    small, whole = open_rgb(tmp_path / "a.jpg", shrink=5), read_image(tmp_path / "a.jpg")
    assert small.size == ((201, 102) if orientation == 1 else (102, 201))
    expected = np.array(Image.fromarray(whole).resize(small.size), float)
    assert abs(expected - np.array(small)).mean() < 6


class FirstTwo:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize(
    ("wrap", "chosen", "expected"),
    [
        (lambda d: d, None, "abcd"),
        (lambda d: Subset(d, [3, 1]), None, "bd"),
        (lambda d: Subset(ConcatDataset([Subset(d, [2]), range(5), d]), [0, 6, 9]), None, "acd"),
        (lambda d: d, [0, 2], "ac"),
        (lambda d: Subset(d, [3, 1, 2]), [0, 2], "cd"),
        (FirstTwo, None, "abcd"),
    ],
)
def test_held_out_images_are_no_partners_or_else_it_warns(
    data, monkeypatch, wrap, chosen, expected
):
    seen = set()
    monkeypatch.setattr(mosaic, "open_rgb", lambda f, **_: seen.add(Path(f).stem) or open_rgb(f))
    dataset = DetectionDataset(data, "train", Sizing(64), MosaicAugmentation(mixup=1))
    reader = Reader(wrap(dataset), lambda samples, split: samples, "train", seed=0, rank=0)
    for epoch in range(8):
        choice = chosen and Choice([Draw(key, key, epoch) for key in chosen], [[0]])
        fetched = reader.read(choice.request(epoch) if choice else Request(epoch, [[0]]), {})
    assert "".join(sorted(seen)) == expected
    assert ["leak into training" in text for text in fetched.notices] == [True] * (wrap is FirstTwo)


def test_a_partner_that_is_broken_or_stalls_is_named_and_costs_no_other_sample(space):
    scenes = [Scene(f"{number:02}", SCENES[0].boxes, (160, 80)) for number in range(12)]
    write_set(space.folder / "data", "coco", scenes, split="train")
    write_set(space.folder / "data", "coco", scenes[:2], split="val")
    shutil.copy(Path(__file__).with_name("detection_trainers.py"), space.folder)
    settings = ["trainer=detection_trainers:SpoiltYOLO", "options.data=data", "run.dir=run"]
    settings += ["options.image_size=64", "train.batch_size=4", "train.epochs=1", "run.devices=1"]
    settings += ["data.workers=0", "data.shuffle=false", "guards.max_bad_samples=2"]
    settings += [
        "guards.hang_timeout=3",
        "options.augment.strong_until=1",
        "log.report=false",
        "log.tensorboard=false",
    ]
    output = space.launch([*PYTHON, "fit", "configs/yolo.yaml", *settings]).finish()

    (warning,) = space.events("warning")
    assert "10.png is left out of mosaics" in warning["message"]
    assert [Path(event["file"]).name for event in space.events("bad_sample")] == [
        "10.png",
        "11.png",
    ]
    stalls = [event["message"] for event in space.events("sample_stalled")]
    assert len(stalls) == 2 and all("sample 11" in text and "11.png" in text for text in stalls)
    assert space.events("sample_stalled")[0]["step"] < 2, "it did not stall as a partner"
    assert "Traceback" not in output
