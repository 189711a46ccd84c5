"""Cache scans and demo sets in the user's cache folder, so that only one process makes them."""

import getpass
import hashlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from robusttrain import __version__
from robusttrain.config.file_names import require_encodable
from robusttrain.rundir.console import warn
from robusttrain.rundir.files import replacing
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.walk import FileList
from robusttrain.watch.heartbeat import note_progress

FORMAT_VERSION = 3  # raise it when all readers change, so that old scans are made again
_KEPT_SCANS = 128
_HEADER = "__header__"


@dataclass
class Scan:
    facts: dict[str, Any]  # JSON values; they pass through JSON even if the scan is not cached
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def cached_scan(kind: str, files: FileList, settings: Any, scan: Callable[[], Scan]) -> Scan:
    """The result of `scan()`, made again only when a file, `settings` or `kind` has changed.

    `kind` names the reader and the version of its result. An exception is not cached.
    """
    for name in filter(is_image_name, filterfalse(str.isascii, files.names)):
        require_encodable(name)
    key = json.dumps([kind, str(files.root.resolve()), settings], sort_keys=True, default=str)
    stamp = [FORMAT_VERSION, __version__, files.fingerprint]
    try:
        folder = cache_folder("scans")
    except OSError as error:
        warn(f"The scan cannot be cached ({error}). Set ROBUSTTRAIN_CACHE to a writable folder.")
        return _through_json(scan())
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    if found := _load(path, stamp):
        return found
    with file_lock(path.with_suffix(".lock")):
        if found := _load(path, stamp):
            return found
        result = _through_json(scan())
        try:
            _store(path, stamp, result)
            _evict_oldest(folder)
        except OSError as error:
            warn(f"The scan cannot be cached ({error}). Set ROBUSTTRAIN_CACHE to another folder.")
        return result


def cached_demo(
    name: str, is_complete: Callable[[Path], bool], write: Callable[[Path], None]
) -> Path:
    """The folder of a generated dataset. One process writes it, on first use."""
    folder = cache_folder("demo") / name
    with file_lock(folder.with_suffix(".lock")):
        if not is_complete(folder):
            shutil.rmtree(folder, ignore_errors=True)
            with replacing(folder, durable=False) as scratch:
                write(scratch)
    return folder


def cache_folder(name: str) -> Path:
    """A writable folder of that name: in the user's cache, or else among the temporary files."""
    try:
        chosen = os.environ.get("ROBUSTTRAIN_CACHE")
        home = chosen or user_cache_dir("robusttrain", appauthor=False, opinion=False)
        return _made_writable(Path(home).expanduser() / name)
    except (OSError, RuntimeError) as error:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        spare = Path(tempfile.gettempdir()) / f"robusttrain-{user}"
        spare.mkdir(mode=0o700, exist_ok=True)
        if isinstance(user, int) and spare.lstat().st_uid != user:
            raise PermissionError(f"{spare} belongs to another user") from None
        warn(f"The cache folder cannot be used ({error}), so {spare} is. Set ROBUSTTRAIN_CACHE.")
        return _made_writable(spare / name)


@contextmanager
def file_lock(lock_path: Path) -> Iterator[None]:
    """Wait for the lock. Waiting counts as progress, since the watcher also checks the holder."""
    lock = FileLock(lock_path)
    while True:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            note_progress()
            continue
        except (OSError, NotImplementedError):
            pass  # Without file locks, work is only repeated: all writes are atomic.
        break
    try:
        yield
    finally:
        lock.release()


def _made_writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is not writable")
    return folder


def _through_json(scan: Scan) -> Scan:
    return Scan(json.loads(json.dumps(scan.facts)), scan.arrays)


def _load(path: Path, stamp: list[Any]) -> Scan | None:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            header = json.loads(stored[_HEADER].tobytes())
            if header["stamp"] != stamp:
                return None
            return Scan(header["facts"], {k: stored[k] for k in stored if k != _HEADER})
    except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None


def _store(path: Path, stamp: list[Any], scan: Scan) -> None:
    header = json.dumps({"stamp": stamp, "facts": scan.facts}).encode()
    arrays: dict[str, Any] = {**scan.arrays, _HEADER: np.frombuffer(header, dtype=np.uint8)}
    with replacing(path, durable=False) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _evict_oldest(folder: Path) -> None:
    with suppress(FileNotFoundError):
        scans = sorted(folder.glob("*.npz"), key=lambda path: path.stat().st_mtime)
        for path in scans[:-_KEPT_SCANS]:
            path.unlink()
            path.with_suffix(".lock").unlink(missing_ok=True)
