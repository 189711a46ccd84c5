"""`robusttrain fit`, and the launch that it shares with `eval`."""

import argparse

from robusttrain.cli.arguments import add_config_arguments, resolved_without_torch
from robusttrain.config.binding import refuse
from robusttrain.config.loading import load_config, run_dir_of
from robusttrain.config.locate import import_trainer
from robusttrain.config.schema import Config
from robusttrain.launch.job import Job, count_ranks, supervise
from robusttrain.process.exiting import exit_process
from robusttrain.process.rank_info import torchrun_rank_info
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder

add_arguments = add_config_arguments


def run(arguments: argparse.Namespace, command: str = "fit") -> int:
    config = load_config(arguments.config, arguments.overrides)
    resolved = resolved_without_torch(config)
    if torchrun_rank_info():
        from robusttrain.launch.entry import run_here

        outcome, _ = run_here(
            command, config, lambda: import_trainer(config)(config), owns_process=True
        )
        if outcome.text:
            console.warn(outcome.text)
        exit_process(outcome.exit_status, outcome.is_fault)
    if command == "fit":
        _refuse_early(config, resolved)
    outcome = supervise(Job(command, config))
    if outcome.text:
        console.warn(outcome.text)
    return outcome.exit_status


def _refuse_early(config: Config, resolved: Config | None) -> None:
    """The ranks would refuse these too, but only after seconds of imports."""
    ranks, batch = count_ranks(config, gpus=0), config.train.batch_size
    if batch and batch < ranks:
        problem = f"is {batch}, too small for {ranks} ranks. Raise it, or set run.devices={batch}."
        refuse(config.source, "train.batch_size", problem)
    if resolved:
        RunFolder(run_dir_of(config)).check_same_experiment(resolved, only=_ALL_BUT_THE_TRAINER)


# Only the imported class knows its own name.
_ALL_BUT_THE_TRAINER = ("options.", "run.", "train.", "optim.", "data.", "eval.")
