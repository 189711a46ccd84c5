"""`robusttrain report RUN`: write report.html again, from the run folder as it is now."""

import argparse
from pathlib import Path

from robusttrain.cli.arguments import run_folder
from robusttrain.errors import EXIT_FINISHED, ConfigError
from robusttrain.report.html import write_report
from robusttrain.rundir.console import say

_RUN_FILES = ("run.json", "metrics.jsonl", "events.jsonl", "status.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=run_folder, help="a run folder, finished or not")


def run(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.run)
    try:
        if not any((folder / name).is_file() for name in _RUN_FILES):
            inside = sorted(path.parent for path in folder.glob("*/run.json"))
            hint = f"such as {inside[0]}" if inside else "which `fit` names when it starts"
            raise ConfigError(f"{folder}: is not a run folder. Give the run's run.dir, {hint}.")
        say(f"Wrote {write_report(folder)}")
    except OSError as error:
        raise ConfigError(
            f"{folder}: the report cannot be written there ({error.strerror}). Copy the folder, "
            "without its checkpoints, to a place that you can write to."
        ) from None
    return EXIT_FINISHED
