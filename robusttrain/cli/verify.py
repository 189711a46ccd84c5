"""`robusttrain verify CONFIG`: test the promises on the user's own trainer."""

import argparse
import copy
import dataclasses
import json
import sys
import textwrap
import time
from typing import Any

from robusttrain.cli.arguments import add_config_arguments, config_from
from robusttrain.config.schema import Config
from robusttrain.errors import EXIT_FAILED, EXIT_FINISHED, ConfigError, RobustTrainError
from robusttrain.rundir import console
from robusttrain.rundir.events import Event
from robusttrain.verify.checks import Verdict, Verification
from robusttrain.verify.runner import Runner, TrialResult
from robusttrain.verify.trial import STEPS_PER_EPOCH, Trial, full_batch, several_ranks
from robusttrain.wording import counted, listed

_FORMAT_VERSION = 1
_DEFAULT_EPOCHS = 3
_WIDTH = 100
_SECONDS_BETWEEN_LINES = 10.0
_MARKS = {"same": "ok", "rounding": "ok", "skipped": "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help=f"run this many epochs of {STEPS_PER_EPOCH} steps, to reach a hook that acts late "
        f"(default: {_DEFAULT_EPOCHS})",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        result = _verify(arguments)
    except RobustTrainError as error:
        if arguments.json:
            print(json.dumps({"version": _FORMAT_VERSION, "ok": False, "error": str(error)}))
        raise
    console.flush()
    if arguments.json:
        print(json.dumps({"version": _FORMAT_VERSION, **result}, indent=2))
    else:
        console.say(_as_text(result))
    return EXIT_FINISHED if result["ok"] else EXIT_FAILED


def _verify(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.epochs is not None and arguments.epochs < 2:
        raise ConfigError(f"--epochs is {arguments.epochs}, but must be at least 2.")
    config_from(arguments)  # refuses a mistake in the user's own words
    with Runner.opened() as runner:
        # As an override, so that an option that is written with ${run.dir} follows it.
        moved = copy.copy(arguments)
        moved.overrides = [*arguments.overrides, f"run.dir={json.dumps(str(runner.run_dir))}"]
        config = config_from(moved)
        console.warn(f"Verifying {config.trainer} in a scratch folder.")
        console.warn("Your hooks run too. What they write outside self.run_dir is overwritten.")
        gpus = runner.count_gpus(config)
        ranks = several_ranks(config, gpus)
        epochs = arguments.epochs or max(
            min(config.train.epochs or _DEFAULT_EPOCHS, _DEFAULT_EPOCHS), 2
        )
        trial = Trial(config, runner.scratch, ranks, max(full_batch(config, ranks), ranks), epochs)
        verification = Verification(trial, lambda *what: _run_with_progress(runner, *what))
        if not gpus:
            has_batch = any(text.startswith("train.batch_size") for text in arguments.overrides)
            verification.fit_to_cpu(["batch"] * has_batch + ["epochs"] * bool(arguments.epochs))
        verdicts = verification.verdicts()
    trial, record = verification.trial, verification.base.record
    return {
        "ok": not any(verdict.finding for verdict in verdicts),
        "trainer": config.trainer,
        "ranks": ranks,
        "gpus": min(gpus, ranks),
        "batch_size": trial.batch,
        "steps": len(record.steps),
        "epochs": trial.epochs,
        "precision": trial.precision,
        "checks": [_as_json(verdict) for verdict in verdicts],
        "notes": [*_departures(config, trial, gpus), *verification.notes],
    }


def _departures(config: Config, trial: Trial, gpus: int) -> list[str]:
    """Where the trials were not set up as the real run is."""
    notes, train = [], config.train
    if config.run.devices not in ("auto", 1, trial.ranks):
        have = counted(gpus, "GPU") if gpus else "no GPU"
        notes.append(f"{trial.ranks} ranks stood in for {config.run.devices}: there is {have}.")
    if train.precision not in ("auto", trial.precision):
        notes.append(f"It ran in fp32: {train.precision}'s rounding would hide small differences.")
    if train.continue_from:
        notes.append("train.continue_from was off: the trials began at step 0.")
    if config.data.overfit_samples:
        notes.append("data.overfit_samples was off, so that the real reading of data was tested.")
    if train.compile:
        notes.append("train.compile was off, so that each layer could be watched.")
    if train.batch_size_per_device:
        notes.append(
            "All trials had one global batch and one rate. In real runs, "
            "train.batch_size_per_device makes both grow with the ranks, which changes the result."
        )
    return notes


def _run_with_progress(runner: Runner, trial: Trial, words: str) -> TrialResult:
    total, is_live = trial.epochs * STEPS_PER_EPOCH, console.is_terminal(sys.stderr)
    shown, shown_at = 0, time.monotonic()
    told: set[str] = set()

    def show(steps: int, events: list[Event]) -> None:
        nonlocal shown, shown_at
        for message in {event["message"] for event in events if event["kind"] == "stall"} - told:
            told.add(message)
            console.warn(message.partition("\nAll stacks")[0])  # that file will be gone
        if steps != shown and (is_live or time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES):
            is_on_last_line = is_live and not told
            shown, shown_at = steps, time.monotonic()
            line = f"  running {words}: step {steps} of {max(total, steps)}"
            console.warn("\x1b[A\x1b[K" * is_on_last_line + line)

    console.warn(f"  running {words}")
    return runner.run(trial, show)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    return {"ok": verdict.finding is None, **dataclasses.asdict(verdict)}


def _as_text(result: dict[str, Any]) -> str:
    devices = counted(result["gpus"], "GPU") if result["gpus"] else "the CPU"
    lines = [
        "",
        f"{counted(result['steps'], 'step')} in {result['epochs']} short epochs, with a batch of "
        f"{result['batch_size']}, in {result['precision']}, on {devices}:",
    ]
    for check in result["checks"]:
        mark = _MARKS.get(check["status"], check["status"].upper())
        lines.append(f"  {check['name']:<8} {mark:<8} {check['summary']}")
    for check in (check for check in result["checks"] if check["finding"]):
        finding = check["finding"]
        lines += ["", _wrapped(f"{check['name']}: ", finding["message"])]
        parts = [("also", f"{text}.") for text in finding["attributes"]]
        if finding["differing_terms"] and finding["agreeing_terms"]:
            differ, agree = (listed(finding[f"{k}_terms"], 8) for k in ("differing", "agreeing"))
            parts.append(("terms", f"Different: {differ}. The same: {agree}."))
        parts += [("cause", finding["cause"]), ("fix", finding["fix"])]
        lines += [_wrapped(f"  {name:<6} ", text) for name, text in parts if text]
    lines += [""] * bool(result["notes"]) + [_wrapped("Note: ", note) for note in result["notes"]]
    broken = [check["name"] for check in result["checks"] if not check["ok"]]
    skipped = [check["name"] for check in result["checks"] if check["status"] == "skipped"]
    holds = f"The promises hold{', but for the skipped checks' * bool(skipped)}."
    return "\n".join([*lines, "", f"Not passed: {', '.join(broken)}." if broken else holds])


def _wrapped(label: str, text: str) -> str:
    first, *rest = text.splitlines() or [""]
    indent = " " * len(label)
    whole_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    filled = textwrap.fill(label + first, _WIDTH, subsequent_indent=indent, **whole_words)
    return "\n".join([filled, *(indent + line for line in rest)])
