"""`robusttrain eval`."""

import argparse

from robusttrain.cli import fit

add_arguments = fit.add_arguments


def run(arguments: argparse.Namespace) -> int:
    return fit.run(arguments, "eval")
