"""Small labelled folders, a short real run on each, and commands run in this process."""

import contextlib
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from once import made_once
from PIL import Image

from robusttrain import load_config
from robusttrain.cli.main import main
from robusttrain.launch.job import import_trainer
from robusttrain.rundir import console

QUICK = ["options.pretrained=false", "train.batch_size=4", "data.workers=0", "run.devices=1"]
COLORS = [(220, 40, 40), (40, 200, 220)]


def scene(seed):
    """A picture of its own size with two blocks, their mask and their corners."""
    random = np.random.default_rng(seed)
    height, width = random.integers(60, 90, 2)
    image = random.integers(0, 70, (height, width, 3), dtype=np.uint8)
    mask, corners = np.zeros((height, width), np.uint8), []
    for label, color in enumerate(COLORS):
        x, y = random.integers(0, 8) + label * width // 2, random.integers(0, height - 30)
        right, bottom = x + random.integers(16, 23), y + random.integers(18, 30)
        image[y:bottom, x:right], mask[y:bottom, x:right] = color, label + 1
        corners.append([int(x), int(y), int(right), int(bottom)])
    return image, mask, corners


def write_split(folder, seeds, with_boxes):
    coco = {"categories": [{"id": 3, "name": "red"}, {"id": 7, "name": "青"}]}
    coco |= {"images": [], "annotations": []}
    (folder / "images").mkdir(parents=True)
    for seed in seeds:
        image, mask, corners = scene(seed)
        Image.fromarray(image).save(folder / "images" / f"{seed}.png")
        if not with_boxes:
            (folder / "masks").mkdir(exist_ok=True)
            Image.fromarray(mask).save(folder / "masks" / f"{seed}.png")
        size = {"height": len(image), "width": image.shape[1]}
        coco["images"].append({"id": seed, "file_name": f"images/{seed}.png", **size})
        for category, (x, y, right, bottom) in zip((3, 7), corners, strict=True):
            box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y)}
            ids = {"id": 10 * seed + category, "image_id": seed, "category_id": category}
            coco["annotations"].append({**ids, **box, "iscrowd": 0})
    if with_boxes:
        (folder / "annotations.json").write_text(json.dumps(coco))


def trained(tmp_path_factory, config, with_boxes, settings):
    """A finished run and its data, made once for all tests. Only read them."""

    def train(root):
        write_split(root / "data/train", range(1, 13), with_boxes)
        write_split(root / "data/val", range(20, 25), with_boxes)
        overrides = [f"options.data={root / 'data'}", f"run.dir={root / 'run'}", *QUICK, *settings]
        overrides += ["train.precision=fp32", "eval.every_steps=1000", "options.image_size=64"]
        loaded = load_config(config, overrides)
        return {"arguments": [config, *overrides], "metrics": import_trainer(loaded)(loaded).fit()}

    root, result = made_once(tmp_path_factory, config, train)
    return SimpleNamespace(data=root / "data", run=root / "run", **result)


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    settings = ["train.steps=40", "options.backbone=test_resnet"]
    return trained(tmp_path_factory, "deeplab", False, settings)


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    settings = ["train.steps=30", "options.backbone=resnet10t", "options.width=64"]
    settings += ["options.head_depth=1", "optim.ema_decay=null"]
    return trained(tmp_path_factory, "detector", True, settings)


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Like `cli`, but in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        console.flush()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, text=out + err)

    yield run
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(Exception):  # some modules compute their attributes, and fail
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
