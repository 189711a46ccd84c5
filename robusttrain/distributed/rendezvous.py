"""The rendezvous of ranks that another launcher started. torchrun's store outlives a restart."""

import contextlib
import json
import os
import secrets
import socket
import time
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from threading import Event, Thread

import torch.distributed as dist

from robusttrain.errors import ConfigError, SeparateRuns, TrainingFailed
from robusttrain.process.launchers import Launch
from robusttrain.process.rank_info import RankInfo
from robusttrain.rundir import console
from robusttrain.watch.messages import name_ranks
from robusttrain.watch.waits import Waits
from robusttrain.wording import first_line

_POLL_SECONDS = 0.02
_CONNECT_SECONDS = 5.0

# Kept open, or another rank's next `fit()` could reach rank 0's store just as it closes.
_stores: dict[tuple[str, int], dist.Store] = {}


def join(rank_info: RankInfo, launch: Launch | None, limit: float) -> tuple[dist.Store, str]:
    """A store with none of an earlier attempt's keys, and a name for this attempt.

    Restart counts can differ between machines, so they cannot be that name. Rank 0 picks a random
    one. Each other rank posts a new random token, and gets the name as the answer to that token.
    """
    timer = _JoinTimer(limit, launch)
    if dist.is_initialized() or not launch:
        shared = dist.distributed_c10d._get_default_store()
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=limit)))
    else:
        place = launch.address, launch.port
        if place not in _stores:
            _stores[place] = _connect(launch, timer) if launch.rank else _listen(launch, limit)
        shared = _stores[place]
    store = dist.PrefixStore("robusttrain", shared)
    try:
        attempt = (_join_as_guest if rank_info.rank else _join_as_host)(store, rank_info, timer)
    except dist.DistError:
        raise TrainingFailed(f"Start-up failed: rank 0 has gone. {timer.hint}") from None
    return dist.PrefixStore(attempt, store), attempt


def find_local_ranks(store: dist.Store, rank_info: RankInfo, run_dir: Path) -> RankInfo:
    """Ranks are on one machine if they see the same files, processes and loopback interface."""
    machine = [socket.gethostname()]
    with contextlib.suppress(OSError):
        machine += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "net")]
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    rank, size = rank_info.rank, rank_info.world_size
    store.set(f"place/{rank}", json.dumps([machine, os.path.realpath(run_dir)]))
    machines, folders = zip(
        *(json.loads(store.get(f"place/{other}")) for other in range(size)), strict=True
    )
    if "RANK" not in os.environ and len(set(folders)) == size and not dist.is_initialized():
        raise SeparateRuns
    for other in range(size):
        if folders[other] != folders[first := machines.index(machines[other])]:
            raise ConfigError(
                f"Ranks {first} and {other} of one job have different run folders, "
                f"{folders[first]} and {folders[other]}. Give them one run.dir. For separate "
                "runs, set WORLD_SIZE=1 and unset RANK."
            )
    local = tuple(other for other in range(size) if machines[other] == machine)
    return RankInfo(rank, size, local.index(rank), len(local), local)


def _tcp_store(launch: Launch, limit: float) -> dist.Store:
    return dist.TCPStore(
        # A pod's name may not resolve until the pod is ready, and rank 0 needs no name for itself.
        launch.address if launch.rank else "localhost",
        launch.port,
        is_master=launch.rank == 0,
        timeout=timedelta(seconds=limit),
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV", str(int(os.name != "nt"))) == "1",
    )


def _listen(launch: Launch, limit: float) -> dist.Store:
    try:
        return _tcp_store(launch, limit)
    except RuntimeError as error:
        raise ConfigError(
            f"Rank 0 cannot open port {launch.port} ({first_line(error)}). This process has "
            f"{launch}. Check that no other has rank 0, or set MASTER_PORT to a free port."
        ) from None


def _connect(launch: Launch, timer: "_JoinTimer") -> dist.Store:
    """In a thread, since a lookup of a name, or another program on that port, can block."""
    found: Future[dist.Store] = Future()
    is_over = Event()

    def keep_trying() -> None:
        while not found.done() and not is_over.wait(10 * _POLL_SECONDS):
            # torch would log pages for each failed try.
            with contextlib.suppress(OSError, RuntimeError, UnicodeError):
                socket.create_connection((launch.address, launch.port), _CONNECT_SECONDS).close()
                found.set_result(_tcp_store(launch, timer.limit))

    Thread(target=keep_trying, name="rendezvous", daemon=True).start()
    try:
        while not found.done():
            timer.wait_for({0})
    finally:
        is_over.set()
    return found.result()


def _join_as_host(store: dist.Store, rank_info: RankInfo, timer: "_JoinTimer") -> str:
    attempt, missing = secrets.token_hex(8), set(range(1, rank_info.world_size))
    while missing:
        for rank in sorted(missing):
            if store.check([f"{attempt}/joined/{rank}"]):
                missing.remove(rank)
            elif store.check([f"token/{rank}"]):
                store.set(f"answer/{store.get(f'token/{rank}').decode()}", attempt)
        if missing:
            timer.wait_for(missing)
    store.set(f"{attempt}/complete", str(rank_info.world_size))
    return attempt


def _join_as_guest(store: dist.Store, rank_info: RankInfo, timer: "_JoinTimer") -> str:
    token = secrets.token_hex(8)
    store.set(f"token/{rank_info.rank}", token)
    while not store.check([f"answer/{token}"]):
        timer.wait_for({0})
    attempt = store.get(f"answer/{token}").decode()
    store.set(f"{attempt}/joined/{rank_info.rank}", "1")
    while not store.check([f"{attempt}/complete"]):
        others = range(1, rank_info.world_size)
        timer.wait_for({r for r in others if not store.check([f"{attempt}/joined/{r}"])} or {0})
    if (size := int(store.get(f"{attempt}/complete"))) != rank_info.world_size:
        raise ConfigError(f"Rank 0 has WORLD_SIZE={size}, and rank {rank_info.rank} has another.")
    return attempt


class _JoinTimer:
    def __init__(self, limit: float, launch: Launch | None) -> None:
        self.limit = limit
        self.waited = 0.0
        self.told = False
        self.hint = "Check that it was started, and that it reaches fit() or evaluate() as well."
        if launch and not launch.is_torchrun:
            self.hint += (
                f"\nThis process is rank {launch.rank} of {launch.world_size} because of {launch}. "
                "Every rank needs the same MASTER_ADDR, which names rank 0's machine, and the same "
                f"MASTER_PORT. To run alone, unset {launch.variables[0]}."
            )

    def wait_for(self, ranks: set[int]) -> None:
        started = time.monotonic()
        time.sleep(_POLL_SECONDS if self.waited < 2 else 0.25)
        self.waited += min(time.monotonic() - started, 1.0)
        if self.waited >= self.limit:
            raise TrainingFailed(
                f"Start-up failed: {name_ranks(ranks)} never joined in {self.limit:.0f} s "
                f"(guards.startup_timeout). {self.hint}"
            )
        if self.waited >= Waits.explain and not self.told:
            self.told = True
            console.warn(
                f"Waiting for {name_ranks(ranks)} to join, for {self.waited:.0f} s of at most "
                f"{self.limit:.0f}. {self.hint}"
            )
