"""`robusttrain doctor`: check this machine, and say how to fix what is wrong."""

import argparse
import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path

from robusttrain.doctor.examine import DEFAULT_GPU_SECONDS, DEFAULT_SECONDS, examine
from robusttrain.doctor.quick import Result
from robusttrain.errors import EXIT_FAILED, EXIT_FINISHED, ConfigError

_FORMAT_VERSION = 1
_INDENT = 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), help="where runs will go (default: here)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"time for all the probes together (default: {DEFAULT_SECONDS}, or "
        f"{DEFAULT_GPU_SECONDS} on a machine with GPUs)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.timeout is not None and not 1 <= arguments.timeout <= 3600:
        raise ConfigError(f"--timeout is {arguments.timeout:g}, but must be 1 to 3600 seconds.")
    results = []
    for found in examine(arguments.folder, arguments.timeout):
        result = Result(found.topic, found.level, _no_home(found.finding), _no_home(found.fix))
        results.append(result)
        if not arguments.json:
            print(_lines(result), flush=True)
    problems = sum(result.level == "problem" for result in results)
    warnings = sum(result.level == "warning" for result in results)
    if arguments.json:
        rows = [asdict(result) for result in results]
        print(json.dumps({"version": _FORMAT_VERSION, "results": rows}, indent=2))
    elif problems or warnings:
        print(f"\n{problems} problem(s) and {warnings} warning(s). Nothing was changed.")
    else:
        print("\nNo problems found.")
    return EXIT_FAILED if problems else EXIT_FINISHED


def _no_home(text: str) -> str:
    """The output is for pasting into bug reports, so it leaves out the user's name."""
    home = Path("~").expanduser()
    if len(home.parts) < 2:
        return text
    return re.sub(rf"(?<![\w/]){re.escape(str(home))}(?![\w-])", "~", text)


def _wrap(text: str) -> list[str]:
    if text.startswith(" "):  # a command: keep it on one line, so that it can be pasted
        return [text]
    return textwrap.wrap(text, 100 - _INDENT, break_long_words=False, break_on_hyphens=False)


def _lines(result: Result) -> str:
    paragraphs = [result.finding, *(f"Fix: {result.fix}".splitlines() if result.fix else [])]
    lines = [line for text in paragraphs for part in text.splitlines() for line in _wrap(part)]
    level = result.level.upper() if result.level in ("problem", "warning") else result.level
    return f"{level:<9}{result.topic:<{_INDENT - 9}}" + ("\n" + " " * _INDENT).join(lines)
