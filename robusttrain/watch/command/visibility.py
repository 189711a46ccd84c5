"""Say when the job, or a part of it, cannot be seen into."""

import contextlib
import itertools
import os
import re
from pathlib import Path

import psutil

from robusttrain.watch.command.job import WatchedJob
from robusttrain.watch.command.tree import name_process
from robusttrain.watch.waits import Waits

CANNOT_SEE = "robusttrain watch cannot see into"
NO_PYTHON = (
    f"{CANNOT_SEE} this job: no Python process of it has reported. If Python runs in a container, "
    "on another machine or as another user, run `robusttrain watch` there."
)
# Programs whose work is done by processes that are not their children
_REMOTE = ("ssh", "srun", "sbatch", "pdsh", "docker", "podman", "kubectl", "sudo")
_IGNORES_PYTHONPATH = re.compile(r"-[bBdiOPqRsuvx]*([IES])\w*")


class Visibility:
    def __init__(self, job: WatchedJob, command_pid: int) -> None:
        self.job, self.command_pid = job, command_pid
        self.has_spoken = self._has_lost_files = False
        self._unseen_since: dict[int, float] = {}

    def check(self, processes: list[psutil.Process], clock: float) -> str:
        """A message, at most once for the whole job."""
        if self.has_spoken:
            return ""
        message = next(filter(None, (self._of_process(one, clock) for one in processes)), "")
        if not message and not self.job.has_seen_any and clock >= Waits.unseen:
            message = NO_PYTHON
        self.has_spoken = bool(message)
        return message

    def lost_files(self) -> str:
        if self._has_lost_files:
            return ""
        self._has_lost_files = self.has_spoken = True
        return (
            f"{CANNOT_SEE} this job any longer: something has deleted {self.job.folder}. The job "
            "goes on. Next time, set TMPDIR to a folder that is not cleared."
        )

    def _of_process(self, process: psutil.Process, clock: float) -> str:
        with contextlib.suppress(psutil.Error, OSError):
            if known := self.job.processes.get(process.pid):
                return known.incomplete and (
                    f"{CANNOT_SEE} the collectives of this version of torch ({known.incomplete}). "
                    "It still shows where each rank stands."
                )
            if not _is_python(process):
                return ""
            age = clock - self._unseen_since.setdefault(process.pid, clock)
            is_daemon = process.ppid() == os.getpid() and process.pid != self.command_pid
            is_helper = is_daemon or any(
                above.pid in self.job.processes for above in process.parents()
            )
            if is_helper and b"libtorch" not in Path(f"/proc/{process.pid}/maps").read_bytes():
                return ""
            reason = self._reason(process)
            if (reason and (age >= 1 or process.pid == self.command_pid)) or age >= Waits.unseen:
                reason = reason or "it has not reported. It needs Python 3.8 or newer, and TMPDIR"
                who = name_process(process)
                return f"{CANNOT_SEE} {who}, and cannot explain its hangs: {reason}."
        return ""

    def _reason(self, process: psutil.Process) -> str:
        words = process.cmdline()[1:]
        for word in itertools.takewhile(lambda word: word[:1] == "-" and word != "-c", words):
            if flag := _IGNORES_PYTHONPATH.fullmatch(word):
                return f"Python's flag -{flag[1]} keeps it out. Leave out that flag"
        variables = process.environ()
        if variables and str(self.job.folder) not in variables.get("PYTHONPATH", ""):
            return "something replaced PYTHONPATH. Add to it instead: PYTHONPATH=.:$PYTHONPATH"
        return ""


def works_elsewhere(processes: list[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() in _REMOTE:
                return True
    return False


def _is_python(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()).startswith("python")
