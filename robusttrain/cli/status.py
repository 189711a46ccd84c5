"""`robusttrain status`: what each rank is doing now, or how the run ended."""

import argparse
import sys
import time

from robusttrain.cli.arguments import run_folder
from robusttrain.config.locate import is_run_folder
from robusttrain.errors import EXIT_FINISHED, ConfigError
from robusttrain.rundir.files import read_json, read_lines
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.messages import activity
from robusttrain.watch.stalls import RankView
from robusttrain.watch.waits import Waits
from robusttrain.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=run_folder, help="the run's folder")


def run(arguments: argparse.Namespace) -> int:
    folder = RunFolder(arguments.run)
    if not is_run_folder(folder.path):
        raise ConfigError(
            f"{folder.name} is not a run. Give the folder that `fit` names at its start."
        )
    folder.check_usable()
    status, is_live = read_json(folder.status), folder.is_locked()
    total = f" of {status['total_steps']}" if status.get("total_steps") else ""
    where = f"step {status.get('step', 0)}{total}"
    if is_live:
        lines = [f"{folder.name}: running, at {where}", *_rank_lines(folder)]
    elif not status:
        lines = [f"{folder.name}: training has not begun"]
    elif status["state"] == "running":
        lines = [
            f"{folder.name}: ended without a word {_ago(status['updated'])}, at {where}. It was "
            "killed, or its machine went down; the same command resumes it."
        ]
    else:
        lines = [f"{folder.name}: {status['state']} {_ago(status['updated'])}, at {where}"]
    lines += _latest_metrics(folder)
    if steps := folder.saved_steps():
        lines.append(f"Latest checkpoint: step {steps[-1]}")
    lines += folder.events().summary()
    if not is_live and status.get("message"):
        lines.append(status["message"])
    encoding = sys.stdout.encoding or "utf-8"
    print(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding))
    return EXIT_FINISHED


def _rank_lines(folder: RunFolder) -> list[str]:
    machines = [found for file in folder.live.glob("machine-*.json") if (found := read_json(file))]
    if not machines:
        return ["  starting up"]
    attempt = max(machines, key=lambda machine: machine["time"])["attempt"]
    lines = {}
    for machine in (machine for machine in machines if machine["attempt"] == attempt):
        is_stale = time.time() - machine["time"] > 2 * Waits.silent
        for view in (RankView(**stored) for stored in machine["ranks"]):
            doing = f"has ended ({view.ending})" if view.ending else activity(view)
            quiet = f"; no progress for {view.quiet:.0f} s" if view.quiet >= 5 else ""
            seen = f" (last seen {_ago(machine['time'])})" if is_stale else ""
            who = f"rank {view.rank} (process {view.pid} on {view.host})"
            lines[view.rank] = f"  {who}  step {view.step}, {doing}{quiet}{seen}"
    return [lines[rank] for rank in sorted(lines)]


def _latest_metrics(folder: RunFolder) -> list[str]:
    rows, lines = read_lines(folder.metrics), []
    for prefix in ("train/", "val/"):
        row = next((row for row in reversed(rows) if any(k.startswith(prefix) for k in row)), None)
        if row:
            shown = [f"{key} {value:.4g}" for key, value in row.items() if key.startswith(prefix)]
            lines.append(f"Step {row['step']}: {'  '.join(shown[:5])}")
    return lines


def _ago(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
