"""Keep a helper process, such as a fork server or a watcher, from staying stopped."""

import contextlib
import os
import signal
import sys
import time

from robusttrain.rundir import console

_STOPPED_SECONDS = 1.0


def continue_until_exit(pid: int, name: str) -> None:
    """Block until this child has ended, without reaping it. Call it in a thread of its own."""
    if sys.platform != "linux":
        return
    events, is_told = os.WEXITED | os.WSTOPPED | os.WNOWAIT, False
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        while (state := os.waitid(os.P_PID, pid, events)) and state.si_code == os.CLD_STOPPED:
            time.sleep(_STOPPED_SECONDS)  # after Ctrl-Z, this process is stopped as long as it is
            if os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT | os.WNOHANG):
                os.kill(pid, signal.SIGCONT)
                if not is_told:
                    is_told = True
                    console.warn(f"{name} (process {pid}) was stopped by a signal. Continuing it.")
