"""Writes that leave either the old file or the whole new one, whenever the process dies."""

import contextlib
import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robusttrain.rundir.ownership import located

PARTIAL_SUFFIX = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` if the block succeeds.

    The block may make a folder there, if `path` does not exist and `durable` is false.
    """
    path = located(path)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        if durable:
            _sync(scratch, os.O_RDWR)
        os.replace(scratch, path)
        if durable:
            with contextlib.suppress(OSError):  # not every file system syncs a folder
                _sync(path.parent, os.O_RDONLY)
    finally:
        with contextlib.suppress(OSError):
            (shutil.rmtree if scratch.is_dir() else os.unlink)(scratch)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode(), durable)


def overwrite_json(path: Path, value: Any) -> None:
    """Not atomic, but it works on a full disk while the content fits the file's own blocks."""
    with located(path).open("r+b") as file:
        file.write(json.dumps(value).encode())
        file.truncate()


def read_json(path: Path) -> dict[str, Any]:
    """The object in the file; empty if the file is missing or unreadable."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Append one JSON line in one write, so that lines from several processes never mix."""
    line = json.dumps(record, default=str).encode() + b"\n"
    with located(path).open("a+b", buffering=0) as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill or a full disk cut the last line short
                line = b"\n" + line
        if file.write(line) != len(line):
            raise OSError(f"{path} was written only in part")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON-lines file. Damaged lines are skipped."""
    records = []
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def checkpoint_steps(checkpoints: Path) -> list[int]:
    numbers = (file.stem.removeprefix("step-") for file in checkpoints.glob("step-*.pt"))
    return sorted(int(number) for number in numbers if number.isdigit())


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
