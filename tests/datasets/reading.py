"""Read a folder for either task, and follow the advice of a message."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from robusttrain import DataError
from robusttrain.vision import DetectionData, SegmentationData


class Boxes:
    """`objects` maps each image's path within the folder to its (class, corners)."""

    def __init__(self, root, **options):
        self.data = data = DetectionData(root, **options)
        self.classes, self.findings = data.classes, {one.kind: one for one in data.findings}
        self.objects, self.splits = {}, {}
        for split, part in (("train", data.train), ("val", data.val)):
            self.splits[split] = [Path(x).relative_to(root).as_posix() for x in part.files]
            for index, name in enumerate(self.splits[split]):
                found = part.objects(index)
                corners = part.boxes[part.rows(index)].round(3).tolist()
                names = [data.classes[label] for label in found.labels]
                self.objects[name] = list(zip(names, map(tuple, corners), strict=True))


class Masks:
    """`images` and `masks` map each image's path within the folder to what the model gets."""

    def __init__(self, root, **options):
        self.data = data = SegmentationData(SimpleNamespace(data=str(root), **options))
        self.classes = data.classes
        self.findings = {one.kind: one for one in data.dataset("train").audit().findings}
        self.images, self.masks, self.splits = {}, {}, {}
        for split in ("train", "val"):
            dataset = data.dataset(split)
            self.splits[split] = list(dataset.images) if dataset else []
            for index, name in enumerate(self.splits[split]):
                self.images[name], self.masks[name] = map(np.asarray, dataset.load(index))


def sizes(found):
    return len(found.splits["train"]), len(found.splits["val"])


def refusal(task, root, **options):
    with pytest.raises(DataError) as caught:
        task(root, **options)
    return str(caught.value)


def advice(message):
    """Each `options.key=value` of a message, as a command line would give it."""
    found = re.findall(r"options\.(\w+)=('[^']*'|\[[^]]*]|[\w/]+)", message)
    return [{key: yaml.safe_load(value)} for key, value in found]
