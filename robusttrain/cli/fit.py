"""`robusttrain fit`, and the launch that it shares with `eval`."""

import argparse

from robusttrain.cli.arguments import add_config_arguments, config_from
from robusttrain.config.binding import refuse
from robusttrain.config.schema import Config
from robusttrain.launch.job import Job, import_trainer
from robusttrain.launch.supervisor import count_ranks, supervise
from robusttrain.process.exiting import exit_process
from robusttrain.process.rank_info import torchrun_rank_info
from robusttrain.rundir import console

add_arguments = add_config_arguments


def run(arguments: argparse.Namespace, command: str = "fit") -> int:
    config = config_from(arguments)
    if torchrun_rank_info():
        from robusttrain.launch.entry import run_here

        outcome, _ = run_here(
            command, config, lambda: import_trainer(config)(config), owns_process=True
        )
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
    """The ranks would refuse this too, but only after seconds of imports."""
    ranks, batch = count_ranks(config, gpus=0), config.train.batch_size
    if batch and batch < ranks:
        problem = f"is {batch}, too small for {ranks} ranks. Raise it, or set run.devices={batch}."
        refuse(config.source, "train.batch_size", problem)
