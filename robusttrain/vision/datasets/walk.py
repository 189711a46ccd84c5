"""List the files of a data folder, without the junk files of archivers and file managers."""

import hashlib
import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.watch.heartbeat import note_progress

MAX_DEPTH = 32
MAX_FILES = 10_000_000
_JUNK_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
# With `options.data=.`, run folders and predictions lie inside the data.
_OUR_OUTPUTS = ({"run.json", "config.yaml"}, {"predictions.json", "overlays"})


@dataclass(frozen=True)
class FileList:
    """`names` are relative to `root`, sorted, and written with `/`."""

    root: Path
    names: list[str]
    fingerprint: str  # changes with any file's name, size or modification time
    skipped: list[str]  # "name (why)" for each broken link and each unreadable folder


def list_files(root: Path | str) -> FileList:
    """Every file under `root`. Links are followed, unless they point to a parent folder."""
    root = Path(root).expanduser()
    if not root.is_dir():
        raise DataError(f"{root}: is not a folder. Give the folder that holds the data.")
    stamps: list[str] = []  # each file's name, size and time
    skipped: list[str] = []
    above_root = frozenset(_identity(folder) for folder in root.resolve().parents)
    pending = deque([("", above_root | {_identity(root)})])
    folders = 0
    while pending:
        prefix, ancestors = pending.popleft()
        if prefix.count("/") > MAX_DEPTH:
            raise DataError(
                f"{root / prefix}: is nested more than {MAX_DEPTH} folders deep. "
                "Give a folder that is closer to the images."
            )
        for entry in _entries(root, prefix, skipped):
            name = prefix + entry.name
            try:
                status = entry.stat()
            except OSError as error:
                skipped.append(f"{name} ({error.strerror})")
                continue
            if entry.is_file():
                stamps.append(f"{name}\0{status.st_size} {status.st_mtime_ns}")
            elif entry.is_dir() and (identity := _identity(entry.path)) not in ancestors:
                folders += 1
                pending.append((name + "/", ancestors | {identity}))
            if len(stamps) % 1024 == 0:
                note_progress()
        if len(stamps) + 10 * folders > MAX_FILES:
            raise DataError(
                f"{root}: holds more than {MAX_FILES:,} files or {MAX_FILES // 10:,} folders. "
                "Give the folder of one dataset."
            )
    stamps.sort()
    names, listing = [stamp[: stamp.index("\0")] for stamp in stamps], "\0".join(stamps)
    digest = hashlib.sha256(listing.encode("utf-8", "surrogateescape")).hexdigest()
    return FileList(root, names, digest, sorted(skipped))


def _entries(root: Path, prefix: str, skipped: list[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(root / prefix) as entries:
            found = [
                entry
                for entry in entries
                if entry.name[0] != "." and entry.name.lower() not in _JUNK_NAMES
            ]
    except OSError as error:
        if not prefix:
            raise DataError(f"{root}: cannot be read ({error.strerror}).") from None
        skipped.append(f"{prefix} ({error.strerror})")
        return []
    names = {entry.name for entry in found}
    return [] if prefix and any(marks <= names for marks in _OUR_OUTPUTS) else found


def _identity(folder: Path | str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
