"""Named validation sets, the test split and balanced classes, in the segmentation recipe."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mask_sets import loaded, read, scene, write_set
from segmentation.balanced_trainer import Noting

from robusttrain import DataError, load_config
from robusttrain.recipes.deeplab import DeepLab

TINY = ["options.backbone=test_resnet", "options.pretrained=false", "options.image_size=32"]
TINY += ["train.batch_size=4", "run.devices=1", "data.workers=0", "log.tensorboard=false"]
SEEDS = {"train": range(4), "val": [10, 11], "test": [20, 21, 22]}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_splits(root, *splits, **how):
    for split in splits:
        write_set(Path(root, split), seeds=SEEDS[split], **how)
    return root


def warnings(data):
    return [message for message, kind in data.dataset("test").split_notices if kind == "warning"]


def test_the_test_split_is_the_datas_own_whatever_validates():
    with_splits("data", *SEEDS)
    write_set(Path("other"), seeds=[30])
    for options, val in (({}, [10, 11]), ({"val_data": "other"}, [30])):
        data = read("data", **options)
        found = [sorted(loaded(data, [split])) for split in SEEDS]
        assert found == [[0, 1, 2, 3], val, [20, 21, 22]]
        assert not warnings(data)
    for data in (read("data", val_data="data/test"), read(with_splits("two", "train", "test"))):
        assert "All 3 images of the test split are already used for validation" in warnings(data)[0]


def test_an_image_that_is_listed_for_testing_and_for_more_is_scored_with_a_warning():
    write_set(Path("data"), seeds=range(7))
    for name, seeds in {"train": [0, 1, 2], "val": [3, 4], "test": [2, 4, 5, 6]}.items():
        Path(f"data/{name}.txt").write_text("".join(f"s{seed:02}\n" for seed in seeds))
    Path("data/images/s02.png").rename("blob")  # as in a store that names files by their content
    Path("data/images/s02.png").symlink_to(Path("blob").resolve())
    data = read("data")
    assert [sorted(loaded(data, [split])) for split in SEEDS] == [[0, 1, 2], [3, 4], [2, 4, 5, 6]]
    trained, validated = warnings(data)
    assert "1 of the 4 images of the test split are trained on too" in trained
    assert "1 of the 4 images of the test split are already used for validation" in validated


def test_a_test_split_that_is_missing_or_has_no_labels():
    with_splits("data", "train", "val")
    with pytest.raises(DataError, match=r"no labelled test split \(it has train, val\). Add one"):
        read("data").dataset("test")
    with_splits("data", "test", encode=lambda mask, _: np.full_like(mask, 255))
    with pytest.raises(DataError, match="every pixel of the 3 test masks is ignored"):
        read("data").dataset("test")
    with_splits("data", "test", encode=lambda mask, _: mask * 0)
    assert "Are their labels withheld?" in warnings(read("data"))[0]


def test_each_set_is_scored_on_its_own_masks():
    with_splits("data", *SEEDS)
    sets = {"val-a": [30], "val-b": [40, 41], "test": SEEDS["test"]}
    for name in "ab":
        write_set(Path(name), seeds=sets[f"val-{name}"])
    settings = [*TINY, "options.data=data", "options.val_data={a: a, b: b}", "run.dir=run"]
    settings += ["train.steps=1"]
    metrics = DeepLab(load_config("configs/deeplab.yaml", settings)).fit()
    assert next(iter(metrics)) == "val/a/miou"
    assert "test/miou" in DeepLab(load_config("run", ["eval.split=test"])).evaluate()
    for name, seeds in sets.items():
        record = json.loads(Path(f"run/evaluation-{name}.json").read_text())
        pixels = sum(np.bincount(scene(seed)[1].ravel()) for seed in seeds)
        assert np.sum(record["confusion"], axis=1).tolist() == pixels.tolist()
        assert {Path(one["name"]).stem for one in record["examples"]} == {f"s{n}" for n in seeds}


def test_balancing_draws_the_masks_with_a_rare_class_more():
    def rare_in_one(mask, seed):
        return mask if seed == 5 else mask * (seed > 0) % 2

    write_set(Path("data/train"), seeds=range(9), encode=rare_in_one)
    with_splits("data", "val")
    trainer = DeepLab({"options": {"data": "data", "balance_classes": True}})
    dataset = trainer.build_dataset("train")
    sampler = trainer.build_sampler(dataset)
    torch.manual_seed(0)
    drawn = Counter(Path(dataset.images[index]).stem for _ in range(500) for index in sampler)
    # The background is in 9 masks, class 1 in 8 and class 2 in one. s00 has only background.
    total = 1 + 7 * (9 / 8) ** 0.5 + 3
    assert drawn["s05"] / drawn.total() == pytest.approx(3 / total, rel=0.1)
    assert drawn["s00"] / drawn.total() == pytest.approx(1 / total, rel=0.2)


def test_a_balanced_run_draws_the_same_on_one_rank_and_on_two_through_a_kill(space):
    write_set(Path("data"), seeds=range(26), encode=lambda mask, seed: mask % (3 - (seed != 5)))
    settings = ["trainer=segmentation.balanced_trainer:Noting", "options.data=data"]
    settings += ["options.val_fraction=0", "options.image_size=32", "options.balance_classes=true"]
    settings += ["train.steps=24", "train.batch_size=12", "log.tensorboard=false"]
    Noting(load_config("config.yaml", [*settings, "run.devices=1", "run.dir=one"])).fit()
    output = space.fit(*settings)
    assert "2 3.85% -> 16.9%" in output
    assert len(space.events("restart")) == 1
    one, two = (
        "".join(file.read_text() for file in sorted(Path(run).glob("drawn-*"))).split()
        for run in ("one", "run")
    )
    assert one == two
    # Without balancing, no image comes twice in an epoch, and there are 12 epochs.
    assert one.count("5") > 2 * 12
