"""Keep the last healthy checkpoint out of the rotation, under a second name in `healthy/`."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from robusttrain.rundir.files import replacing
from robusttrain.rundir.folder import RunFolder


def keep_healthy(
    folder: RunFolder, healthy_steps: Collection[int], leaving: Collection[int]
) -> None:
    """Keep the newest checkpoint up to each healthy step, if it is `leaving` the rotation."""
    with contextlib.suppress(OSError):  # a full disk is reported by the next checkpoint
        wanted = {_newest_up_to(folder, step) for step in healthy_steps}
        for step in wanted.intersection(leaving):
            _give_second_name(folder, step)
        for step in _kept_steps(folder) - wanted:
            _kept_file(folder, step).unlink()


def healthy_checkpoint(folder: RunFolder, healthy_step: int) -> tuple[int, Path] | None:
    """The newest checkpoint up to that step, under a name that the rotation leaves alone."""
    if not (step := _newest_up_to(folder, healthy_step)):
        return None
    try:
        return step, _give_second_name(folder, step)
    except OSError:
        return step, folder.checkpoint(step)


def _give_second_name(folder: RunFolder, step: int) -> Path:
    if not (kept := _kept_file(folder, step)).exists():
        kept.parent.mkdir(exist_ok=True)
        try:
            os.link(folder.checkpoint(step), kept)
        except OSError:  # a file system without hard links
            with replacing(kept) as scratch:
                shutil.copyfile(folder.checkpoint(step), scratch)
    return kept


def _newest_up_to(folder: RunFolder, limit: int) -> int:
    steps = {*folder.saved_steps(), *_kept_steps(folder)}
    return max((step for step in steps if step <= limit), default=0)


def _kept_steps(folder: RunFolder) -> set[int]:
    numbers = (file.stem.removeprefix("step-") for file in folder.path.glob("healthy/step-*.pt"))
    return {int(number) for number in numbers if number.isdigit()}


def _kept_file(folder: RunFolder, step: int) -> Path:
    return folder.path / "healthy" / folder.checkpoint(step).name
