"""The arguments of the commands that take a config."""

import argparse

from robusttrain.config.loading import load_config, with_options
from robusttrain.config.locate import peek_options
from robusttrain.config.schema import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file, or the name of a bundled one")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="settings that replace the file's"
    )


def config_from(arguments: argparse.Namespace) -> Config:
    """The config, with whatever can be refused without importing torch refused."""
    config = load_config(arguments.config, arguments.overrides)
    resolved_without_torch(config)
    return config


def resolved_without_torch(config: Config) -> Config | None:
    options = peek_options(config)
    return with_options(config, options) if options else None
