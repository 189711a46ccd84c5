"""Parse the command line, run one command, and turn its errors into exit statuses."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from robusttrain import __version__
from robusttrain.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, RobustTrainError
from robusttrain.rundir import console

_COMMANDS = {
    "fit": "train, or resume a run",
    "eval": "score weights on the validation or the test data",
    "check": "audit the data before training",
    "verify": "test that ranks, workers and restarts leave the result unchanged",
    "watch": "explain a hang in any training job, with no change to its code",
    "predict": "run a trained model on images or videos",
    "export": "write a trained model as ONNX",
    "report": "write a run's HTML report",
    "status": "say what a run is doing, or how it ended",
    "doctor": "check this machine",
    "init": "start a new project",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in _COMMANDS:
        parser = _overview()
        parser.parse_args(words)
        parser.print_help()
        return EXIT_BAD_INPUT
    name = words[0]
    command = importlib.import_module(f"robusttrain.cli.{'fit' if name == 'eval' else name}")
    parser = argparse.ArgumentParser(f"robusttrain {name}", description=_COMMANDS[name])
    parser.set_defaults(command=name)
    command.add_arguments(parser)
    # All that follows the first word of a watched command is that command's own.
    parse = parser.parse_args if name == "watch" else parser.parse_intermixed_args
    try:
        return int(command.run(parse(words[1:])))
    except RobustTrainError as error:
        console.warn(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    finally:
        console.flush()


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "robusttrain",
        description="PyTorch training that never hangs in silence and loses no work.",
        epilog="Start with: robusttrain fit configs/deeplab.yaml",
    )
    parser.add_argument("--version", action="version", version=f"robusttrain {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
