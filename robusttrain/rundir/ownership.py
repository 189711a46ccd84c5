"""Which folder this process's run may write to, even after it is moved, deleted or replaced.

A path says nothing about who owns the folder that is there now. So each start writes a token into
the folder's lock file, and every write first looks for that token.
"""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

LOCK_NAME = ".lock"
_VARIABLE = "ROBUSTTRAIN_CLAIM"  # takes the claim to the ranks and the watcher
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class FolderGone(FileNotFoundError):
    """A live run's folder is deleted, and no spare one exists yet."""


@dataclasses.dataclass
class Claim:
    path: str  # where the folder was when it was claimed
    token: str
    inode: int
    lock_link: str  # in /proc: it follows the open lock file when the folder is moved
    spare_parents: list[str]

    def __post_init__(self) -> None:
        self.home = Path(self.path)  # where the run was last found

    def holds(self, folder: Path) -> bool:
        try:
            with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                return bool(json.loads((folder / LOCK_NAME).read_bytes())["token"] == self.token)
            # Users delete lock files, and on a full disk ours is empty.
            return folder.stat().st_ino == self.inode and (folder / "run.json").exists()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a shared disk can fail for a moment
            return folder == self.home

    def find(self) -> Path | None:
        """The run's folder: the claimed one wherever it is now, or else the spare one."""
        for folder in self._candidates():
            if self.holds(folder) and not write_obstacle(folder):
                self.home = folder
                return folder
        return None

    def original(self) -> Path | None:
        """Where the claimed folder is now, if it still exists."""
        places = [Path(self.path)]
        with contextlib.suppress(OSError):
            places.append(Path(os.readlink(self.lock_link)).parent)
        return next(filter(self.holds, places), None)

    def spares(self) -> list[Path]:
        name = f"{os.path.basename(self.path)}-rescued-{self.token[:6]}"
        return [Path(parent, name) for parent in self.spare_parents]

    def _candidates(self) -> Iterator[Path]:
        yield self.home
        yield from self.spares()
        yield from filter(None, [self.original()])


def new_claim(folder: Path, lock_descriptor: int) -> Claim:
    link = f"/proc/{os.getpid()}/fd/{lock_descriptor}"
    parents = [str(folder.parent), os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()]
    return Claim(str(folder), secrets.token_hex(8), folder.stat().st_ino, link, parents)


def hold(claim: Claim) -> None:
    os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(claim))


def drop(folder: Path) -> None:
    if claim_on(folder):
        del os.environ[_VARIABLE]


def claim_on(folder: Path) -> Claim | None:
    claim = _parsed(os.environ.get(_VARIABLE))
    return claim if claim and claim.path == str(folder) else None


def located(path: Path) -> Path:
    """Where to write `path`. Raises rather than write into a folder that is no longer the run's."""
    if claim := _parsed(os.environ.get(_VARIABLE)):
        absolute = Path(os.path.abspath(path))
        for root in filter(absolute.is_relative_to, (claim.home, Path(claim.path))):
            # A read-only folder is returned too, so that the write fails with its own error.
            if not (home := claim.find() or claim.original()):
                raise FolderGone(errno.ENOENT, "the run folder is gone", str(path))
            return home / absolute.relative_to(root)
    return path


def write_obstacle(folder: Path) -> str:
    """Why the folder, or its checkpoints, cannot be written to. A full disk does not count."""
    for place in (folder, folder / "checkpoints"):
        if not os.access(place, os.W_OK):  # some network disks deny here what they allow
            try:
                tempfile.TemporaryFile(dir=place).close()
            except OSError as error:
                if error.errno in _READ_ONLY:
                    return str(error.strerror)
    return ""


@functools.lru_cache(maxsize=1)
def _parsed(text: str | None) -> Claim | None:
    with contextlib.suppress(ValueError, TypeError):
        return Claim(**json.loads(text or ""))
    return None
