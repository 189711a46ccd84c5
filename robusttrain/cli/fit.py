"""`robusttrain fit` and `robusttrain eval`."""

import argparse
import os

from robusttrain.cli.arguments import add_config_arguments, config_from
from robusttrain.config.binding import refuse
from robusttrain.config.loading import load_config, run_dir_of, with_options
from robusttrain.config.locate import outline_options
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError, SeparateRuns
from robusttrain.launch.job import Job, import_trainer
from robusttrain.launch.scratch import scratch_folder
from robusttrain.launch.supervisor import count_ranks, supervise
from robusttrain.process.exiting import exit_process
from robusttrain.process.launchers import external_launch
from robusttrain.rundir import commands, console, going_on
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.outcome import Outcome

# Only the imported class knows its own name and its options' defaults.
_KNOWN_WITHOUT_TORCH = ("run.", "train.", "optim.", "data.", "eval.")
_IN_A_DRY_RUN = ("log.mlflow=null", "log.wandb=null", "log.every_steps=1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    if parser.get_default("command") == "eval":
        parser.add_argument("--split", metavar="NAME", help="score this split, such as test")
    else:
        about = "take a few steps and a short evaluation, and leave no run behind"
        parser.add_argument("--dry-run", action="store_true", help=about)


def run(arguments: argparse.Namespace) -> int:
    if split := getattr(arguments, "split", None):
        arguments.overrides = [*arguments.overrides, f"eval.split={split}"]
    config = config_from(arguments)
    if arguments.command == "fit":
        commands.remember(arguments.config, arguments.overrides)
    try:
        is_dry = getattr(arguments, "dry_run", False)
        outcome = _dry_run(arguments, config) if is_dry else _launch(arguments.command, config)
    except SeparateRuns:
        return run(arguments)
    if outcome.text:
        console.warn(outcome.text)
    if external_launch():
        exit_process(outcome.exit_status, outcome.is_fault)
    return outcome.exit_status


def _launch(command: str, config: Config) -> Outcome:
    if external_launch():
        from robusttrain.launch.entry import run_here

        return run_here(command, config, lambda: import_trainer(config)(config), True)[0]
    if command == "fit":
        _refuse_early(config)
    return supervise(Job(command, config))


def _dry_run(arguments: argparse.Namespace, real: Config) -> Outcome:
    going_on.require_another_folder(real)
    launch = external_launch()
    if not (launch and launch.rank):
        _foretell(real)
    os.environ["WANDB_MODE"] = "disabled"  # for a trainer that starts W&B itself
    with scratch_folder(run_dir_of(real)) as scratch:
        # As overrides, so that an option that is written with ${run.dir} follows it.
        moved = [commands.as_override("run.dir", str(scratch)), *_IN_A_DRY_RUN]
        outcome = _launch("fit", load_config(arguments.config, [*arguments.overrides, *moved]))
    if outcome.message:
        outcome.message += "\nThe dry run did not pass. Nothing is kept."
    return outcome


def _foretell(real: Config) -> None:
    """A dry run neither reads nor changes the run in run.dir, which the real command would."""
    folder = RunFolder(run_dir_of(real))
    try:
        folder.check_usable()
        _refuse_another_experiment(real)
    except ConfigError as error:
        console.warn(f"Without --dry-run, this command would be refused: {error}")
    else:
        if folder.has_work():
            console.warn(f"The dry run does not use the run in {folder.name}, and starts anew.")


def _refuse_early(config: Config) -> None:
    """The ranks would refuse these too, but only after seconds of imports."""
    ranks, batch = count_ranks(config, gpus=0), config.train.batch_size
    if batch and batch < ranks:
        problem = f"is {batch}, too small for {ranks} ranks. Raise it, or set run.devices={batch}."
        refuse(config.source, "train.batch_size", problem)
    _refuse_another_experiment(config)


def _refuse_another_experiment(config: Config) -> None:
    going_on.require_another_folder(config)
    if options := outline_options(config):
        resolved = with_options(config, options)
        RunFolder(run_dir_of(config)).check_same_experiment(resolved, only=_KNOWN_WITHOUT_TORCH)
