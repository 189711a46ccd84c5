"""`robusttrain export RUN_OR_WEIGHTS`: write ONNX, checked against PyTorch."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from robusttrain.cli.arguments import add_weights_arguments, user_path
from robusttrain.cli.weights import add_config_option, checked_config, named
from robusttrain.config.locate import split_entry
from robusttrain.errors import EXIT_FINISHED, ConfigError
from robusttrain.rundir.console import say, warn

_REQUIRED = ("onnx", "onnxruntime", "onnxscript")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    add_config_option(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        help="default: model.onnx in a run folder, or a weights file's name with .onnx",
    )
    parser.add_argument(
        "--image",
        type=user_path,
        action="append",
        default=[],
        metavar="FILE",
        help="check on this image; repeat for more (default: some of the run's validation images)",
    )


def run(arguments: argparse.Namespace) -> int:
    config = checked_config(arguments)
    if not all(map(find_spec, _REQUIRED)):
        raise ConfigError(f"Export needs the onnx extra: pip install {' '.join(_REQUIRED)}")
    target = _target(split_entry(arguments.weights)[0], arguments.output)

    from robusttrain.vision.deploy.examples import example_images
    from robusttrain.vision.deploy.exporting import export_onnx
    from robusttrain.vision.deploy.predictor import load_predictor

    predictor, weights = load_predictor(arguments.weights, "cpu", arguments.trainer, config)
    run_dir = arguments.weights if arguments.weights.is_dir() else arguments.weights.parent
    pictures, origin = example_images(arguments.image, run_dir, predictor.description.get("bands"))
    say(f"Exporting {named(weights)}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        source = {"step": weights.step, "metrics": weights.metrics}
        exported = export_onnx(predictor, pictures, target, source)
    except OSError as error:
        problem = f"{target}: cannot be written ({error.strerror}). Give another --output."
        raise ConfigError(problem) from None

    comparison = exported.comparison
    if exported.fallback:
        warn(f"The file takes one input shape only, since others failed ({exported.fallback}).")
    say("\n".join(f"  {line}" for line in [*exported.signature, str(predictor.input_note)]))
    checked = (
        f"{len(comparison.shapes)} inputs of {len(set(comparison.shapes))} shape(s), from {origin}"
    )
    if comparison.boxes == 0:
        warn(f"Neither PyTorch nor onnxruntime found any box in {checked}.")
        warn("That proves little: export again with --image, and a picture that has objects.")
    else:
        details = f"largest difference {comparison.largest_difference:.1e}"
        if comparison.boxes:
            details = f"{comparison.matched_boxes} of {comparison.boxes} boxes match, {details}"
        say(f"onnxruntime agrees with PyTorch on {checked}: {details}.")
    say(f"Wrote {target} ({target.stat().st_size / 2**20:.1f} MB).")
    return EXIT_FINISHED


def _target(weights: Path, output: Path | None) -> Path:
    if output is None:
        return weights / "model.onnx" if weights.is_dir() else weights.with_suffix(".onnx")
    if os.path.isdir(output) or not output.suffix:
        return output / "model.onnx"
    if output.suffix.lower() != ".onnx":
        raise ConfigError(f"--output is {output}. Give a name that ends in .onnx, or a folder.")
    return output
