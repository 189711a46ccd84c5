"""Run jobs under `robusttrain watch`, and take its reports apart.

WATCHED_PYTHON names another Python for the jobs on CPUs, such as one with an old torch.
"""

import os
import re
import sys
from pathlib import Path

from harness import PYTHON, line_of
from warm import launching

JOBS = Path(__file__).parent / "jobs"
JOB_PYTHON = os.environ.get("WATCHED_PYTHON", sys.executable)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def watch(space, *words, env=None, before=(), **options):
    """Always as a new interpreter: a warm fork would not load `sitecustomize`."""
    with launching.cold():
        command = [*before, *PYTHON, "watch", *words]
        return space.launch(command, env=LOOPBACK | (env or {}), **options)


def worlds(device, module, names):
    python = JOB_PYTHON if device == "cpu" else sys.executable
    return ["--", python, JOBS / "worlds.py", device, *(f"{module}:{name}" for name in names)]


def at(comment, file="stalls.py"):
    """`stalls.py:N`, for the line that ends with that comment."""
    return line_of(f"# {comment}", f"watch/jobs/{file}").removeprefix("watch/jobs/")


def reports_in(output):
    output = output.replace(f"{JOBS}/", "")
    return re.findall(r"^(?:The job has|Start-up has).*?^All stacks: \S+$", output, re.M | re.S)


def row(report, who):
    """The first row of the report about that rank, or those ranks."""
    found = re.search(rf"^  {who}  +(.*)$", report, re.M)
    assert found, f"no row for {who}:\n{report}"
    return found[1]


def first_to_be_named(report):
    return re.search(r"^  (.*?)  ", report, re.M)[1]
