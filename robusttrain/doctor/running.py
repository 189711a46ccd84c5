"""Start a probe in processes of its own, and kill it when its time is up."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robusttrain.rundir.files import read_lines

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_GRACE_AFTER_FAILURE = 0.5


@dataclass(frozen=True)
class ProbeResult:
    ranks: list[dict[str, Any]]
    """What each process recorded. A process that did not finish has no key "problem"."""
    output: str
    waited: float
    timed_out: bool

    @property
    def failure(self) -> str | None:
        """What went wrong, as the end of a sentence about the probe."""
        causes: dict[str, list[str]] = {}
        for rank, facts in enumerate(self.ranks):
            # Ranks that were only waiting for a failed one have nothing to add.
            if (cause := self.failure_of(rank)) and (facts.get("problem") or not self.has_problem):
                causes.setdefault(cause, []).append(str(rank))
        if len(self.ranks) == 1 or not causes:
            return next(iter(causes), None)
        return " ".join(f"Rank {', '.join(ranks)} {cause}" for cause, ranks in causes.items())

    def failure_of(self, rank: int) -> str | None:
        facts = self.ranks[rank]
        if "problem" in facts:
            return facts["problem"]
        stage = facts.get("stage", "importing torch")
        if self.timed_out:
            return f"was still {stage} after {self.waited:.0f} s."
        last_line = self.output.strip().rpartition("\n")[2][:300]
        return f"ended while {stage}: {last_line or 'no message'}"

    @property
    def has_problem(self) -> bool:
        return any(facts.get("problem") for facts in self.ranks)


class Probe(contextlib.AbstractContextManager["Probe"]):
    """Starts at once, so that several can run side by side. Leaving the block kills it."""

    def __init__(
        self, name: str, ranks: int, seconds: float, settings: Mapping[str, str] | None = None
    ) -> None:
        self._ranks, self._is_collective = ranks, name in ("gloo", "nccl")
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._scratch = tempfile.TemporaryDirectory(prefix="robusttrain-doctor-")
        self._folder = Path(self._scratch.name)
        environment = os.environ | {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1"}
        environment.update(settings or {})
        environment.pop("NCCL_COMM_ID", None)
        if sys.platform != "win32":
            environment.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
        command = [sys.executable, "-m", "robusttrain.doctor.probe"]
        paths = environment.get("PYTHONPATH", "").split(os.pathsep)
        package_parent = Path(__file__).parents[2]
        if package_parent.name not in ("site-packages", "dist-packages"):
            paths.append(str(package_parent))
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, paths)))
        with (self._folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                [*command, str(self._folder), str(seconds), name, str(ranks)],
                env=environment,
                cwd=self._folder,  # a torch.py in the user's folder must not shadow torch
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        # A process stuck in a GPU driver cannot be killed, and must not block the doctor.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        with contextlib.suppress(OSError):
            self._scratch.cleanup()

    def outcome(self) -> ProbeResult:
        deadline = self._deadline
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
            if self._is_collective and any(facts.get("problem") for facts in self._notes()):
                deadline = min(deadline, time.monotonic() + _GRACE_AFTER_FAILURE)
        timed_out = self._process.poll() is None or self._process.returncode == -14  # SIGALRM
        output = (self._folder / "output").read_text("utf-8", "replace")
        return ProbeResult(self._notes(), output, time.monotonic() - self._started, timed_out)

    def _notes(self) -> list[dict[str, Any]]:
        """For each rank, the latest value of each key."""
        files = (read_lines(self._folder / f"{rank}.jsonl") for rank in range(self._ranks))
        return [{key: value for note in notes for key, value in note.items()} for notes in files]
