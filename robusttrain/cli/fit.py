"""`robusttrain fit` and `robusttrain eval`."""

import argparse

from robusttrain.cli.arguments import add_config_arguments, config_from
from robusttrain.config.binding import refuse
from robusttrain.config.loading import run_dir_of, with_options
from robusttrain.config.locate import outline_options
from robusttrain.config.schema import Config
from robusttrain.errors import SeparateRuns
from robusttrain.launch.job import Job, import_trainer
from robusttrain.launch.supervisor import count_ranks, supervise
from robusttrain.process.exiting import exit_process
from robusttrain.process.launchers import external_launch
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder

# Only the imported class knows its own name and its options' defaults.
_KNOWN_WITHOUT_TORCH = ("run.", "train.", "optim.", "data.", "eval.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    if parser.get_default("command") == "eval":
        parser.add_argument("--split", metavar="NAME", help="score this split, such as test")


def run(arguments: argparse.Namespace) -> int:
    if split := getattr(arguments, "split", None):
        arguments.overrides = [*arguments.overrides, f"eval.split={split}"]
    command, config = arguments.command, config_from(arguments)
    if external_launch():
        from robusttrain.launch.entry import run_here

        try:
            outcome, _ = run_here(
                command, config, lambda: import_trainer(config)(config), owns_process=True
            )
        except SeparateRuns:
            return run(arguments)
        if outcome.text:
            console.warn(outcome.text)
        exit_process(outcome.exit_status, outcome.is_fault)
    if command == "fit":
        _refuse_early(config)
    outcome = supervise(Job(command, config))
    if outcome.text:
        console.warn(outcome.text)
    return outcome.exit_status


def _refuse_early(config: Config) -> None:
    """The ranks would refuse these too, but only after seconds of imports."""
    ranks, batch = count_ranks(config, gpus=0), config.train.batch_size
    if batch and batch < ranks:
        problem = f"is {batch}, too small for {ranks} ranks. Raise it, or set run.devices={batch}."
        refuse(config.source, "train.batch_size", problem)
    if options := outline_options(config):
        resolved = with_options(config, options)
        RunFolder(run_dir_of(config)).check_same_experiment(resolved, only=_KNOWN_WITHOUT_TORCH)
