"""From facts to verdicts: who is at fault, when to act, and whether to restart."""

import copy
import random

import pytest

from robusttrain.launch.restart_policy import RestartPolicy
from robusttrain.watch.heartbeat import Heartbeat, Phase, read_heartbeat
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.pace import PaceGuard
from robusttrain.watch.stalls import RankView, StallKind, TimeLimits, find_stall


def view(rank, seconds, **facts):
    usual = {"phase": Phase.COMPUTING, "warm": True, "quiet": seconds, "idle": seconds}
    return RankView(rank, **usual | facts)


@pytest.mark.parametrize("seed", range(20))
def test_those_who_wait_are_never_blamed(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 8)
    late = sorted(draw.sample(range(size), draw.randint(1, size - 1)))
    views = [
        view(rank, draw.uniform(31, 900), collective="" if rank in late else "the reduction")
        for rank in range(size)
    ]
    stall = find_stall(views, TimeLimits())
    assert (stall.kind, [culprit.rank for culprit in stall.culprits]) == (StallKind.STUCK, late)


def test_on_a_gpu_the_rank_that_started_fewest_collectives_is_at_fault():
    views = [view(0, 40, collectives=8), view(1, 40, collectives=7)]
    assert [culprit.rank for culprit in find_stall(views, TimeLimits()).culprits] == [1]


def test_a_rank_that_is_blocked_on_its_gpu_is_not_blamed_for_a_slow_one():
    assert (
        find_stall([view(0, 900, collectives=8), view(1, 1, collectives=7)], TimeLimits()) is None
    )


def test_ranks_whose_gpus_all_wait_are_not_blamed_however_far_their_hosts_ran():
    views = [view(rank, 40, collectives=8 - rank, gpu_waits=True) for rank in range(2)]
    assert find_stall(views, TimeLimits()).kind is StallKind.LINK
    views[0].gpu_waits = False  # it has only just overtaken the other, whose word is out of date
    assert find_stall(views, TimeLimits()).kind is StallKind.STUCK


def test_ranks_that_wait_with_different_counts_of_collectives_are_a_mismatch():
    def kind(*counts):
        waiting = [
            view(rank, 40, collectives=count, collective="the gradient reduction")
            for rank, count in enumerate(counts)
        ]
        return find_stall(waiting, TimeLimits()).kind

    assert (kind(8, 6), kind(8, 8)) == (StallKind.MISMATCH, StallKind.LINK)


@pytest.mark.parametrize(
    ("facts", "explained_at", "acted_on_at"),
    [
        ({}, 30, 300),
        ({"usual_step_seconds": 100}, 300, 500),
        ({"warm": False}, 30, 600),
        ({"phase": Phase.PROBING, "collective": "the first all-reduce"}, 30, 60),
        ({"phase": Phase.BUILDING}, 30, 1800),
        ({"phase": Phase.SCORING, "idle": 0}, 30, 7200),
        ({"compiling": True, "idle": 0}, 30, 7200),
    ],
)
def test_the_default_limits(facts, explained_at, acted_on_at):
    assert find_stall([view(0, explained_at - 1, **facts)], TimeLimits()) is None
    assert find_stall([view(0, explained_at, **facts)], TimeLimits()).seconds_left > 0
    assert find_stall([view(0, acted_on_at, **facts)], TimeLimits()).seconds_left == 0


def test_kills_only_spend_the_budget_and_remedies_do_not():
    policy = RestartPolicy(2, [])
    assert all(policy.decide(Outcome(Ending.REMEDIED, step=step)).restart for step in range(9))
    decisions = [policy.decide(Outcome(Ending.KILLED, step=4)).restart for _ in range(3)]
    assert decisions == [True, True, False]


@pytest.mark.parametrize("ending", [Ending.STALL, Ending.ERROR, Ending.CRASH])
def test_the_same_fault_twice_at_one_step_ends_the_run(ending):
    policy = RestartPolicy(9, [])
    decisions = [policy.decide(Outcome(ending, step=step)).restart for step in (3, 4, 4)]
    assert decisions == [True, True, False]


@pytest.mark.parametrize(
    ("waited", "fetching", "expected"),
    [
        ((4, 5), 1, []),
        ((18, 19), 1, ["slow_collectives"]),
        ((3, 25), 1, ["slow_rank"]),
        ((17, 17), 12, ["slow_data"]),  # the ranks take turns to wait for each other's data
    ],
)
def test_lost_time_is_put_down_to_its_cause(tmp_path, waited, fetching, expected):
    Heartbeat(tmp_path / "beat").record_step_time(0.3)
    start, seconds = read_heartbeat(tmp_path / "beat"), [0.0] * len(Phase)
    seconds[Phase.FETCHING], seconds[Phase.COMPUTING] = fetching, 30 - fetching
    later = {rank: copy.copy(start) for rank in range(2)}
    for reading, own in zip(later.values(), waited, strict=True):
        reading.step, reading.collectives, reading.waited = 100, 5600, own
        reading.seconds[:] = seconds
    guard = PaceGuard()
    guard.check({0: start, 1: start})
    found = guard.check(later)
    assert [slowness.kind for slowness in found] == expected
    if expected == ["slow_collectives"]:
        assert "train.batch_size" in found[0].message
        assert "about 56 exchanges a step. train.sync_bn=false" in found[0].message
