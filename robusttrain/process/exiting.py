"""End a rank's process in bounded time, whatever the user's code left running."""

import atexit
import os
import sys
import threading
import traceback
from typing import NoReturn

from robusttrain.process.forks import flush_streams
from robusttrain.rundir import console
from robusttrain.watch import stacks
from robusttrain.watch.waits import Waits

_SECONDS_AFTER_A_FAULT = 2.0


def exit_process(status: int, is_fault: bool) -> NoReturn:
    """Wait for threads and atexit handlers, with a time limit, then exit."""
    main = threading.current_thread()
    waiting_for: list[threading.Thread] = []

    def shut_down() -> None:
        for hook in reversed(getattr(threading, "_threading_atexits", [])):
            hook()  # ends the idle threads of executors
        for thread in threading.enumerate():
            if thread is not main and not thread.daemon:
                waiting_for[:] = [thread]
                thread.join()
        waiting_for.clear()
        atexit._run_exitfuncs()
        flush_streams()

    helper = threading.Thread(target=shut_down, daemon=True)
    helper.start()
    helper.join(_SECONDS_AFTER_A_FAULT if is_fault else Waits.exit_handlers)
    if helper.is_alive() and not is_fault:
        frame = sys._current_frames().get([*waiting_for, helper][0].ident or 0)
        place = stacks.place(stacks.from_summary(traceback.extract_stack(frame)))
        console.warn(
            f"The work is done, but rank {os.environ.get('RANK', 0)} has been stuck while exiting "
            f"for {Waits.exit_handlers:.0f} s{', ' + place if place else ''}. Leaving without it."
        )
    console.flush()
    os._exit(status)
