"""Changed code, changed labels and settings that nothing reads are named, and nothing else is."""

import dataclasses
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import faults
from PIL import Image
from subjects import Toy

from robusttrain import load_config
from robusttrain.engine import fingerprints
from robusttrain.engine.unused_keys import announcing_unused
from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector

MINE = """
import json
from helpers import SCALE
from subjects import Faulty

class Mine(Faulty):
    def build_dataset(self, split):
        dataset = super().build_dataset(split)
        dataset.labels = json.load(open("labels.json")) if split == "train" else []
        dataset.ranks = self.world_size
        return dataset

    def build_optimizer(self, model):
        import torch
        return torch.optim.SGD(model.parameters(), lr=0.1)
"""
DATA = Path(__file__).parents[1] / "project" / "release-0.1" / "data"


def test_a_resume_and_a_repeat_say_what_changed_and_go_on(space):
    settings = "trainer=mine:Mine", faults("SIGKILL@step:2:1", "SIGTERM@step:5:0")
    space.write("mine.py", MINE)
    space.write("helpers.py", "SCALE = 1")
    space.write("labels.json", str([0] * 26))
    output = space.fit(*settings, status=75)
    assert output.count("optim.lr is set, but not used: Mine.build_optimizer") == 1
    assert space.events("restart")
    assert not space.events("changed")

    space.write("mine.py", MINE.replace("lr=0.1)", "lr=0.25)").replace("json\n", "json  # I/O\n"))
    assert "Resuming from step 6" in space.fit(*settings, "run.devices=1")
    (event,) = space.events("changed")
    assert "last started: mine.py (Mine.build_optimizer). The steps up to 6" in event["message"]

    space.write("helpers.py", "SCALE = 20")
    space.write("labels.json", str([0] * 25 + [1]))
    output = space.fit(*settings, "run.devices=1")
    assert "code has changed since the run in run finished: helpers.py (the top level)." in output
    assert "finished: dataset.labels." in output
    assert "validation data" not in output
    assert "has already finished" in output


def changed(before, after):
    old, new = ({**files, **held} for held, files in (before, after))
    return [key for key in new if old.get(key, new[key]) != new[key]]


def of(dataset):
    return fingerprints.of_dataset(dataset, "dataset")


def flip_masks(folder):
    for file in folder.glob("masks/*.png"):  # every class keeps its number of pixels
        Image.open(file).transpose(Image.Transpose.ROTATE_180).save(file)


def swap_classes(folder):
    file = folder / "3.xml"
    text = file.read_text()
    file.write_text(
        text.replace("apple", "pear") if "apple" in text else text.replace("pear", "apple")
    )


@pytest.mark.parametrize(
    ("recipe", "name", "edit"), [(DeepLab, "masks", flip_masks), (Detector, "boxes", swap_classes)]
)
def test_a_recipes_labels_count_and_their_place_does_not(tmp_path, recipe, name, edit):
    def look(folder):
        options = {"data": str(folder), "pretrained": False}
        return of(recipe({"options": options}).build_dataset("train"))

    before, copy = look(DATA / name), tmp_path / "renamed"
    shutil.copytree(DATA / name, copy, copy_function=shutil.copyfile)
    assert look(copy) == before
    edit(copy)
    assert changed(before, look(copy))


class Own(torch.utils.data.Dataset):
    def __init__(self, size=3, **attributes):
        self.size = size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        os.abort()


HOLDERS = {
    "list": lambda y: Own(y=[0, 1, y]),
    "pairs": lambda y: Own(samples=[("a.png", 0), ("b.png", 1), ("c.png", y)]),
    "records": lambda y: Own(rows=[{"boxes": [[0, 1, 2, k]]} for k in (0, 1, y)]),
    "array": lambda y: Own(y=np.array([0, 1, y])),
    "map": lambda y: Own(label_map={"cat": y}),
    "nested": lambda y: Own(coco=SimpleNamespace(anns={1: {"category_id": y}})),
    "plain list": lambda y: [(torch.ones(2), y)],
    "wrapped tensors": lambda y: torch.utils.data.Subset(
        torch.utils.data.TensorDataset(torch.ones(2, 3), torch.tensor([0, y])), [0, 1]
    ),
    "huge": lambda y: Own(10**10, y=torch.tensor([y]).expand(10**10)),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_labels_are_found_however_a_dataset_holds_them(make):
    assert of(make(1)) == of(make(1))
    assert changed(of(make(1)), of(make(2)))


@pytest.mark.parametrize("holds", ["paths", "names", "root"])
def test_label_files_are_compared_and_a_pipe_is_not_opened(tmp_path, holds):
    def look(root):
        names = ["0.txt", "1.txt", "2.txt"]
        lists = {"paths": {"files": [root / n for n in names]}, "names": {"files": names}}
        return of(Own(root=root, cache=np.random.rand(3), **lists.get(holds, {})))

    (tmp_path / "a").mkdir()
    os.mkfifo(tmp_path / "a" / "0.txt")
    for name in ("1.txt", "2.txt"):
        (tmp_path / "a" / name).write_text("cat")
    before, moved = look(tmp_path / "a"), (tmp_path / "a").rename(tmp_path / "b")
    assert look(moved) == before
    (moved / "2.txt").write_text("dog")
    assert [key.split()[0] for key in changed(before, look(moved))] == ["2.txt"]


class Lazy(Own):
    def __getitem__(self, index):
        return Path(f"labels/{index}.txt").read_text()


def test_label_files_that_only_the_code_names_are_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels").mkdir()
    Path("labels/0.txt").write_text("cat")
    before = of(Lazy())
    Path("labels/0.txt").write_text("dog")
    assert changed(before, of(Lazy()))


class Fixed(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.1)


class Reads(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.config.optim.lr)


class ReadsAll(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=dataclasses.asdict(self.config.optim)["lr"])


class ReadsLater(Fixed):
    def on_epoch_start(self, epoch):
        self.rate = self.config.optim.lr


class CallsSuper(Toy):
    def build_optimizer(self, model):
        return super().build_optimizer(model)

    def build_scheduler(self, optimizer, total_steps):
        return super().build_scheduler(optimizer, total_steps)


class Unscheduled(Toy):
    def build_scheduler(self, optimizer, total_steps):
        return None


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (Fixed, "optim.lr=0.001 optim.clip_norm=1 optim.schedule=poly", "optim.lr is"),
        (Fixed, "", None),
        (Fixed, "optim.lr=0.5 optim.clip_norm=${optim.lr}", None),
        (Reads, "optim.lr=0.5 optim.momentum=0.5", "optim.momentum is"),
        (ReadsAll, "optim.lr=0.5", None),
        (ReadsLater, "optim.lr=0.5", None),
        (CallsSuper, "optim.lr=0.5 optim.momentum=0.5 optim.poly_power=2", None),
        (Unscheduled, "optim.lr=0.5 optim.warmup_steps=3", "optim.warmup_steps is"),
    ],
)
def test_optim_keys_that_nothing_reads_are_named(kind, settings, named):
    trainer, said = kind(load_config(None, settings.split())), []
    trainer.notify = lambda message, kind: said.append(message.partition(" set,")[0])
    with announcing_unused(trainer):
        trainer.build_scheduler(trainer.build_optimizer(trainer.build_model()), 10)
    assert said == [named] * bool(named)
