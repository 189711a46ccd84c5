"""Named validation sets, the test split and balanced classes, in the detection recipes."""

import json
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from box_sets import SCENES, Scene, as_read, stated, write, write_set
from tiny_detectors import SMALL
from torch.utils.data import ConcatDataset, Subset

from robusttrain import ConfigError, DataError, load_config
from robusttrain.recipes.detector import Detector
from robusttrain.recipes.rtdetr import RTDETR
from robusttrain.report.html import write_report
from robusttrain.vision import Boxes, DetectionData
from robusttrain.vision.deploy.check.inspection import inspect_data

CAT, DOG = (0, 10, 5, 30, 25), (1, 50, 10, 75, 35)
VAL = [Scene("v1", [CAT]), Scene("v2", [DOG])]
TEST = [Scene("t1", [DOG]), Scene("t2", [(1, 5, 5, 25, 30), (0, 40, 5, 70, 20)])]
QUICK = ["run.devices=1", "data.workers=0", "log.tensorboard=false", "options.image_size=64"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_splits(kind, root="data", **splits):
    for split, scenes in splits.items():
        write_set(Path(root), kind, scenes, split=split)
    return root


def said(data, split="test"):
    data.split(split)
    return [message for message, kind in data.split_notices(split) if kind == "warning"]


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "labelme", "lists", "manifest"])
def test_the_test_split_is_read_and_changes_no_other(kind):
    if kind == "lists":
        write_set(Path("data"), "voc", SCENES + VAL + TEST)
        for name, scenes in (("train", SCENES), ("val", VAL), ("test", TEST)):
            write(Path(f"data/ImageSets/Main/{name}.txt"), "\n".join(s.name for s in scenes))
    elif kind == "manifest":
        with_splits("yolo", one=SCENES, two=VAL, three=TEST)
        paths = "train: images/one\nval: images/two\ntest: images/three\n"
        write(Path("data/data.yaml"), f"{paths}names: [cat, dog]")
    else:
        with_splits(kind, train=SCENES, val=VAL, test=TEST)
    data = DetectionData("data")
    data.test = data.split("test")
    assert [as_read(data, split) for split in ("train", "val", "test")] == [
        stated(scenes) for scenes in (SCENES, VAL, TEST)
    ]
    assert not said(data)


def test_a_test_split_that_cannot_be_scored_or_is_no_longer_unseen():
    with_splits("coco", "none", train=SCENES, val=VAL)
    with pytest.raises(DataError, match=r"no labelled test split \(it has train, val\). Add one"):
        DetectionData("none").split("test")
    with_splits("coco", "bare", train=SCENES, val=VAL, test=[Scene("t")])
    with pytest.raises(DataError, match=r"none of the 1 images of the test split has a box.*Label"):
        DetectionData("bare").split("test")
    (message,) = said(DetectionData(with_splits("coco", "two", train=SCENES, test=TEST)))
    assert "All 2 images of the test split are already used for validation" in message
    with pytest.raises(DataError, match="are trained on"):
        DetectionData(with_splits("coco", "only", test=TEST)).split("test")
    write_set(Path("lists"), "voc", SCENES + VAL + TEST)
    for name, images in (("train", "a\nb"), ("val", "v1"), ("test", "a\nt1")):
        write(Path(f"lists/{name}.txt"), images)
    assert "1 of the 2 images of the test split are trained on" in said(DetectionData("lists"))[0]


def test_bccd_has_the_test_images_of_its_list(shared_data):
    (listed,) = (shared_data / "bccd").rglob("test.txt")
    data = DetectionData(shared_data / "bccd")
    test = data.split("test")
    assert sorted(Path(file).stem for file in test.files) == sorted(listed.read_text().split())
    labels = [next((shared_data / "bccd").rglob(f"{Path(f).stem}.xml")) for f in test.files]
    names = Counter(
        one.text for f in labels for one in ElementTree.parse(f).iterfind("object/name")
    )
    assert Counter(data.classes[label] for label in test.labels) == names


class Oracle(Detector):
    """Finds the coloured boxes of each image, so only the right truth gives a full score."""

    def eval_batch(self, model, batch):
        known = {"val/day": VAL, "val/night": SCENES, "test": TEST}[self.eval_set]
        rows = [torch.tensor(known[index].boxes).reshape(-1, 5) for index in batch.indices]
        found = [Boxes(r[:, 1:].numpy(), r[:, 0].numpy(), torch.ones(len(r)).numpy()) for r in rows]
        return {"detections": list(zip(batch.indices, found, strict=True))}


def test_each_set_is_scored_against_its_own_truth_and_has_its_own_files():
    with_splits(
        "coco", train=[Scene(name, [CAT]) for name in "xy"] + [Scene("z", [DOG])], test=TEST
    )
    write_set(Path("day"), "coco", VAL)
    write_set(Path("night"), "voc", SCENES)
    settings = [*QUICK, *(f"options.{key}={value}" for key, value in SMALL.items())]
    settings += ["options.data=data", "options.val_data.day=day", "options.val_data.night=night"]
    settings += ["run.dir=run", "train.steps=1", "train.batch_size=2"]

    def trainer(*more):
        return Oracle(load_config("configs/detector.yaml", [*settings, *more]))

    metrics = trainer().fit()
    assert [metrics["val/day/map"], metrics["val/night/map"]] == pytest.approx([1, 1])
    ids = {row["image_id"] for row in json.loads(Path("run/detections-val-night.json").read_text())}
    assert ids == {"a", "b"}
    kept = {file: file.read_bytes() for file in Path("run").glob("*-val-*.json")}
    assert len(kept) == 4
    assert trainer("eval.split=test").evaluate()["test/map"] == pytest.approx(1)
    assert {file: file.read_bytes() for file in kept} == kept
    write_report(Path("run"))
    page = Path("run/report.html").read_text()
    assert page.count("<h3>val/night</h3>") == 3
    assert page.count("<h3>test</h3>") == 1

    checked, _ = inspect_data(trainer(), None)
    sizes = {label: split["samples"] for label, split in checked["splits"].items()}
    assert sizes == {"train": 3, "val/day": 2, "val/night": 3}
    shutil.rmtree("night")
    with pytest.raises(ConfigError, match=r"options.val_data.night is 'night', which does not"):
        trainer()


@pytest.mark.parametrize("recipe", [Detector, RTDETR])
def test_balancing_draws_the_rare_class_more(recipe):
    scenes = [Scene(f"cat{n:02}", [CAT, (0, 40, 6, 61, 26)]) for n in range(15)]
    with_splits("coco", train=[*scenes, Scene("both", [CAT, DOG]), Scene("empty")], val=VAL)
    config = {"options": {"data": "data", "pretrained": False}}
    assert recipe(config).build_sampler(recipe(config).build_dataset("train")) is None
    config["options"]["balance_classes"] = True
    trainer = recipe(config)
    dataset = trainer.build_dataset("train")
    names = [Path(dataset.describe_sample(index)).stem for index in range(17)]
    sampler = trainer.build_sampler(dataset)
    torch.manual_seed(0)
    drawn = Counter(names[index] for _ in range(400) for index in sampler)
    # 16 images have a cat and 1 has a dog: it weighs sqrt(16), and the other 16 images 1 each.
    assert drawn.total() == 400 * 17
    assert drawn["both"] / drawn.total() == pytest.approx(4 / 20, rel=0.1)
    assert drawn["empty"] / drawn.total() == pytest.approx(1 / 20, rel=0.2)

    notices = []
    trainer.notify = lambda message, kind: notices.append(message)
    trainer.build_sampler(dataset)
    assert "dog 5.88% -> 20%, cat 94.1% -> 95%" in notices[0]
    joined = ConcatDataset([Subset(dataset, [16, 2, 0]), Subset(dataset, [5, 3])])
    assert trainer.build_sampler(joined).weights.tolist() == [1, 1, 2, 1, 1]
    with pytest.raises(ConfigError, match=r"cannot tell the classes in a list.*build_sampler"):
        trainer.build_sampler([1, 2])
