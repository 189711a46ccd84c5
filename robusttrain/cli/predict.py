"""`robusttrain predict RUN_OR_WEIGHTS INPUT`: masks or boxes for an image or a folder."""

import argparse
from pathlib import Path
from typing import Any

from robusttrain.cli.arguments import add_weights_arguments, user_path
from robusttrain.cli.weights import add_config_option, checked_config, named
from robusttrain.errors import EXIT_FINISHED, DataError
from robusttrain.rundir.console import say
from robusttrain.vision.deploy import settings as defaults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument(
        "input", metavar="INPUT", type=user_path, help="an image, or a folder of them at any depth"
    )
    add_config_option(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        default=Path("predictions"),
        metavar="DIR",
        help="where the results go (default: %(default)s)",
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="PIXELS",
        help="cut larger images into squares of this size, about that of the training images",
    )
    parser.add_argument(
        "--overlap",
        type=float,
        default=defaults.OVERLAP,
        metavar="FRACTION",
        help="how much neighbouring tiles share (default: %(default)s)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        default=defaults.THRESHOLD,
        metavar="SCORE",
        help="leave out boxes that score less; 0 keeps what `eval` does (default: %(default)s)",
    )
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1... (default: a GPU if there is one)"
    )


def run(arguments: argparse.Namespace) -> int:
    from robusttrain.vision.deploy.inputs import INDEX_NAME, find_inputs

    settings = {name: getattr(arguments, name) for name in ("tile", "overlap", "threshold")}
    defaults.validate(**settings)
    config = checked_config(arguments)
    inputs = find_inputs(arguments.input, arguments.output)

    from robusttrain.vision.deploy.outputs import predict_files
    from robusttrain.vision.deploy.predictor import load_predictor

    predictor, weights = load_predictor(
        arguments.weights, arguments.device, arguments.trainer, config
    )
    say(f"Predicting {len(inputs):,} image(s) on {predictor.device} with {named(weights)}.")
    source = {"weights": Path(weights.path).name, "step": weights.step}
    index = predict_files(predictor, inputs, arguments.output, settings, source)
    if index["images"]:
        say(_summary(index, arguments.output, INDEX_NAME))
    if index["unreadable"]:
        raise DataError(
            f"{len(index['unreadable']):,} of {len(inputs):,} image(s) could not be read. They are "
            f"named above, and in {arguments.output / INDEX_NAME}."
        )
    return EXIT_FINISHED


def _summary(index: dict[str, Any], output: Path, index_name: str) -> str:
    images = index["images"]
    folders = [
        f"{images[0][key].split('/')[0]}/" for key in ("mask", "overlay") if key in images[0]
    ]
    text = f"Wrote {', '.join([*folders, index_name])} in {output}, for {len(images):,} image(s)."
    if "boxes" in images[0]:
        boxes = sum(len(image["boxes"]) for image in images)
        text += f" {boxes:,} box(es) scored at least {index['threshold']:g} (--threshold)."
    return text
