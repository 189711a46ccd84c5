"""Seeded property tests: splitting work among ranks, and merging their results."""

import random

import numpy as np
import pytest
import torch

from robusttrain import ConfigError
from robusttrain.data.sampling import BatchPlan, Sampler, validation_requests
from robusttrain.engine.totals import add_into


def indices(request):
    return [index for micro_batch in request.micro_batches for index in micro_batch]


@pytest.mark.parametrize("seed", range(30))
def test_the_ranks_shares_make_up_the_one_rank_batch_from_any_start(seed):
    draw = random.Random(seed)
    ranks = draw.randint(1, 8)
    batch = draw.randint(ranks, 20)
    size, micro = draw.randint(batch, 90), draw.choice([None, 1, 2, 3, 7])
    per_epoch = size // batch
    total, plan = 3 * per_epoch, BatchPlan(batch, ranks, micro)
    sampler, start = Sampler(size, seed, True, total), draw.randrange(total)
    whole = [indices(r) for r in sampler.requests(BatchPlan(batch, 1), 0, range(total))]
    by_rank = [sampler.requests(plan, rank, range(start, total)) for rank in range(ranks)]

    for expected, *step in zip(whole[start:], *by_rank, strict=True):
        assert [index for request in step for index in indices(request)] == expected
        assert all(0 < len(one) <= (micro or batch) for r in step for one in r.micro_batches)
        assert (
            len({len(request.micro_batches) for request in step}) == 1
        ) == plan.has_equal_micro_batches
    for epoch in np.reshape(whole, (3, -1)):
        assert len(set(epoch)) == per_epoch * batch


def test_each_epoch_and_each_seed_has_an_order_of_its_own():
    requests = [Sampler(50, s, True, 2).requests(BatchPlan(50, 1), 0, range(2)) for s in (0, 1)]
    assert len({tuple(indices(request)) for each in requests for request in each}) == 4


@pytest.mark.parametrize("seed", range(30))
def test_validation_covers_each_sample_once_and_totals_equal_a_plain_sum(seed):
    draw = random.Random(seed)
    size, batch, ranks = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 12)
    merged = {}
    for rank in range(ranks):
        own = {}
        for request in validation_requests(size, batch, rank, ranks):
            seen = indices(request)
            part = {"seen": seen, "narrow": torch.tensor([200, len(seen)], dtype=torch.uint8)}
            part["by_name"] = {name: seen.count(name) for name in seen if name % 5 == 0}
            add_into(own, dict(draw.sample(list(part.items()), 3)))
        add_into(merged, own)
    assert merged["seen"] == list(range(size))
    assert merged["narrow"].tolist() == [200 * -(-size // batch), size]
    assert merged["by_name"] == dict.fromkeys(range(0, size, 5), 1)


@pytest.mark.parametrize(
    ("second", "said"), [(torch.ones(3), "shape"), ([1], "the same kind"), ("text", "a str")]
)
def test_totals_that_cannot_be_added_are_refused(second, said):
    with pytest.raises(ConfigError, match=said):
        add_into({"hits": torch.ones(2)}, {"hits": second})
