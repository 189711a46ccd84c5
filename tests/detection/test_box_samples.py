"""Boxes stay on their objects through resizing and augmentation."""

import pickle

import numpy as np
import pytest
import torch
from box_sets import SCENES, Scene, write_set

from robusttrain.vision import BoxAugmentation, DetectionData, DetectionDataset, Sizing

MIXED = [*SCENES, Scene("tall", [(0, 60, 90, 240, 420)], (300, 600)), Scene("thin", [], (200, 1))]
EVERYTHING = {
    "vertical_flip": 0.5,
    "color": 0,
    "zoom_out": 0.5,
    "iou_crop": 0.7,
    "scales": (0.7, 1.3),
}


@pytest.fixture
def data(tmp_path):
    return DetectionData(write_set(tmp_path, "coco", MIXED), val_fraction=0)


@pytest.mark.parametrize("sizing", [Sizing(100), Sizing(100, stretch=True)])
def test_augmented_boxes_hug_their_objects(data, sizing):
    dataset = DetectionDataset(data, "train", sizing, BoxAugmentation(**EVERYTHING))
    torch.manual_seed(0)
    seen = set()
    for index in list(range(len(dataset))) * 20:
        sample = dataset[index]
        assert sample.image.dtype == torch.uint8
        assert sample.canvas == (128, 128)
        assert max(sample.image.shape) <= 128
        for box, label in zip(sample.objects.xyxy, sample.objects.labels, strict=True):
            channel = sample.image[2 * label].int() - sample.image[1].int()
            rows, columns = np.nonzero(channel.numpy() > 100)
            extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            np.testing.assert_allclose(box, extent, atol=2)
            seen.add(tuple(box))
    assert len(seen) > 40


def test_only_flips_are_left_near_the_end(data):
    plain = DetectionDataset(data, "train", Sizing(160))
    assert plain[0].objects.xyxy.tolist() == [[20, 10, 60, 50], [100, 20, 150, 70]]
    dataset = DetectionDataset(data, "train", Sizing(160), BoxAugmentation(flip=1, color=1))
    assert not torch.equal(dataset[0].image, plain[0].image.flip(2))
    dataset.set_progress(0.75)
    assert torch.equal(dataset[0].image, plain[0].image.flip(2))


def test_workers_get_arrays_and_no_object_per_image(tmp_path):
    def objects_sent(count):
        scenes = [Scene(str(index), SCENES[0].boxes[: index % 3]) for index in range(count)]
        data = DetectionData(write_set(tmp_path / str(count), "coco", scenes), val_fraction=0)
        dataset = DetectionDataset(data, "train", Sizing(64))
        return len(pickle.dumps(dataset, protocol=5, buffer_callback=lambda buffer: None))

    assert objects_sent(60) - objects_sent(6) < 40
