import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from robusttrain.distributed.pipes import Pipes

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
