"""Start, follow and end one training job."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from robusttrain.watch.resources import usable_cores
from scripts.benchmark.stamps import FOLDER_VARIABLE, Stamp, Turn, read_stamps

ROOT = Path(__file__).resolve().parents[2]
OURS = "robusttrain"
WATCHED = "watched"  # the bare loop, under `robusttrain watch`
_PATIENCE = 600


class Entry(NamedTuple):
    framework: str
    ranks: int
    arguments: list[str]  # a config and its overrides


class Contender:
    """One training job, until it is closed."""

    def __init__(self, entry: Entry, takes_turns: bool = False) -> None:
        self.entry = entry
        framework, ranks, arguments = entry
        self.scratch = tempfile.TemporaryDirectory(prefix="benchmark-")
        self.folder = folder = Path(self.scratch.name)
        self.run_dir, self.log = folder / "run", folder / "log"
        self.turn = Turn.create(folder) if takes_turns else None
        environment = {
            **os.environ,
            FOLDER_VARIABLE: str(folder),
            "TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        arguments = [*arguments, f"run.dir={self.run_dir}", f"run.devices={ranks}"]
        self.started = time.monotonic()
        if framework == OURS:
            self.roots = [self._start([OURS, "fit", *arguments], environment)]
            return
        threads = max(usable_cores() // ranks, 1)
        environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # rendezvous by file
        environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
        environment.setdefault("OMP_NUM_THREADS", str(threads))
        if framework == WATCHED:
            each = [f'RANK={rank} LOCAL_RANK={rank} "$@" &' for rank in range(ranks)]
            bare = [sys.executable, "-m", "scripts.benchmark.peers", "bare", *arguments]
            script = ["sh", "-c", " ".join([*each, "wait"]), "sh"]
            self.roots = [self._start([OURS, "watch", *script, *bare], environment)]
            return
        self.roots = [
            self._start(
                ["scripts.benchmark.peers", framework, *arguments],
                {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(ranks)
        ]

    def stamps(self, after: float = 0.0) -> list[Stamp]:
        return [one for one in self.stamps_of_all_ranks() if one.rank == 0 and one.time > after]

    def stamps_of_all_ranks(self) -> list[Stamp]:
        return read_stamps(self.folder)

    def wait_for_stamps(self, count: int, after: float = 0.0) -> list[Stamp]:
        self.wait_for(lambda: len(self.stamps(after)) >= count)
        return self.stamps(after)

    def wait_for(self, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            has_ended = any(root.poll() is not None for root in self.roots)
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                fate = "ended early" if has_ended else f"made no progress in {_PATIENCE} s"
                said = self.log.read_text(errors="replace")[-3000:]
                raise RuntimeError(f"The contender {self.entry.framework} {fate}:\n{said}")
            time.sleep(0.01)

    def processes(self) -> list[psutil.Process]:
        found = []
        for root in self.roots:
            with contextlib.suppress(psutil.Error):
                found += [root, *root.children(recursive=True)]
        return found

    def tell_all(self, method: str) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                getattr(process, method)()

    def close(self) -> None:
        self.tell_all("suspend")
        self.tell_all("kill")
        for root in self.roots:
            root.wait()
        self.scratch.cleanup()

    def _start(self, words: list[str], environment: dict[str, str]) -> psutil.Popen:
        with self.log.open("ab") as log:
            return psutil.Popen(
                [sys.executable, "-m", *words],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
