"""The arguments that `predict` and `export` share."""

import argparse
import os
from pathlib import Path

from robusttrain.errors import DataError


def add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        metavar="RUN_OR_WEIGHTS",
        type=user_path,
        help="a .safetensors file, or a run folder: its final weights, or its best until it ends",
    )
    parser.add_argument(
        "--trainer",
        metavar="MODULE:CLASS",
        help="import this Trainer subclass, for a model that is not a recipe's own",
    )


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def require_weights(path: Path) -> None:
    """Report a mistyped path before torch is imported, which takes seconds."""
    if not os.path.exists(path):
        raise DataError(f"{path}: does not exist. Give a run folder or a .safetensors file.")
