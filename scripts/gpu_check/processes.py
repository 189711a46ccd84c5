"""Run a command within a time limit, and leave none of its processes behind."""

import contextlib
import os
import secrets
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
_TAG = "GPU_CHECK_TAG"
_SECONDS_TO_DIE = 5.0  # a process that is inside the GPU's driver may outlast even SIGKILL


@dataclass(frozen=True)
class Ending:
    status: int | None  # None if the command was stopped early
    output: str
    undying: list[int]  # the processes that could not be ended


def run_command(command: list[str], log: Path, limit: float, stop: threading.Event) -> Ending:
    """The command is killed after `limit` seconds, or when `stop` is set."""
    tag, deadline = secrets.token_hex(8), time.monotonic() + limit
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            # Unbuffered, or a killed command would lose its last lines.
            env={**os.environ, _TAG: tag, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while (status := process.poll()) is None:
            if stop.is_set() or time.monotonic() >= deadline:
                break
            time.sleep(0.05)
    finally:
        undying = _end_all(tag)
        process.poll()
    return Ending(status, log.read_text(errors="replace"), undying)


def _end_all(tag: str) -> list[int]:
    """Kill repeatedly, since a launcher may start a rank just before it is killed."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    found: set[psutil.Process] = set()
    while found := set(filter(_is_alive, found | _tagged(tag))):
        if time.monotonic() > deadline:
            break
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    return sorted(process.pid for process in found)


def _tagged(tag: str) -> set[psutil.Process]:
    """The tag finds orphans and other process groups. Their children may have dropped it."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_TAG) == tag:
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
