"""What differs between the rank's dataset and a worker's copy of it."""

import copy
import io
import os
import random
import sys
from collections import OrderedDict
from dataclasses import dataclass

import cases
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from robusttrain.data.reading import Reader
from robusttrain.data.sampling import Request
from robusttrain.vision.datasets.images import read_image


@pytest.fixture
def fit(space, make, monkeypatch):
    space.write("config.yaml", cases.CONFIG)

    def weights(kind, workers, folder="run"):
        monkeypatch.chdir(space.folder)
        trainer = make("train.epochs=1", f"data.workers={workers}", f"run.dir={folder}", kind=kind)
        trainer.fit()
        return trainer.model[0].weight

    return weights


@pytest.mark.parametrize("workers", [0, 2])
def test_in_place_is_named_in_the_first_step(fit, space, workers):
    fit(cases.InPlace, workers)
    (warning,) = space.events("warning")
    assert warning["step"] == 0
    assert "in Shifted.boxes:" in warning["message"]
    assert "work on a copy" in warning["message"]


@dataclass
class Label:
    box: np.ndarray


class Holding(torch.utils.data.Dataset):
    def __init__(self, read, **data):
        vars(self).update(read=read, pictures=torch.ones(300, 4), **data)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return self.read(self, index)


def cached(self, index):
    return self.cache.setdefault(index, np.ones(4) * index)


def cached_then_shifted(self, index):
    return cached(self, index).__iadd__(1)


def lossy(self, index):
    if self.cache[index].any():
        return self.cache[index].astype(float)
    self.cache[index] = value = np.full(4, 0.1 + index)
    return value


def recent(self, index):
    self.cache[index] = self.cache.pop(index, index)
    return index + self.generator.random() + random.random()


def scratch(self, index):
    self.buffer[:] = index
    return self.buffer + 1


def counting(self, index):
    self.reads[index] += 1
    self.log.append(index)
    return index


def widened(self, index):
    box = self.annotations[f"id{index}"][0]["bbox"]
    box[2] += box[0]
    return np.array(box)


def annotations(count):
    return {f"id{index}": [{"bbox": [1.0, 2.0, 3.0, 4.0]}] for index in range(count)}


def named(dataset):
    wrapped = torch.utils.data.Subset(dataset, range(10, 300))
    reader = Reader(wrapped, lambda samples, split: copy.deepcopy(samples), "train", 0, 0)
    fetched = reader.read(Request(0, [[0, 1], [2, 3]]), {}, check=1)
    return [path.removeprefix("Holding.") for path in fetched.changed_data]


def test_changes_that_add_up_are_named():
    labels = [Label(np.zeros(4)) for _ in range(300)]
    assert named(Holding(lambda s, i: s.labels[i].box.__iadd__(1), labels=labels)) == ["labels"]
    assert named(Holding(lambda s, i: s.pictures[i].div_(255))) == ["pictures"]
    assert named(Holding(cached_then_shifted, cache={})) == ["cache"]
    for count in (300, 100_000):  # the second is too large to compare
        assert named(Holding(widened, annotations=annotations(count))) == ["annotations"]
    popping = Holding(lambda s, i: s.labels[f"id{i}"][0].pop("bbox"), labels=annotations(300))
    assert named(popping) == ["labels"]


def test_caches_buffers_and_counters_raise_no_alarm():
    assert not named(Holding(cached, cache={}))
    assert not named(Holding(lossy, cache=np.zeros((300, 4), np.float16)))
    assert not named(Holding(recent, cache=OrderedDict(), generator=np.random.default_rng()))
    assert not named(Holding(scratch, buffer=np.zeros(4)))
    assert not named(Holding(lambda s, i: s.pictures[i].clamp_(0, 0.5)))
    assert not named(Holding(lambda s, i: os.urandom(8), large=annotations(100_000)))
    assert not named(Holding(lambda s, i: (cached(s, i), os.urandom(8)), cache={}))
    assert not named(counter := Holding(counting, reads=np.zeros(300), log=[]))
    assert (counter.reads.sum(), counter.log) == (4, [10, 11, 12, 13])


class Scanned(ImageFile.ImageFile):
    format = "SCANNED"

    def _open(self):
        self._size, self._mode = (1, 1), "L"
        self.tile = [("raw", (0, 0, 1, 1), 4, ("L", 0, 1))]


class Decoding(cases.Images):
    def augment(self, image, index):
        scale = Image.open(io.BytesIO(b"SCAN\2")).getpixel((0, 0))
        with open(os.environ["OFFSET_FILE"]) as file:
            return image * scale + int(file.read())


def test_workers_get_the_decoders_variables_and_folder_of_build_dataset(fit, space, monkeypatch):
    class Registering(cases.Base):
        def training_set(self):
            monkeypatch.setattr(Image, "ID", list(Image.ID))
            monkeypatch.setitem(Image.OPEN, "SCANNED", (Scanned, None))
            Image.register_open("SCANNED", Scanned, lambda start: start[:4] == b"SCAN")
            monkeypatch.setenv("OFFSET_FILE", "offset.txt")
            monkeypatch.chdir(space.folder / "inner")
            return Decoding(32)

    Image.init()
    (space.folder / "inner").mkdir()
    space.write("inner/offset.txt", "1")
    in_workers = fit(Registering, 1, space.run)
    assert not space.events("warning") + space.events("bad_sample") + space.events("fallback")
    (space.folder / "scan.png").write_bytes(b"SCAN\2")
    assert read_image(space.folder / "scan.png").tolist() == [[[2, 2, 2]]]
    assert torch.equal(in_workers, fit(Registering, 0, space.folder / "other"))


class NeedsSetup(cases.Images):
    every = 1

    def augment(self, image, index):
        self.handle = (line for line in "")  # like an open file, it cannot be pickled
        return image * (sys.decoder_of_the_test(index) if index % self.every == 0 else 1)


@pytest.mark.parametrize("every", [1, 10])
def test_the_rank_reads_what_only_its_workers_cannot(fit, space, monkeypatch, every):
    class Patching(cases.Base):
        def build_dataset(self, split):
            monkeypatch.setattr(sys, "decoder_of_the_test", lambda index: 2, raising=False)
            monkeypatch.setattr(NeedsSetup, "every", every)
            self.data = getattr(self, "data", None) or NeedsSetup(32)
            return self.data

    in_workers = fit(Patching, 1)
    assert not space.events("bad_sample") + space.events("fallback")
    assert "val/unreadable" not in space.rows()[-1]
    for warning, split in zip(space.events("warning"), ("train", "val"), strict=True):
        assert f"can read {split} sample" in warning["message"]
        assert "decoder_of_the_test" in warning["message"]
    monkeypatch.delattr(sys, "decoder_of_the_test")
    assert torch.equal(in_workers, fit(Patching, 0, "other"))
