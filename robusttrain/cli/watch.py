"""`robusttrain watch`: explain a hang in any training job."""

import argparse
import math
import sys

from robusttrain.errors import ConfigError
from robusttrain.rundir import console
from robusttrain.watch.waits import Waits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--explain-after S] [--kill-after S] [--restarts N] -- COMMAND ..."
    add = parser.add_argument
    add(
        "--explain-after",
        type=_seconds,
        default=Waits.explain,
        metavar="S",
        help="explain a stall after this many seconds (default: %(default).0f)",
    )
    add("--kill-after", type=_seconds, metavar="S", help="end a job that stalls for this long")
    add("--restarts", type=_count, default=0, metavar="N", help="run a failed command again")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="any program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command or not command[0]:
        raise ConfigError("Name the command to watch, as in: robusttrain watch -- python train.py")
    if sys.platform != "linux":
        raise ConfigError("`robusttrain watch` needs Linux. Run the command without it.")
    from robusttrain.launch.watched_command import WatchOptions, run_watched
    from robusttrain.process.relay import die_of

    options = WatchOptions(arguments.explain_after, arguments.kill_after, arguments.restarts)
    status = run_watched(command, options)
    if status < 0:
        console.flush()
        die_of(-status)
    return status


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds above 0, such as 300")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 up")
    return int(text)
