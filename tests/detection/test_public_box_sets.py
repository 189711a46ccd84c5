"""Other people's detection sets, read as they were published."""

import numpy as np
import pytest
from box_sets import as_read, counts

from robusttrain.errors import DataError
from robusttrain.vision import DetectionData
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats.choice import read_labels
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.vision.datasets.walk import list_files

YOLO_BOXES = {"1": [("label_2", 0, 2, 4, 4), ("label_4", 3, 3, 5, 6)]}
TREES = {
    "coco/coco_instances": {"a": [("b", 2, 2, 5, 3)]},
    "voc/voc_dataset1": {"2007_000001": [("cat", 1, 2, 3, 4), ("person", 4, 5, 6, 7)]},
    "voc/voc_dataset3": {"2007_000001": [("cat", 1, 2, 3, 4)]},
    "yolo/yolo": YOLO_BOXES,
    "yolo/yolov8_detection": YOLO_BOXES,
    "yolo/yolov8_detection_with_list_of_imgs": YOLO_BOXES,
    "yolo/yolov8_detection_with_list_of_names": YOLO_BOXES,
    "yolo/yolov8_detection_with_subset_txt": YOLO_BOXES,
    "yolo/yolov8_segmentation": {"1": [("label_2", 1.5, 1, 6, 5), ("label_4", 3, 1.5, 6, 7.5)]},
}


@pytest.mark.parametrize("tree", TREES)
def test_layouts(shared_data, tree):
    assert as_read(DetectionData(shared_data / "layouts" / tree)) == TREES[tree]


def test_a_tree_without_images_has_its_boxes_read_but_cannot_be_trained_on(shared_data):
    root = shared_data / "layouts/voc/voc_dataset2"
    labels = read_labels(DataFolder(list_files(root), ReadSettings()), None, [])
    assert {record.id: (record.names, record.boxes) for record in labels.records} == {
        "@": ([], []),
        "a": (["background"], [(1, 2, 4, 6)]),
        "b": (["aeroplane"], [(2, 2, 7, 6)]),
        "c": (["bicycle"], [(3, 1, 11, 6)]),
        "d": (["bird"], [(4, 4, 8, 8)]),
    }
    with pytest.raises(DataError, match="none of the 5 labelled images"):
        DetectionData(root)


def test_bccd(shared_data):
    data = DetectionData(shared_data / "bccd")
    assert (len(data.train), len(data.val)) == (205, 87)
    assert counts(data) == {"foreign_path": 364, "empty_box": 2}
    for split in ("train", "val"):
        for name, boxes in as_read(data, split).items():
            text = (shared_data / f"bccd/Annotations/{name}.xml").read_text()
            assert text.count("<object>") - len(boxes) == (name[-3:] in ("338", "343"))


def test_chess(shared_data):
    data = DetectionData(shared_data / "chess")
    assert len(data.train) + len(data.val) == 29
    assert data.category_ids == list(range(1, 14))
    assert {"zero_id", "unused_category"} <= counts(data).keys()
    assert len(np.concatenate([data.train.boxes, data.val.boxes])) == 376
