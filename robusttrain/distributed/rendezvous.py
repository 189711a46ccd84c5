"""The rendezvous under torchrun, whose store keeps its keys across restarts."""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from robusttrain.errors import TrainingFailed
from robusttrain.process.rank_info import RankInfo
from robusttrain.rundir import console
from robusttrain.watch.messages import name_ranks
from robusttrain.watch.waits import Waits

_POLL_SECONDS = 0.02


def join(rank_info: RankInfo, limit: float) -> tuple[dist.Store, str]:
    """A store with none of an earlier attempt's keys, and a name for this attempt.

    Restart counts can differ between machines, so they cannot be that name. Rank 0 picks a random
    one. Each other rank posts a new random token, and gets the name as the answer to that token.
    """
    if dist.is_initialized():
        shared = dist.distributed_c10d._get_default_store()
    else:
        shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=limit)))
    store = dist.PrefixStore("robusttrain", shared)
    attempt = _join_as_host(store, rank_info, limit) if rank_info.rank == 0 else None
    attempt = attempt or _join_as_guest(store, rank_info, limit)
    return dist.PrefixStore(attempt, store), attempt


def _join_as_host(store: dist.Store, rank_info: RankInfo, limit: float) -> str:
    attempt, timer = secrets.token_hex(8), _JoinTimer(limit)
    missing = set(range(1, rank_info.world_size))
    while missing:
        for rank in sorted(missing):
            if store.check([f"{attempt}/joined/{rank}"]):
                missing.remove(rank)
            elif store.check([f"token/{rank}"]):
                store.set(f"answer/{store.get(f'token/{rank}').decode()}", attempt)
        if missing:
            timer.wait_for(missing)
    store.set(f"{attempt}/complete", "1")
    return attempt


def _join_as_guest(store: dist.Store, rank_info: RankInfo, limit: float) -> str:
    token, timer = secrets.token_hex(8), _JoinTimer(limit)
    store.set(f"token/{rank_info.rank}", token)
    while not store.check([f"answer/{token}"]):
        timer.wait_for({0})
    attempt = store.get(f"answer/{token}").decode()
    store.set(f"{attempt}/joined/{rank_info.rank}", "1")
    while not store.check([f"{attempt}/complete"]):
        others = range(1, rank_info.world_size)
        timer.wait_for({r for r in others if not store.check([f"{attempt}/joined/{r}"])} or {0})
    return attempt


class _JoinTimer:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.waited = 0.0
        self.told = False

    def wait_for(self, ranks: set[int]) -> None:
        started = time.monotonic()
        time.sleep(_POLL_SECONDS if self.waited < 2 else 0.25)
        self.waited += min(time.monotonic() - started, 1.0)
        hint = "Check that it was started, and that it reaches fit() or evaluate() as well."
        if self.waited >= self.limit:
            raise TrainingFailed(
                f"Start-up failed: {name_ranks(ranks)} never joined in {self.limit:.0f} s "
                f"(guards.startup_timeout). {hint}"
            )
        if self.waited >= Waits.explain and not self.told:
            self.told = True
            console.warn(
                f"Waiting for {name_ranks(ranks)} to join, for {self.waited:.0f} s. {hint}"
            )
