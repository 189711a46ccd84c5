"""From facts to verdicts: who is at fault, when to act, and whether to restart."""

import random

import pytest

from robusttrain.launch.recovery import RestartPolicy
from robusttrain.watch.board import Ending, Outcome
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.verdict import Kind, Policy, RankView, judge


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
    stall = judge(views, Policy())
    assert (stall.kind, [culprit.rank for culprit in stall.culprits]) == (Kind.STUCK, late)


def test_on_a_gpu_the_rank_that_started_fewest_collectives_is_at_fault():
    views = [view(0, 40, collectives=8), view(1, 40, collectives=7)]
    assert [culprit.rank for culprit in judge(views, Policy()).culprits] == [1]


@pytest.mark.parametrize(
    ("facts", "explained_at", "acted_on_at"),
    [
        ({}, 30, 300),
        ({"usual_step_seconds": 100}, 300, 500),
        ({"warm": False}, 30, 600),
        ({"phase": Phase.BUILDING}, 30, 1800),
        ({"phase": Phase.SCORING, "idle": 0}, 30, 7200),
        ({"compiling": True, "idle": 0}, 30, 7200),
    ],
)
def test_the_default_limits(facts, explained_at, acted_on_at):
    assert judge([view(0, explained_at - 1, **facts)], Policy()) is None
    assert judge([view(0, explained_at, **facts)], Policy()).seconds_left > 0
    assert judge([view(0, acted_on_at, **facts)], Policy()).seconds_left == 0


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
