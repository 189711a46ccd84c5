"""Read many files on a few threads, and print the progress."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from robusttrain.errors import DataError
from robusttrain.rundir.console import warn
from robusttrain.watch.heartbeat import note_progress
from robusttrain.watch.resources import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 10.0
_WINDOW = 512
_CHUNK = 8


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result | DataError]:
    """`function` of each item, in order, or the `DataError` that it raised.

    Threads are enough, since decoding and reading release the GIL.
    """

    def run(item: Item) -> Result | DataError:
        try:
            return function(item)
        except DataError as error:
            return copy.copy(error)  # without the traceback, which keeps decoded images alive

    def run_chunk(start: int) -> list[Result | DataError]:
        return [run(item) for item in items[start : start + _CHUNK]]

    started = time.monotonic()
    next_line = started + _FIRST_LINE_SECONDS
    done = 0
    pool = ThreadPoolExecutor(min(8, usable_cores()), thread_name_prefix="scan")
    try:
        for window in range(0, len(items), _WINDOW):
            starts = range(window, min(window + _WINDOW, len(items)), _CHUNK)
            for results in pool.map(run_chunk, starts):
                yield from results
                done += len(results)
                note_progress()
                if (now := time.monotonic()) >= next_line and done < len(items):
                    left = (now - started) * (len(items) - done) / done
                    warn(f"{label}: {done:,} of {len(items):,}, about {left:,.0f} s left")
                    next_line = now + _LINE_SECONDS
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
