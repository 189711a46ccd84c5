"""Start contenders, and let them take turns on the machine."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from robusttrain.watch.resources import usable_cores
from scripts.benchmark.stamps import FILE_VARIABLE, STRIDE_VARIABLE, Stamp, read_stamps

ROOT = Path(__file__).resolve().parents[2]
OURS = "robusttrain"
_PATIENCE = 600


class Contender:
    """One training job, until it is closed. `arguments` are a config and its overrides."""

    def __init__(self, framework: str, ranks: int, arguments: list[str], stride: int = 1) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="benchmark-")
        folder = Path(self.scratch.name)
        self.run_dir, self.file, self.log = folder / "run", folder / "stamps", folder / "log"
        self.file.touch()
        environment = {
            **os.environ,
            FILE_VARIABLE: str(self.file),
            STRIDE_VARIABLE: str(stride),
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
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # they meet in a file
        environment.setdefault("OMP_NUM_THREADS", str(threads))
        self.roots = [
            self._start(
                ["scripts.benchmark.peers", framework, *arguments],
                {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(ranks)
        ]

    def stamps(self, after: float = 0.0) -> list[Stamp]:
        return [stamp for stamp in read_stamps(self.file) if stamp.time > after]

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
                raise RuntimeError(f"A contender failed:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.1)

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


@contextlib.contextmanager
def warmed_up(
    starts: Mapping[str, Callable[[], Contender]], stamps: int = 2
) -> Iterator[dict[str, Contender]]:
    """All contenders, each suspended once it has made its first steps."""
    with contextlib.ExitStack() as stack:
        ready = {}
        for name, start in starts.items():
            ready[name] = contender = stack.enter_context(contextlib.closing(start()))
            contender.wait_for_stamps(stamps)
            contender.tell_all("suspend")
        yield ready


def take_turns(
    contenders: Mapping[str, Contender], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each one's mean step time in each round. Short turns spread the machine's drift evenly, and
    while one runs, every process of the others is suspended, a watcher included."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            contender, resumed = contenders[name], time.monotonic()
            contender.tell_all("resume")
            time.sleep(seconds)
            first, *_, last = contender.wait_for_stamps(3, resumed)
            contender.tell_all("suspend")
            times[name].append((last.time - first.time) / (last.step - first.step))
    return times
