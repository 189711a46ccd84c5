"""`robusttrain predict RUN_OR_WEIGHTS INPUT`: masks or boxes for an image, a video or a folder."""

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
        "input",
        metavar="INPUT",
        type=user_path,
        help="an image, a video, or a folder of them at any depth",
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
    parser.add_argument(
        "--include-masks",
        action="store_true",
        help="also predict the files in a folder that look like its images' masks",
    )
    parser.add_argument(
        "--include-videos",
        action="store_true",
        help="also predict the videos in a folder that holds images",
    )


def run(arguments: argparse.Namespace) -> int:
    from robusttrain.vision.deploy.inputs import INDEX_NAME, find_inputs

    settings = {name: getattr(arguments, name) for name in ("tile", "overlap", "threshold")}
    defaults.validate(**settings)
    config = checked_config(arguments)
    inputs = find_inputs(
        arguments.input, arguments.output, arguments.include_masks, arguments.include_videos
    )

    from robusttrain.vision.deploy.outputs import predict_files
    from robusttrain.vision.deploy.predictor import load_predictor

    predictor, weights = load_predictor(
        arguments.weights, arguments.device, arguments.trainer, config
    )
    amount = _amount(len(inputs.images), len(inputs.videos))
    say(f"Predicting {amount} on {predictor.device} with {named(weights)}.")
    source = {"weights": Path(weights.path).name, "step": weights.step}
    index = predict_files(predictor, inputs, arguments.output, settings, source)
    if index["images"] or index["videos"]:
        say(_summary(index, arguments.output, INDEX_NAME))
    if index["unreadable"]:
        raise DataError(
            f"{len(index['unreadable']):,} of {amount} could not be read"
            f"{' in full' if inputs.videos else ''}. They are named above, and in "
            f"{arguments.output / INDEX_NAME}."
        )
    return EXIT_FINISHED


def _amount(images: int, videos: int) -> str:
    counts = {"image(s)": images, "video(s)": videos}
    return " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)


def _summary(index: dict[str, Any], output: Path, index_name: str) -> str:
    images, videos = index["images"], index["videos"]
    folders = dict.fromkeys(
        f"{entry[key].split('/')[0]}/"
        for key in ("mask", "masks", "overlay", "results")
        for entry in images[:1] + videos[:1]
        if key in entry
    )
    amount = _amount(len(images), len(videos))
    if videos:
        amount += f" of {sum(video['frames'] for video in videos):,} frame(s)"
    text = f"Wrote {', '.join([*folders, index_name])} in {output}, for {amount}."
    boxes = [len(image["boxes"]) for image in images if "boxes" in image]
    boxes += [video["box_count"] for video in videos if "box_count" in video]
    if boxes:
        text += f" {sum(boxes):,} box(es) scored at least {index['threshold']:g} (--threshold)."
    return text
