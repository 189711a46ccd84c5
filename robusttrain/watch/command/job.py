"""The Python processes of a watched command: which are ranks, and which ranks belong together."""

import contextlib
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from robusttrain.watch.command import injected
from robusttrain.watch.command.calls import CallComparison
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.processes import INJECTED_PACKAGE, JobProcess, Membership

_ANSWER_SECONDS = 1.0
_DUMP_SECONDS = 3.0
_KEEP_SECONDS = 5.0  # for the parent to report how a process ended
_MOST_ENDED = 256


def inject(folder: Path) -> dict[str, str]:
    """The environment in which every Python process publishes into `folder`."""
    source, caches = Path(injected.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, folder / INJECTED_PACKAGE, ignore=caches, copy_function=shutil.copyfile)
    (folder / INJECTED_PACKAGE / "sitecustomize.py").rename(folder / "sitecustomize.py")
    (folder / recorder.home_mark()).touch()
    path = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


@dataclass(eq=False)
class World:
    """The ranks on this machine that have called `init_process_group` with one address."""

    membership: Membership  # of the first to come
    ranks: dict[int, JobProcess] = field(default_factory=dict)
    comparisons: dict[str, CallComparison] = field(
        default_factory=lambda: defaultdict(CallComparison)
    )

    def read_calls(self) -> None:
        for rank, process in self.ranks.items():
            for group, call in process.new_calls():
                self.comparisons[group.name].add(rank, call)

    def compare(self) -> None:
        for name, ranks in self.groups().items():
            self.comparisons[name].advance(ranks)

    def groups(self) -> dict[str, list[int]]:
        """Each process group's ranks on this machine. Empty if a rank's record has gaps."""
        if any(process.incomplete for process in self.ranks.values()):
            return {}
        groups = (group for process in self.ranks.values() for group in process.groups.values())
        return {group.name: [r for r in group.ranks if r in self.ranks] for group in groups}


@dataclass
class Cohort:
    """Processes that are judged together: a world, or what runs when no world does."""

    members: list[JobProcess]
    world: World | None = None


class WatchedJob:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[int, JobProcess] = {}
        self.worlds: list[World] = []
        self.has_seen_any = False
        self._placed: set[JobProcess] = set()
        self._known: set[str] = set()
        self._statuses: dict[int, tuple[int, float]] = {}

    def update(self) -> None:
        # Calls first: every rank that they involve has joined by then, and is found below.
        self._read_calls()
        self._find_new()
        for process in self.processes.values():
            if process.is_alive:
                process.update()
            while process.reaped:
                self.note_exit(*process.reaped.pop())
            if process.membership and process not in self._placed:
                self._place(process, process.membership)
        self._compare()
        self._apply_statuses()
        self._forget_ended()

    def note_exit(self, pid: int, status: int, at: float) -> None:
        self._statuses[pid] = status, at

    def look_at(self, processes: list[JobProcess]) -> None:
        """Get their stacks."""
        alive = [process for process in processes if process.is_alive]
        for process in alive:
            process.ask()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            if all(process.has_answered or not process.serving_thread for process in alive):
                break
            time.sleep(0.02)
        self._read_calls()
        for process in alive:
            if process.has_answered:
                process.read_answer()
        self._read_calls()
        self._compare()

    def insist(self, processes: list[JobProcess]) -> bool:
        """Get the stacks that `look_at` could not. Returns whether there were any."""
        asked = [process for process in processes if process.ask_by_signal()]
        deadline = time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline and not all(one.sighting.stack for one in asked):
            time.sleep(0.05)
            for process in asked:
                process.read_dump()
        return bool(asked)

    def cohorts(self) -> list[Cohort]:
        """Those that are still running."""
        live = [world for world in self.worlds if any(p.is_alive for p in world.ranks.values())]
        return [self.cohort_of(world) for world in live] or [self.outside_worlds(alive=True)]

    def cohort_of(self, world: World) -> Cohort:
        """With the processes that were started as its missing ranks, but have not joined."""
        members = dict(world.ranks)
        if len(members) < world.membership.size:
            joined = {process.pid for process in members.values()}
            parents = {process.lineage[0] for process in members.values()}
            began = min(process.born for process in members.values()) / 1e9
            for one in sorted(self._outsiders(), key=lambda process: -process.born):
                is_related = one.lineage[0] in parents | joined or one.pid in parents
                is_current = one.is_alive or one.ended_at > began
                if one.rank is not None and is_related and is_current and self._has_own_rank(one):
                    members.setdefault(one.rank, one)
        return Cohort([members[rank] for rank in sorted(members)], world)

    def outside_worlds(self, alive: bool) -> Cohort:
        """The processes that most look like the training, and not like its launcher or helpers."""
        others = [one for one in self._outsiders() if one.is_alive or not alive]
        ranks = [one for one in others if one.rank is not None and self._has_own_rank(one)]
        launchers = {above for one in ranks for above in self.ancestors(one)}
        if ranks := [one for one in ranks if one not in launchers]:
            return Cohort(sorted(ranks, key=lambda process: process.rank or 0))
        training = [one for one in others if one.state[recorder.MOVED_AT]]
        chosen = training or [one for one in others if one.has_torch] or others
        return Cohort([one for one in chosen if not set(self.ancestors(one)) & set(chosen)])

    def name_of(self, process: JobProcess) -> str:
        owner = self.processes.get(process.owner)
        return f"{owner.name}'s loader worker" if owner else process.name

    @property
    def has_lost_files(self) -> bool:
        return not (self.folder / "sitecustomize.py").exists()

    def touch_files(self) -> None:
        """Cleaners of the temporary folder delete what looks old."""
        for file in (self.folder, *self.folder.rglob("*")):
            with contextlib.suppress(OSError):
                os.utime(file)

    def workers_of(self, process: JobProcess) -> list[JobProcess]:
        return [one for one in self.processes.values() if one.owner == process.pid]

    def ancestors(self, process: JobProcess) -> Iterator[JobProcess]:
        """The Python processes above it."""
        for pid in process.lineage:
            if (above := self.processes.get(pid)) and above.born < process.born:
                yield above
                yield from self.ancestors(above)
                return

    def _read_calls(self) -> None:
        for world in self.worlds:
            world.read_calls()

    def _compare(self) -> None:
        for world in self.worlds:
            world.compare()

    def _outsiders(self) -> list[JobProcess]:
        return [one for one in self.processes.values() if not one.membership and not one.owner]

    def _has_own_rank(self, process: JobProcess) -> bool:
        """A rank's subprocesses inherit its variables."""
        return not any(
            above.rank == process.rank
            and (above.membership or above.spawn_index is not None or _same_launch(above, process))
            for above in self.ancestors(process)
        )

    def _find_new(self) -> None:
        names = set()
        with contextlib.suppress(OSError):
            names = {name[:-7] for name in os.listdir(self.folder) if name.endswith(".events")}
        for name in sorted(names - self._known, key=lambda name: int(name.split("-")[1])):
            with contextlib.suppress(OSError, ValueError):
                process = JobProcess(self.folder / name)
                if replaced := self.processes.get(process.pid):  # by `exec`
                    replaced.ended_at, replaced.status = time.time(), 0
                    replaced.remove_files()
                self.processes[process.pid], self.has_seen_any = process, True
        self._known = names

    def _place(self, process: JobProcess, membership: Membership) -> None:
        """A rank that is already taken begins a new world, as when a script runs a second job."""
        self._placed.add(process)
        same = [w for w in self.worlds if _rendezvous(w.membership) == _rendezvous(membership)]
        if not same or membership.rank in same[-1].ranks:
            same.append(World(membership))
            self.worlds.append(same[-1])
        same[-1].ranks[membership.rank] = process

    def _apply_statuses(self) -> None:
        for pid, (status, at) in list(self._statuses.items()):
            process = self.processes.get(pid)
            if process and not process.is_alive and process.status is None:
                process.status, process.ended_at = status, min(process.ended_at, at)
            if at < time.time() - _KEEP_SECONDS:
                del self._statuses[pid]

    def _forget_ended(self) -> None:
        """A long job starts new loader workers without end."""
        old = time.time() - _KEEP_SECONDS
        ended = [one for one in self.processes.values() if 0 < one.ended_at < old]
        kept = [one for one in ended if one.membership or one.rank is not None or one.status]
        for process in set(ended) - set(kept[-_MOST_ENDED:]):
            del self.processes[process.pid]
            self._placed.discard(process)
            process.remove_files()
        self.worlds = [
            world for world in self.worlds if any(p in self._placed for p in world.ranks.values())
        ]


def _rendezvous(membership: Membership) -> tuple[str, str]:
    return membership.address, membership.attempt


def _same_launch(parent: JobProcess, child: JobProcess) -> bool:
    """Kubernetes gives torchrun itself a RANK, but only its ranks have a LOCAL_RANK."""
    return parent.variables == child.variables and child.spawn_index is None
