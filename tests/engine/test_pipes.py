import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from robusttrain.distributed.pipes import Pipes
from robusttrain.distributed.shared_sum import SharedSum

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pipes are used on Linux only")


def connected(folder, size):
    ranks = [Pipes(folder, "test", rank, size) for rank in range(size)]
    for pipes in ranks:
        pipes.connect()
    return ranks


@pytest.mark.parametrize("size", range(2, 10))
def test_every_rank_gets_every_message_in_order_even_beyond_a_pipes_capacity(tmp_path, size):
    draw = random.Random(size)
    rounds = [[draw.randbytes(width) for _ in range(size)] for width in (1, 72, 200_000, 9)]

    def take_part(pipes):
        received = [bytearray(messages[pipes.rank]) for messages in rounds]
        for rows in received:
            assert all(idle < 600 for idle, _ in enumerate(pipes.gather(rows)))
        pipes.close()
        return received

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(take_part, connected(tmp_path, size)))
    assert results == [[b"".join(messages) for messages in rounds]] * size


def test_a_late_rank_is_waited_for_in_slices_and_a_lost_one_raises(tmp_path):
    first, second = connected(tmp_path, 2)
    waiting = first.gather(bytearray(8))
    assert next(waiting) is False
    second.close()
    with pytest.raises(BrokenPipeError):
        next(waiting)
    first.close()


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_shared_sum_has_the_same_bits_on_every_rank_whatever_the_length(tmp_path, size):
    draw = torch.Generator().manual_seed(size)
    kinds = [(1, torch.int32), (2**18, torch.float32), (0, torch.float32), (7, torch.bfloat16)]
    kinds += [(3 * 2**17 + 1, torch.float64), (2**18 + 1, torch.float32)]
    rounds = [(9 * torch.randn(size, length, generator=draw)).to(dtype) for length, dtype in kinds]
    barrier = threading.Barrier(size, timeout=60)

    def take_part(shared):
        vectors = [shares[shared.rank].clone() for shares in rounds]
        for vector in vectors:
            shared.add_up(vector, lambda _: barrier.wait())
        return vectors

    ranks = [SharedSum(tmp_path / "sum", rank, size) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        for vectors in pool.map(take_part, ranks):
            assert all(map(torch.equal, vectors, map(sum, rounds)))
