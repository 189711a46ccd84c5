"""Run the GPU tests, the fault drills and the benchmark, and write one file to paste."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from scripts.gpu_check.machine import NoUsableGpu, examine, host_facts, is_simulated
from scripts.gpu_check.parts import LIMITS, USUAL_SECONDS, Plan
from scripts.gpu_check.report import Report
from scripts.gpu_check.results import EXIT_NO_GPU, Result, Verdict, exit_status
from scripts.gpu_check.runner import run_parts, stop_on_signals


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-check.txt"), help="default: %(default)s")
    add("--quick", action="store_true", help="small sizes, whose figures are not judged")
    add("--only", nargs="+", choices=LIMITS, metavar="PART", help=f"of: {', '.join(LIMITS)}")
    add(
        "--seconds",
        type=int,
        default=USUAL_SECONDS,
        help="the deadline, with which every part's limit scales (default: %(default)s)",
    )
    add("--spent", type=int, default=0, help=argparse.SUPPRESS)  # seconds spent installing
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    folder = arguments.output.parent
    if arguments.output.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        parser.error(f"cannot write {arguments.output}. Name a file in a folder that exists.")
    return arguments


def check(arguments: argparse.Namespace, scratch: Path) -> int:
    started, stop = time.monotonic() - arguments.spent, stop_on_signals()
    is_quick = arguments.quick or is_simulated()
    try:
        machine = examine(scratch, stop)
    except NoUsableGpu as reason:
        advice = f"{reason}\n`robusttrain doctor` says why, and what to do."
        report = Report(arguments.output, host_facts(), started, is_simulated(), is_quick)
        report.record("GPU", Result(Verdict.FAILED, "no usable GPU, so nothing ran", advice))
        print(f"No usable GPU, so nothing was checked. {advice}", file=sys.stderr)
        return EXIT_NO_GPU
    parts = Plan(machine.gpus, arguments.seconds, is_quick).parts()
    scope = f"{'small' if is_quick else 'full'} sizes, a deadline of {arguments.seconds} s"
    if arguments.only:
        parts = [part for part in parts if part.name in arguments.only]
        scope += f", ONLY {', '.join(arguments.only)}"
    if not parts:
        sys.exit("step-all needs more than one GPU.")
    facts = {**machine.facts, "scope": scope}
    report = Report(arguments.output, facts, started, is_simulated(), is_quick)
    print(f"Checking {len(machine.gpus)} x {machine.gpus[0]}: {scope}.", flush=True)
    results = run_parts(parts, report, scratch, started + arguments.seconds, stop)
    print(f"{report.conclusion()} The report is {arguments.output.resolve()}")
    return exit_status(results)


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        # The temporary files of a killed part are deleted with this folder.
        os.environ.update(TMPDIR=scratch, ROBUSTTRAIN_CACHE=f"{scratch}/cache", HF_HUB_OFFLINE="1")
        return check(arguments, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
