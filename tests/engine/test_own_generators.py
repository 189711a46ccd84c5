"""Generators that a dataset owns are seeded for each sample, and `set_epoch` passes wrappers."""

import contextlib
import functools
import multiprocessing
import random

import cases
import numpy as np
import pytest
import torch
from harness import Workspace
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from robusttrain.data.reading import Reader
from robusttrain.data.sampling import Request
from robusttrain.data.seeding import Purpose, mix
from robusttrain.data.transport import Payload, receive

IN_MODULE, OF_THE_LOSSES, IN_COLLATE = (np.random.default_rng() for _ in range(3))
LATE = None


def as_list(samples, split):
    return samples


def in_a_worker(reader):
    ours, theirs = multiprocessing.Pipe()
    with contextlib.closing(Payload(reader, True, is_dataset=True)) as payload:
        assert len(payload.data) < 150_000  # or the pipe would block
        payload.send(ours)
        return receive(theirs)


def reader_of(dataset, split="train", collate=as_list):
    return Reader(dataset, collate, split, seed=3, rank=0)


def read(reader, indices, epoch=0, progress=0.0):
    fetched = reader.read(Request(epoch, [list(indices)], progress), {})
    assert not fetched.bad
    return fetched.batches[0]


class Drawing(Dataset):
    def __init__(self, draw=None):
        self.draw = draw

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.draw()


class OnTheClass(Drawing):
    shared = random.Random()

    def __getitem__(self, index):
        return self.shared.random()


class Lazy(Drawing):
    made = None

    def __getitem__(self, index):
        if index < 5:  # not made in the first batch
            return float(index)
        if self.made is None:
            self.made = np.random.default_rng()
        return self.made.random()


class ByWorker(Drawing):
    def __init__(self):
        self.by_id = {}

    def __getitem__(self, index):
        return self.by_id.setdefault(0, random.Random()).random()


class Cached(Drawing):
    @functools.cached_property
    def generator(self):
        return np.random.RandomState()

    def __getitem__(self, index):
        return self.generator.rand()


class Slotted:
    __slots__ = ("generator",)

    def __call__(self):
        if not hasattr(self, "generator"):
            self.generator = random.Random()
        return self.generator.random()


def from_torch():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand(1, generator=generator, dtype=torch.float64).item()


def from_the_module():
    return IN_MODULE.random()


def from_a_late_global():
    global LATE
    LATE = LATE or random.Random()
    return LATE.random()


def late_global():
    globals()["LATE"] = None
    return Drawing(from_a_late_global)


OWNERS = {
    "Generator": lambda: Drawing(np.random.default_rng().random),
    "Philox": lambda: Drawing(np.random.Generator(np.random.Philox()).random),
    "RandomState": lambda: Drawing(np.random.RandomState().rand),
    "RandomState of PCG64": lambda: Drawing(np.random.RandomState(np.random.PCG64()).rand),
    "Random": lambda: Drawing(functools.partial(random.Random().uniform, 0, 1)),
    "torch in a closure": lambda: Drawing(from_torch()),
    "class attribute": OnTheClass,
    "module": lambda: Drawing(from_the_module),
    "a global generator's method": lambda: Drawing(np.random.rand),
    "random.random": lambda: Drawing(random.random),
    "wrappers": lambda: Subset(ConcatDataset([Subset(Cached(), [1, 2]), ByWorker()]), range(64)),
    "lazy": Lazy,
    "lazy in a dict": ByWorker,
    "lazy in a slot": lambda: Drawing(Slotted()),
    "lazy in the module": late_global,
}


@pytest.mark.parametrize("build", OWNERS.values(), ids=OWNERS)
def test_a_sample_depends_only_on_the_epoch_and_the_index(build):
    straight = reader_of(build())
    expected = [*read(straight, range(4)), *read(straight, range(4, 8))]
    assert len(set(expected)) == 8
    assert read(in_a_worker(reader_of(build())), [7, 6]) == expected[:5:-1]
    later = read(straight, [7], epoch=1)
    assert later == read(reader_of(build()), [7], epoch=1) != expected[7:]
    validation = read(reader_of(build(), "val"), [6, 7])
    assert validation[1:] == read(in_a_worker(reader_of(build(), "val")), [7]) != expected[7:]


def test_streams_and_the_collate_function_are_seeded_too():
    class Stream(IterableDataset):
        def __init__(self):
            self.generator, self.late = random.Random(), None

        def __iter__(self):
            self.late = self.late or np.random.default_rng()
            while True:
                yield self.generator.random() + self.late.random()

    def mixed(samples, split):
        return [*samples, IN_COLLATE.random()]

    straight = reader_of(Stream(), collate=mixed)
    first, second = read(straight, [0, 1]), read(straight, [2, 3])
    assert len({*first, *second}) == 6
    assert read(in_a_worker(reader_of(Stream(), collate=mixed)), [2, 3]) == second
    assert read(straight, [0, 1], epoch=1) == read(reader_of(Stream(), collate=mixed), [0, 1], 1)


def test_each_has_its_own_stream_unless_they_were_seeded_alike():
    image, mask, other = (np.random.default_rng(seed) for seed in (1, 1, 2))
    reader = reader_of(Drawing(lambda: (image.random(), mask.random(), other.random())))
    for epoch in range(2):
        assert all(a == b != c for a, b, c in read(reader, range(8), epoch))


def test_the_draws_are_uniform_and_independent():
    one, other = np.random.default_rng(), np.random.default_rng()
    dataset = Drawing(lambda: [*one.random(2), other.random()])
    draws = np.array(read(reader_of(dataset), range(4000)))
    assert np.abs(np.sort(draws, 0) - np.linspace(0, 1, 4000)[:, None]).max() < 0.03
    assert np.abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(6)).max() < 0.06


def test_what_the_dataset_seeds_itself_or_does_not_use_is_left_alone():
    class OwnSeed(Drawing):
        reads = 0

        def __getitem__(self, index):
            self.generator, self.reads = np.random.default_rng(index), self.reads + 1
            return self.generator.random(), self.draw()

    before, reader = OF_THE_LOSSES.bit_generator.state, reader_of(OwnSeed(np.random.rand))
    for index in range(20):
        global_seed = mix(3, Purpose.TRAIN_SAMPLE, 0, index) >> 32
        expected = np.random.default_rng(index).random(), np.random.RandomState(global_seed).rand()
        assert read(reader, [index]) == [expected]
    assert (reader.dataset.reads, OF_THE_LOSSES.bit_generator.state) == (21, before)


def test_of_a_trainers_generators_only_those_that_the_dataset_uses_are_seeded(make):
    class Augmenting(cases.Base):
        def augment(self):
            return self.for_samples.random()

    trainer = make(kind=Augmenting)
    trainer.for_samples, trainer.for_mixup = random.Random(), random.Random(5)
    reader = reader_of(Drawing(trainer.augment))
    assert read(reader, [1]) == read(reader, [1])
    assert trainer.for_mixup.random() == random.Random(5).random()


@pytest.mark.parametrize("seed", [None, 137])
def test_albumentations(seed):
    A = pytest.importorskip("albumentations")
    image = np.arange(8 * 8 * 3, dtype=np.uint8).reshape(8, 8, 3)

    def flips():
        return A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=seed)

    def build():
        noise = A.OneOf([A.GaussNoise(), A.RandomBrightnessContrast(), A.CoarseDropout()], p=0.9)
        inner = A.Compose([A.SomeOf([A.Rotate(p=1), A.ISONoise(p=1)], n=1)])
        transform = A.Compose([A.RandomCrop(6, 6), noise, inner], seed=seed)
        return reader_of(Drawing(lambda: transform(image=image)["image"].tobytes()))

    expected = read(build(), range(32))
    assert len(set(expected)) == 32
    assert read(in_a_worker(build()), range(31, -1, -1)) == expected[::-1]
    assert not set(read(build(), range(32), epoch=1)) & set(expected)

    pair = flips(), flips()
    dataset = Drawing(lambda: tuple(one(image=image)["image"].tobytes() for one in pair))
    flipped = read(reader_of(dataset), range(64))
    assert len({first for first, _ in flipped}) == 4
    assert all(first == second for first, second in flipped) == (seed is not None)


class Told(Drawing):
    def __init__(self):
        self.epochs, self.progress = [], None

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def set_progress(self, fraction):
        self.progress = fraction

    def __getitem__(self, index):
        return list(self.epochs), self.progress


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class ForItself(Wrapper):
    def set_epoch(self, epoch):
        self.size = len(self.inner) + epoch


class Delegating(Wrapper):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Shifting(Wrapper):
    def set_epoch(self, epoch):
        self.pass_on(epoch + 10)

    def pass_on(self, epoch):
        self.inner.set_epoch(epoch)


class Late(Wrapper):
    def set_epoch(self, epoch):
        if epoch and hasattr(self.inner, "set_epoch"):
            self.inner.set_epoch(epoch)


class Setting(Wrapper):
    def set_epoch(self, epoch):
        self.inner.epochs = "fixed"


@pytest.mark.parametrize(
    ("wrap", "epochs"),
    [
        (lambda told: ConcatDataset([Subset(told, [0]), Subset(told, [1]), Told()]), [0, 1]),
        (lambda told: Wrapper(Wrapper(told)), [0, 1]),
        (ForItself, [0, 1]),
        (Delegating, [0, 1]),
        (lambda told: Subset(Shifting(told), [0]), [10, 11]),
        (Late, [1]),
        (lambda told: Late(Subset(told, [0])), [0, 1]),
        (Setting, list("fixed")),
    ],
)
def test_a_wrapped_dataset_is_told_once_and_its_wrapper_has_the_last_word(wrap, epochs):
    reader = reader_of(wrap(told := Told()))
    read(reader, [0])
    assert read(reader, [0], epoch=1, progress=0.5) == [(epochs, 0.5)]
    assert set(vars(told)) == {"epochs", "progress"}


def test_all_readers_draw_alike_in_set_epoch():
    class Shuffling(Drawing):
        def set_epoch(self, epoch):
            self.drawn = self.draw(), random.random()

        def __getitem__(self, index):
            return self.drawn

    one, other = (reader_of(Shuffling(random.Random().random)) for _ in range(2))
    assert read(one, [3]) != read(one, [0], epoch=1) == read(other, [5], epoch=1)


def test_own_generator_is_exact_through_a_kill_and_on_any_ranks_and_workers(space, make):
    space.write("config.yaml", cases.CONFIG)

    def run(name):
        workspace = Workspace(space.folder)
        workspace.run = space.folder / name
        return workspace

    for workers in (0, 2):
        make(f"data.workers={workers}", f"run.dir={workers}w", kind=cases.OwnGenerator).fit()
    run("2w").assert_same_as(run("0w"))
    space.fit("trainer=cases:OwnGenerator", "run.dir=straight")
    space.start("trainer=cases:OwnGenerator", env={"KILL_AT": "13"}).finish()
    assert space.events("restart")
    space.assert_same_as(run("straight"))
    torch.testing.assert_close(space.weights(), run("0w").weights(), rtol=0, atol=1e-9)


def test_in_subset_gives_the_weights_of_strong_off(space, make):
    space.write("config.yaml", cases.CONFIG)
    weights = {}
    for kind in (cases.InSubset, cases.StrongOff, cases.Base):
        trainer = make(f"run.dir={kind.__name__}", kind=kind)
        trainer.fit()
        weights[kind] = trainer.model[0].weight
    assert torch.equal(weights[cases.InSubset], weights[cases.StrongOff])
    assert not torch.equal(weights[cases.InSubset], weights[cases.Base])
