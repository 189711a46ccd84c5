"""`build_sampler`: a sampler for one device, on any number of ranks and through a kill."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from harness import faults, shared_run
from ordered import seen_by_step
from torch.utils import data

from robusttrain import ConfigError, DataError, Trainer, load_config
from robusttrain.checkpoint.snapshot import Snapshotter, revive
from robusttrain.data.reading import Reader
from robusttrain.data.sampling import BatchPlan, Request, Sampler, Start
from robusttrain.data.user_sampler import UserSampler

GROUPED = ("trainer=ordered:Sampled", "train.epochs=3", "data.workers=0")
REPLACED = [3] * 8
WEIGHTED = (*GROUPED, "options.sampler=weighted")


@pytest.fixture
def grouped(tmp_path_factory):
    return shared_run(tmp_path_factory, "grouped", *GROUPED)


def test_a_batch_sampler_gives_one_rank_and_two_the_same_result(space, grouped):
    space.fit(*GROUPED, "run.devices=1", "data.workers=1")
    space.assert_same_as(grouped, tolerance=1e-9)
    batches = seen_by_step(space)
    assert [len(batch) for batch in batches] == [1, 8, 5, 8, 5] * 3
    assert [batch[0] for batch in batches[::5]] == [1, 2, 3]  # as in a plain loop
    epochs = [list(itertools.chain(*batches[start : start + 4])) for start in (1, 6, 11)]
    assert all(sorted(epoch) == list(range(26)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_stateful_batch_sampler_resumes_in_mid_epoch(space, grouped):
    space.fit(*GROUPED, faults("SIGKILL@step:7:0"))
    assert [event["step"] for event in space.events("resume")] == [7]
    space.assert_same_as(grouped)


def test_weights_that_a_hook_changes_hold_from_the_next_epoch_also_after_a_kill(
    space, tmp_path_factory
):
    straight = shared_run(tmp_path_factory, "weighted", *WEIGHTED, "run.devices=1")
    space.fit(*WEIGHTED, faults("SIGKILL@step:6:1"))
    space.assert_same_as(straight, tolerance=1e-9)
    batches = seen_by_step(straight)
    assert max(batches[6] + batches[7]) > 2
    assert set(itertools.chain(*batches[8:])) == {0, 1, 2}


class Numbers(data.Dataset):
    def __init__(self, size=12, unreadable=()):
        self.size, self.unreadable = size, unreadable

    def __len__(self):
        return self.size

    def __getitem__(self, key):
        index, scale = key if isinstance(key, tuple) else (key, 1)
        if index in self.unreadable:
            raise OSError("damaged")
        return torch.tensor([float(range(self.size)[index] * scale), random.random()])


def train(tmp_path, make, dataset=None, fails_at=None, **settings):
    """The batches of a run in this process."""

    class Own(Trainer):
        def build_model(self):
            return torch.nn.Linear(2, 1)

        def build_dataset(self, split):
            return (dataset or Numbers()) if split == "train" else None

        def build_sampler(self, dataset):
            self.sampler = make(dataset)
            return self.sampler

        def on_epoch_start(self, epoch):
            if self.sampler == REPLACED:
                self.sampler = [0]

        def compute_losses(self, model, batch):
            assert self.step != fails_at, "the fault"
            with (tmp_path / "batches").open("a") as file:
                print(batch.tolist(), file=file)
            return model(batch).square().mean()

    sections = {"run": {"dir": str(tmp_path / "run"), "devices": 1}, "data": {"workers": 0}}
    sections |= {"log": {"tensorboard": False, "report": False}, "guards": {"spike_factor": None}}
    Own(load_config({**sections, "train": settings or {"epochs": 2, "batch_size": 4}})).fit()
    batches = [json.loads(line) for line in (tmp_path / "batches").read_text().splitlines()]
    return [[int(row[0]) for row in batch] for batch in batches], batches


class Growing:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(4 * (self.epoch + 1)))


class Endless:
    def __iter__(self):
        return itertools.cycle(range(7))

    def __len__(self):
        return 8


def test_a_sample_that_is_drawn_twice_is_augmented_twice(tmp_path, capfd):
    indices, batches = train(tmp_path, lambda dataset: REPLACED)
    assert "self.sampler has been replaced" in "".join(capfd.readouterr())
    assert indices == [[3] * 4] * 4
    assert len({row[1] for batch in batches for row in batch}) == 16


def test_an_unreadable_sample_is_replaced_only_from_its_own_batch(tmp_path):
    sampler = [[0, 2, 4], [2], [6, 2]]
    indices, _ = train(tmp_path, lambda dataset: sampler, Numbers(unreadable=[2]))
    assert indices == [[0, 4, 4], [6, 6]] * 2


def test_epochs_of_other_lengths_are_whole_and_announced(tmp_path, capfd):
    indices, _ = train(tmp_path, lambda dataset: data.BatchSampler(Growing(), 3, False))
    assert indices == [[0, 1, 2], [3], [0, 1, 2], [3, 4, 5], [6, 7]]
    assert "set train.steps" in "".join(capfd.readouterr())


def test_a_run_that_goes_on_after_short_batches_plans_its_true_length(tmp_path, capfd):
    sampler, (old, new) = [[0], [1], [2], [3, 4, 5, 6]], (tmp_path / "old", tmp_path / "new")
    old.mkdir(), new.mkdir()
    train(old, lambda dataset: sampler, steps=3, batch_size=4)
    settings = {"epochs": 2, "batch_size": 4, "continue_from": str(old / "run")}
    assert train(new, lambda dataset: sampler, **settings)[0] == sampler[3:] + sampler
    assert "length 8 steps" in " ".join("".join(capfd.readouterr()).split())


def test_an_endless_sampler_goes_on_as_in_a_plain_loop(tmp_path):
    indices, _ = train(tmp_path, lambda dataset: Endless())
    assert list(itertools.chain(*indices)) == list(itertools.islice(Endless(), 16))


class Held:
    """As in mmengine: one generator, which a dropped `iter` would close."""

    def __init__(self):
        self.indices = (index % 11 for index in itertools.count())

    def __iter__(self):
        yield from self.indices


class Buckets:
    """As in mmdetection: it hands out a list of its own, and then empties it."""

    def __init__(self, sampler):
        self.sampler, self.buckets = sampler, [[], []]

    def __iter__(self):
        for index in self.sampler:
            (bucket := self.buckets[index % 2]).append(index)
            if len(bucket) == 4:
                yield bucket
                bucket.clear()


def test_a_sampler_with_a_live_iterator_resumes_as_in_a_plain_loop(tmp_path):
    settings = {"make": lambda dataset: Buckets(Held()), "steps": 12, "batch_size": 4}
    with pytest.raises(Exception, match="the fault"):
        train(tmp_path, fails_at=5, **settings)
    indices, _ = train(tmp_path, **settings)
    assert indices == list(map(list, itertools.islice(Buckets(Held()), 12)))


@pytest.mark.parametrize("make", [Held, lambda: data.RandomSampler(range(11), True, 10**10)])
def test_an_endless_samplers_epoch_is_whole_batches_and_can_be_found_again(make):
    trial, straight, resumed = (UserSampler(make(), Numbers(11), 0) for _ in range(3))
    shape = trial.fitted(trial.known_shape() or trial.try_out(4), 4)
    epochs = [straight.draw(epoch, shape).keys.tolist() for epoch in range(3)]
    resumed.catch_up(2, shape)
    assert resumed.draw(2, shape).keys.tolist() == epochs[2] != epochs[0]
    assert list(map(len, epochs)) == [8] * 3


def test_a_collate_object_has_epoch_0_in_evaluation_and_its_own_again_after_it():
    class Collate(Growing):
        def __call__(self, samples, split):
            return self.epoch

    collate = Collate()
    own, scored = (Reader(Numbers(), collate, split, 0, 0) for split in ("train", "val"))
    reads = ((own, 3), (scored, 0), (own, 3))
    assert [one.read(Request(e, [[0]]), {}).batches for one, e in reads] == [[3], [0], [3]]


def test_keys_need_not_be_indices(tmp_path):
    indices, _ = train(tmp_path, lambda dataset: [[(1, 10), (2, 10)], [(3, 100)]])
    assert indices == [[10, 20], [300]] * 2


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda d: data.DistributedSampler(d), "shards the sampler itself.*RandomSampler"),
        (lambda d: data.BatchSampler(data.DistributedSampler(d, 1, 0), 4, True), "shards the"),
        (lambda d: data.DataLoader(d), "Return its sampler"),
        (lambda d: data.RandomSampler, "Return a torch Sampler"),
        (lambda d: (index for index in range(8)), "used up after one epoch"),
        (lambda d: [0, 1, 2, 12], "index 12, but the training set has 12"),
        (lambda d: [0, 1], "2 samples.*Lower train.batch_size"),
    ],
)
def test_a_wrong_sampler_is_refused_with_the_fix(tmp_path, make, said):
    with pytest.raises((ConfigError, DataError), match=said):
        train(tmp_path, make)


def test_a_batch_sampler_cannot_be_per_device(tmp_path):
    with pytest.raises(ConfigError, match=r"Set train\.batch_size"):
        train(tmp_path, lambda dataset: [[0, 1]], batch_size_per_device=2)


def test_a_sampler_that_shards_itself_is_refused(space):
    space.write(
        "own.py",
        "import subjects\nclass Own(subjects.Toy):\n"
        "    def build_sampler(self, dataset):\n"
        "        return range(self.rank, len(dataset), self.world_size)\n",
    )
    assert "gave rank 1 another order" in space.fit("trainer=own:Own", status=2)


def test_weighted_draws_follow_the_weights_the_seed_and_the_epoch():
    def draw(seed, epoch):
        generator = torch.Generator().manual_seed(1)
        weighted = data.WeightedRandomSampler([1, 3, 0], 4000, generator=generator)
        sampler = UserSampler(weighted, Numbers(3), seed)
        return tuple(sampler.draw(epoch, sampler.known_shape()).keys.tolist())

    assert len({draw(0, 0), draw(0, 0), draw(0, 1), draw(1, 0)}) == 3
    counts = Counter(draw(0, 0))
    assert set(counts) == {0, 1}
    assert 2.6 < counts[1] / counts[0] < 3.4


def test_a_long_list_of_numbers_is_stored_as_one_tensor():
    lists = [list(range(2000)), [0.5] * 2000, [2**70] * 2000, [True] * 2000, [1, 0.5] * 1000]
    stored = Snapshotter().take({"ranks": lists})["ranks"]
    assert [type(one) for one in stored] == [dict, dict, list, list, list]
    assert repr(revive(stored, torch.device("cpu"))) == repr(lists)


@pytest.mark.parametrize("seed", range(20))
def test_a_run_that_goes_on_with_another_batch_repeats_and_skips_no_sample(seed):
    draw = random.Random(seed)
    size, old, new = draw.randint(20, 60), draw.randint(1, 9), draw.randint(1, 9)
    epoch, batch = draw.randrange(3), draw.randrange(size // old + 1)
    start = Start(epoch * (size // old) + batch, epoch, batch, batch * old)
    total = start.steps_until(epoch + 2, size, new)
    going_on = Sampler(size, seed, True, total, start)
    requests = list(going_on.requests(BatchPlan(new, 1), 0, range(start.step, total)))
    whole = Sampler(size, seed, True, 9).requests(BatchPlan(size, 1), 0, range(epoch, epoch + 2))
    for request, first in zip(whole, (start.place, 0), strict=True):
        rest = request.micro_batches[0][first:]
        got = [r.micro_batches[0] for r in requests if r.epoch == request.epoch]
        assert got == np.reshape(rest[: len(rest) // new * new], (-1, new)).tolist()
