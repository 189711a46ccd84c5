"""The pure parts of `robusttrain watch`: comparing collectives, and reading loops."""

import random

import pytest

from robusttrain.watch.command.calls import CallComparison, Collective, Operation, Site
from robusttrain.watch.command.loops import Looping, looping
from robusttrain.watch.stacks import Frame, place

SAME = Operation("all_reduce", "float32", (1,))
SITES = [Site([Frame("/job/train.py", line, "train")]) for line in range(20)]


def compared(programs, chance):
    """Each program is a list of (line, batch, operation). They arrive in random portions."""
    comparison = CallComparison()
    left = [list(enumerate(program, 1))[::-1] for program in programs]
    while any(left):
        rank = chance.randrange(len(left))
        for _ in range(min(chance.randrange(30), len(left[rank]))):
            position, (line, batch, operation) = left[rank].pop()
            comparison.add(rank, Collective(position, operation, SITES[line], batch))
        comparison.advance(list(range(len(left))))
    return comparison


def program(lines, steps, has_batches, rank):
    """Healthy: rank 0 begins each step with a call from a line of its own."""
    lines = [18 + (rank == 0), *lines]
    return [(line, step * has_batches, SAME) for step in range(1, steps) for line in lines]


@pytest.mark.parametrize("has_batches", [True, False])
def test_a_skipped_call_is_found_wherever_it_was(has_batches):
    for seed in range(150):
        chance = random.Random(seed)
        lines = chance.sample(range(18), chance.randint(2, 6))
        ranks, steps = chance.randint(2, 4), chance.randint(8, 40)
        programs = [program(lines, steps, has_batches, rank) for rank in range(ranks)]
        healthy = compared(programs, chance)
        assert not healthy.drift and not healthy.clash, seed
        skipper = chance.randrange(ranks)
        index = chance.randrange(2, steps - 3) * (len(lines) + 1) + chance.randint(1, len(lines))
        del programs[skipper][index]
        drift = compared(programs, chance).drift
        assert drift.position == index + 1, seed


@pytest.mark.parametrize("has_batches", [True, False])
def test_a_drift_is_forgotten_once_the_ranks_are_in_step_again(has_batches):
    steps = [(line, step * has_batches, SAME) for step in range(1, 30) for line in (1, 2, 3)]
    programs = [steps[:10] + steps[11:], steps[:19] + steps[20:]]
    assert compared([one[:20] for one in programs], random.Random(0)).drift.position == 11
    assert not compared(programs, random.Random(0)).drift


@pytest.mark.parametrize(
    ("other", "clashes"),
    [
        (Operation("broadcast", "float32", (6,), "0"), False),
        (Operation("broadcast", "", (), "0"), False),
        (Operation("broadcast", "float32", (2, 4), "0"), True),
        (Operation("broadcast", "int32", (2, 3), "0"), True),
        (Operation("broadcast", "float32", (2, 3), "1"), True),
        (Operation("barrier"), True),
    ],
)
def test_calls_clash_only_in_what_a_backend_looks_at(other, clashes):
    one = Operation("broadcast", "float32", (2, 3), "0")
    assert bool(compared([[(1, 0, one)], [(1, 0, other)]], random.Random(0)).clash) == clashes


def test_a_clash_is_found_although_one_rank_was_seen_late_and_stays_a_call_behind():
    comparison = CallComparison()
    for position in range(1, 21):
        comparison.add(0, Collective(position + 1, SAME, SITES[0]))
        comparison.add(1, Collective(position, SAME, SITES[0]))
        comparison.advance([0, 1])
    comparison.add(1, Collective(21, Operation("barrier"), SITES[1]))
    comparison.advance([0, 1])
    assert comparison.clash.position == 21


def test_calls_that_the_watcher_has_missed_are_no_mismatch():
    comparison = CallComparison()
    for rank, positions in enumerate((range(1, 50), [*range(1, 10), *range(31, 50)])):
        for position in positions:
            operation = Operation("all_reduce", "float32", (position,))
            comparison.add(rank, Collective(position, operation, SITES[position % 7]))
    comparison.advance([0, 1])
    assert not (comparison.clash or comparison.drift or comparison.awaited(0))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for file in files:\n time.sleep(1)  # HERE", Looping.ADVANCING),
        ("while todo:\n todo.pop()\n time.sleep(1)  # HERE", Looping.ADVANCING),
        ("while n < 9:\n n += 1\n time.sleep(1)  # HERE", Looping.ADVANCING),
        ("while time.time() < end:\n time.sleep(1)  # HERE", Looping.ADVANCING),
        ("while True:\n if not read():  # HERE\n  break", Looping.ADVANCING),
        ("try:\n while True:\n  load(file)  # HERE\nexcept EOFError: pass", Looping.ADVANCING),
        ("while True:\n def work():\n  time.sleep(1)  # HERE", Looping.ADVANCING),
        ("while True:\n step()  # HERE\n if done: sys.exit()", Looping.ADVANCING),
        ("while True:\n (  # HERE", Looping.ADVANCING),
        ("for _ in steps:\n while not ready():\n  time.sleep(1)  # HERE", Looping.IDLING),
        ("while not ready():\n print('waiting')  # HERE\n time.sleep(1)", Looping.IDLING),
        ("while name := take():\n os.stat(os.path.join(name))  # HERE", Looping.ADVANCING),
        ("while not done:\n done = event.wait(1)  # HERE", Looping.POLLING),
        ("while not self.flag:  # HERE\n pass", Looping.SPINNING),
        ("with lock:\n while True:\n  count += 1  # HERE", Looping.SPINNING),
    ],
)
def test_loops(tmp_path, source, expected):
    (tmp_path / "job.py").write_text(source)
    line = source.partition("# HERE")[0].count("\n") + 1
    assert looping([Frame(str(tmp_path / "job.py"), line, "main")]) is expected


def test_the_users_line_is_found_in_another_environment():
    library = "/opt/conda/envs/old/lib/python3.8"
    files = [f"{library}/queue.py", f"{library}/site-packages/mmcv/runner.py", "/job/train.py"]
    assert place([Frame(file, 7, "run") for file in files]) == "in run at /job/train.py:7"
