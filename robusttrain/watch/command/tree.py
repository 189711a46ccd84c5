"""All processes of a watched command, whether or not they are Python."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator

import psutil


class ProcessTree:
    def __init__(self) -> None:
        """Make it before the command starts: the children that exist by then are not the job's."""
        self.spared = {child.pid for child in psutil.Process().children()}
        self._children: dict[int, list[psutil.Process]] = {}

    def refresh(self) -> list[psutil.Process]:
        """The job's live processes, parents first. This process adopts the orphans among them."""
        children = defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                with process.oneshot():
                    if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        children[process.ppid()].append(process)
        self._children = dict(children)
        return list(self.below(os.getpid(), self.spared))

    def below(self, pid: int, without: Collection[int] = ()) -> Iterator[psutil.Process]:
        """As of the last `refresh`. `without` also leaves out what descends from those."""
        for child in self._children.get(pid, []):
            if child.pid not in without:
                yield child
                yield from self.below(child.pid, without)


def name_process(process: psutil.Process) -> str:
    return f"process {process.pid} ({_command_line(process)})"


def _command_line(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        words = process.cmdline() or [process.name()]
        line = " ".join(" ".join([os.path.basename(words[0]), *words[1:]]).split())
        return line if len(line) <= 60 else f"{line[:57]}..."
    return "it has ended"
