"""What `predict` and `export` share: a config for weights that do not describe themselves."""

import argparse
from typing import Any

from robusttrain.cli.arguments import config_from, require_weights
from robusttrain.config.locate import split_entry
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        help="for a .pth, .pt or .ckpt file: take the network, classes and preprocessing from this",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="settings that replace those of --config"
    )


def checked_config(arguments: argparse.Namespace) -> Config | None:
    """Mistakes in it, or in the path of the weights, are refused before torch is imported."""
    require_weights(split_entry(arguments.weights)[0])
    if arguments.overrides and not arguments.config:
        raise ConfigError(
            f"{arguments.overrides[0]} is one argument too many. Settings need --config CONFIG, "
            "several images need a folder, and the place for the result needs --output."
        )
    return config_from(arguments) if arguments.config else None


def named(weights: Any) -> str:
    return f"{weights.path} (step {weights.step})" if weights.step else str(weights.path)
