"""`robusttrain check CONFIG`: audit the data before any time is spent training on it."""

import argparse
import contextlib
import json
import sys
from typing import Any

from robusttrain.cli.arguments import add_config_arguments, config_from
from robusttrain.errors import EXIT_FINISHED, ConfigError, DataError
from robusttrain.launch.job import import_trainer
from robusttrain.rundir import console
from robusttrain.rundir.files import write_atomically
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import printable

_FORMAT_VERSION = 1
_SHEET_NAME = "check.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help="load this many samples of each split as a trial (default: 2000, or 64 where the "
        "dataset has audited all its files)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        # With --json, nothing else may reach standard output: not even the user's own prints.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            result = _check(arguments)
    except (ConfigError, DataError) as error:
        if arguments.json:
            print(json.dumps({"version": _FORMAT_VERSION, "ok": False, "error": str(error)}))
        raise
    console.flush()
    if arguments.json:
        print(json.dumps({"version": _FORMAT_VERSION, "ok": True, **result}, indent=2))
    else:
        from robusttrain.vision.deploy.check.formatting import as_text

        encoding = sys.stdout.encoding or "utf-8"
        print(printable(as_text(result)).encode(encoding, "backslashreplace").decode(encoding))
    return EXIT_FINISHED


def _check(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.samples is not None and arguments.samples < 1:
        raise ConfigError(f"--samples is {arguments.samples}, but must be at least 1.")
    config = config_from(arguments)

    from robusttrain.vision.deploy.check.inspection import inspect_data
    from robusttrain.vision.deploy.check.sheet import contact_sheet
    from robusttrain.vision.deploy.loading import without_downloads

    trainer = without_downloads(import_trainer(config)(config))
    folder = RunFolder(trainer.config.run.dir)
    folder.check_usable()
    result, train_set = inspect_data(trainer, arguments.samples)
    trainer.build_model()  # `fit` would also refuse a model that cannot be built
    sheet = contact_sheet(train_set, config.run.seed)
    return {**result, "contact_sheet": sheet and _store(sheet, folder)}


def _store(sheet: bytes, folder: RunFolder) -> str | None:
    try:
        if not folder.marker.exists():
            folder.claim()  # marks the folder as a run, so that `fit` will accept it
            folder.release()
        write_atomically(folder.path / _SHEET_NAME, sheet, durable=False)
    except OSError as error:
        console.warn(f"The contact sheet was not written ({error.strerror}). Set another run.dir.")
        return None
    return folder.shown(folder.path / _SHEET_NAME)
