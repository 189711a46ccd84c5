"""A dataset of any length trains, and those of ordinary length keep their order."""

import numpy as np
import pytest

from robusttrain.data.sampling import epoch_order, permuted
from robusttrain.data.seeding import Purpose, mix

ENDLESS = """
from subjects import Squares, Toy

class Many(Squares):
    def __len__(self):
        return 10**10

class Endless(Toy):
    def build_dataset(self, split):
        return Many(0, True) if split == "train" else None
"""


def test_ten_billion_samples_train(space):
    import torch

    space.write("mine.py", ENDLESS)
    space.fit("trainer=mine:Endless", "run.devices=1", "data.workers=1", "options.record=.")
    seen = torch.cat([torch.load(file)[2] for file in space.folder.glob("*.pt")])
    assert len(set(seen.tolist())) == 80
    assert seen.min() < 10**9 < 9 * 10**9 < seen.max() < 10**10


@pytest.mark.parametrize("size", [1, 26, 100_003])
def test_ordinary_sizes_keep_numpys_permutation(size):
    bits = mix(3, Purpose.ORDER, 2)
    expected = np.random.RandomState([bits >> 32, bits & 0xFFFFFFFF]).permutation(size)
    assert epoch_order(size, 3, 2, True)(slice(None)) == expected.tolist()


@pytest.mark.parametrize("size", [1000, 1024, 1025])
def test_the_computed_order_has_each_sample_once_and_differs_by_epoch(size):
    first, second = ([permuted(place, size, key) for place in range(size)] for key in (1, 2))
    assert sorted(first) == sorted(second) == list(range(size))
    assert np.abs(np.corrcoef([first, second, range(size)]) - np.eye(3)).max() < 0.1
