"""Threads that free a rank whose collectives will never finish.

On NCCL the main thread cannot do that itself. It runs ahead of the GPU, and then blocks in some
unrelated line: a kernel launch once the queue is full, or any read of a tensor.
"""

import threading
from collections.abc import Callable

import torch

from robusttrain.distributed import nccl
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat

# Returns the reason to give up, if it sees one.
Check = Callable[[], TrainingFailed | None]


class Monitor:
    def __init__(self, device: torch.device, uses_nccl: bool) -> None:
        self.device = device
        self.uses_nccl = uses_nccl
        self.failure: TrainingFailed | None = None
        self.has_aborted = False
        self._aborting = threading.Lock()
        self._closed = threading.Event()

    def repeat(self, check: Check, seconds: float) -> None:
        """Each check has its own thread, so that one which blocks delays no other."""
        threading.Thread(
            target=self._run, args=(check, seconds), name="monitor", daemon=True
        ).start()

    def abort(self) -> None:
        """Returns once no kernel waits for a peer, whichever thread began the abort."""
        with self._aborting:
            if self.uses_nccl and not self.has_aborted:
                self.has_aborted = True
                nccl.abort_all()

    def close(self) -> None:
        self._closed.set()

    def _run(self, check: Check, seconds: float) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        while not self._closed.wait(seconds) and not self.failure:
            try:
                failure = check()
            except RuntimeError:  # a dead store or device, which the main thread will report
                continue
            if failure:
                # Set before the abort, so that code that reads its garbage also sees the failure.
                self.failure = self.failure or failure
                heartbeat.current().stop_waiting()
                self.abort()
