"""The arguments of the commands that take a config."""

import argparse

from robusttrain.config.loading import load_config, with_options
from robusttrain.config.locate import outline_options
from robusttrain.config.schema import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file, or the name of a bundled one")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="settings that replace the file's"
    )


def config_from(arguments: argparse.Namespace) -> Config:
    """The config. Mistakes that can be found without importing torch are refused here."""
    config = load_config(arguments.config, arguments.overrides)
    if options := outline_options(config):
        with_options(config, options)
    return config
