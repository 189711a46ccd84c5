"""What the watcher writes into the run folder: live rank views, status and diagnoses.

All of it goes through one thread, so that a run folder that hangs cannot hang the watcher.
"""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from robusttrain.rundir.files import read_json, write_atomically, write_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.remedies import StalledSample
from robusttrain.watch.heartbeat import HeartbeatReading, Phase
from robusttrain.watch.stalls import RankView
from robusttrain.watch.waits import Waits
from robusttrain.wording import printable


class StatusWriter:
    def __init__(self, folder: RunFolder, attempt: str, first_rank: int) -> None:
        self.folder = folder
        self.attempt = attempt
        self.file = folder.live / f"machine-{first_rank}.json"
        before = read_json(self.file)  # of this attempt, if this watcher replaces another
        timed = before if before.get("attempt") == attempt else read_json(folder.status)
        self.earlier_seconds = timed.get("seconds", {})
        self.others: dict[str, dict[str, Any]] = {}
        self.silence: dict[str, tuple[float, float]] = {}
        self.earlier_diagnosis: bytes | None = None
        self.jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="status", daemon=True).start()

    def record(self, kind: str, step: int, message: str, **details: Any) -> None:
        self.jobs.put(lambda: self.folder.events().record(kind, step, message, **details))

    def add_remedy(self, remedy: StalledSample) -> str:
        """Like `Remedies.add`. A write that is only slow does not count as a problem."""
        problems: list[str] = []
        self.jobs.put(lambda: problems.append(self.folder.remedies().add(remedy)))
        self.flush()
        return "".join(problems)

    def publish(self, views: list[RankView], first: HeartbeatReading | None) -> None:
        """Write this machine's rank views, and read the others'. `first` is rank 0's heartbeat."""
        ranks = [dataclasses.asdict(view) for view in views]
        if self.jobs.qsize() < 10:
            self.jobs.put(lambda: self._exchange(ranks, first))

    def remote_views(self, elapsed: float) -> list[RankView]:
        views = []
        for name, machine in list(self.others.items()):
            stamp, silent = self.silence.get(name, (0.0, 0.0))
            silent = silent + elapsed if stamp == machine["time"] else 0.0
            self.silence[name] = machine["time"], silent
            for stored in machine["ranks"]:
                view = RankView(**stored)
                view.quiet, view.idle = view.quiet + silent, view.idle + silent
                view.unreachable = silent > Waits.silent and not view.ending
                views.append(view)
        return views

    def diagnose(self, text: str, provisional: bool = False) -> None:
        self.jobs.put(lambda: self._write_diagnosis(text, provisional))

    def withdraw_diagnosis(self) -> None:
        """The stall ended by itself: put back what diagnosis.txt held before."""
        self.jobs.put(self._restore_diagnosis)

    def flush(self, timeout: float = 5.0) -> None:
        done = threading.Event()
        self.jobs.put(done.set)
        done.wait(timeout)

    def close(self) -> None:
        self.flush()
        self.jobs.put(None)

    def _work(self) -> None:
        while job := self.jobs.get():
            with contextlib.suppress(OSError):
                job()

    def _exchange(self, ranks: list[dict[str, Any]], first: HeartbeatReading | None) -> None:
        for file in self.folder.live.glob("machine-*.json"):
            machine = read_json(file) if file != self.file else {}
            if machine.get("attempt") == self.attempt:
                self.others[file.name] = machine
        if first and first.total_steps + first.step:  # training has begun
            seconds = dict(self.earlier_seconds)
            for phase in Phase:
                if first.seconds[phase]:
                    name = phase.name.lower()
                    seconds[name] = round(seconds.get(name, 0) + first.seconds[phase], 3)
            where = {"step": first.step, "total_steps": first.total_steps or None}
            self.folder.update_status(state="running", message="", seconds=seconds, **where)
        own = {"version": 1, "attempt": self.attempt, "time": time.time(), "ranks": ranks}
        write_json(self.file, own | {"seconds": self.earlier_seconds}, durable=False)

    def _write_diagnosis(self, text: str, provisional: bool) -> None:
        file = self.folder.diagnosis
        if not provisional:
            self.earlier_diagnosis = None
        elif self.earlier_diagnosis is None:
            self.earlier_diagnosis = file.read_bytes() if file.exists() else b""
        content = f"{time.strftime('%Y-%m-%d %H:%M:%S')}\n{printable(text)}\n".encode(
            errors="replace"
        )
        write_atomically(file, content, durable=False)
        with (self.folder.logs / "diagnoses.txt").open("ab") as history:
            history.write(content + b"\n")

    def _restore_diagnosis(self) -> None:
        if self.earlier_diagnosis:
            write_atomically(self.folder.diagnosis, self.earlier_diagnosis, durable=False)
        elif self.earlier_diagnosis is not None:
            self.folder.diagnosis.unlink()
        self.earlier_diagnosis = None
