"""The arguments that several commands share: a config, or a model's weights."""

import argparse
import os
from pathlib import Path

from robusttrain.config.loading import load_config, with_options
from robusttrain.config.locate import outline_options
from robusttrain.config.schema import Config
from robusttrain.errors import DataError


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


def add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        metavar="RUN_OR_WEIGHTS",
        type=lambda text: Path(run_folder(text)),
        help="a weights file, or a run folder: its final weights, or its best until it ends",
    )
    parser.add_argument(
        "--trainer",
        metavar="MODULE:CLASS",
        help="import this Trainer subclass, for a model that is not a recipe's own",
    )


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def run_folder(text: str) -> str:
    """A run's config.yaml stands for its folder, as it does for `fit`."""
    path = os.path.expanduser(text)
    folder, name = os.path.split(path)
    return folder or "." if name == "config.yaml" and os.path.isfile(path) else path


def require_weights(path: Path) -> None:
    """Report a mistyped path before torch is imported, which takes seconds."""
    if not os.path.exists(path):
        raise DataError(f"{path}: does not exist. Give a run folder or a weights file.")
