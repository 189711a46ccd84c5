"""The run folder: what is where, who may use it, and which experiment it belongs to."""

import contextlib
import hashlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from robusttrain.config.loading import plain, storable, to_yaml
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError
from robusttrain.rundir import console
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import PARTIAL_SUFFIX, read_json, write_atomically, write_json
from robusttrain.rundir.remedies import Remedies

FORMAT_VERSION = 1
STATUS_VERSION = 1

# Keys, or whole sections, that may change on a resume: they do not affect what a run computes.
_FREE_KEYS = (
    "run.dir",
    "run.devices",
    "run.max_restarts",
    "train.micro_batch_size",
    "train.channels_last",
    "train.compile",
    "train.deterministic",
    "data.workers",
    "eval.every_steps",
    "eval.every_epochs",
    "eval.batch_size",
    "eval.weights",
    "checkpoint.",
    "log.",
    "guards.",
)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = Path(os.path.abspath(path))
        self.marker = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.status = self.path / "status.json"
        self.diagnosis = self.path / "diagnosis.txt"
        self.final_weights = self.path / "model.safetensors"
        self.best_weights = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.logs = self.path / "logs"
        self.live = self.logs / "live"
        self._lock: BinaryIO | None = None

    def shown(self, path: Path) -> str:
        """A path inside the folder, written the way the user wrote the folder."""
        return os.path.join(self.name, path.relative_to(self.path))

    def events(self, rank: int | None = None) -> EventLog:
        return EventLog(self.path / "events.jsonl", rank)

    def remedies(self) -> Remedies:
        return Remedies(self.path / "remedies", self.events())

    def check_usable(self) -> None:
        """Refuse a folder that holds something else. Writes nothing."""
        try:
            names = [name for name in os.listdir(self.path) if not _is_harmless(name)]
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._unusable(error) from None
        if names and not self.marker.exists():
            raise ConfigError(
                f"run.dir is '{self.name}', which holds other files ({names[0]}) and is not a run. "
                "Nothing was changed. Set run.dir to a new or empty folder."
            )
        if read_json(self.marker).get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ConfigError(f"{self.name} was made by a newer robusttrain. Upgrade to open it.")

    def claim(self, patience: float = 1.0) -> None:
        """Create the folder and hold its lock until `release`, or until the process ends."""
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire(patience)
            if not self.marker.exists():
                write_json(self.marker, {"version": FORMAT_VERSION})
            for folder in (self.checkpoints, self.live):
                folder.mkdir(parents=True, exist_ok=True)
            for folder in (self.path, self.checkpoints):
                for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    leftover.unlink(missing_ok=True)
        except OSError as error:
            raise self._unusable(error) from None

    def release(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    @property
    def lock_descriptor(self) -> int | None:
        return self._lock.fileno() if self._lock else None

    def is_locked(self) -> bool:
        with contextlib.suppress(OSError), (self.path / ".lock").open("rb") as file:
            return not _try_lock(file)
        return False

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.pt"

    def saved_steps(self) -> list[int]:
        numbers = (file.stem.removeprefix("step-") for file in self.checkpoints.glob("step-*.pt"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def has_work(self) -> bool:
        return self.final_weights.exists() or any(self.checkpoints.glob("step-*"))

    def check_same_experiment(self, config: Config, only: tuple[str, ...] = ("",)) -> None:
        before = read_json(self.marker).get("experiment")
        if not before or not (self.has_work() or self.best_weights.exists()):
            return
        now = {key: value for key, value in experiment(config).items() if key.startswith(only)}
        # A key that only one side has was added or removed with the code, at its default.
        shared = [key for key in now if key in before or key in config.source.origins]
        changed = [key for key in shared if not _same(key, before.get(key), now[key])]
        if changed:
            lines = "".join(f"\n  {k}: was {before.get(k)!r}, is now {now[k]!r}" for k in changed)
            raise ConfigError(
                f"{self.name} holds a run of another experiment:{lines}\nNothing was changed. To "
                "resume it, put those values back. For a new run, set run.dir to a new folder; "
                f"add train.init_from={self.name} to start from this run's weights, or "
                f"eval.weights={self.name} to score them."
            )

    def adopt(self, config: Config) -> None:
        """Store `config` as this folder's experiment. It may change until work is saved."""
        self.check_same_experiment(config)
        marker, now = read_json(self.marker), experiment(config)
        if marker.get("experiment") != now:
            if not self.has_work():
                if marker.get("experiment"):
                    self.events().record("start", 0, "Starting again, with another config.")
                self.remedies().clear()
                marker = {}
            write_json(self.marker, {**marker, "version": FORMAT_VERSION, "experiment": now})
        self.remedies().prepare()
        with contextlib.suppress(OSError):  # a full disk must not keep a run from resuming
            write_atomically(self.config, to_yaml(config).encode(errors="backslashreplace"))

    def fix_at_first_start(self, facts: dict[str, Any]) -> dict[str, Any]:
        """The values that `facts` had when the run first started."""
        marker = read_json(self.marker)
        if "first_start" not in marker or not self.has_work():
            marker["first_start"] = facts
            write_json(self.marker, marker)
        return dict(marker["first_start"])

    def update_status(self, **changes: Any) -> None:
        """status.json: whether the run is going, how it ended, and where its time went."""
        now = time.time()
        blank = {"state": "running", "message": "", "step": 0, "total_steps": None, "seconds": {}}
        status = {**blank, "started": now, **read_json(self.status), **changes, "updated": now}
        with contextlib.suppress(OSError):
            write_json(self.status, {**status, "version": STATUS_VERSION}, durable=False)

    def _acquire(self, timeout: float) -> None:
        file = (self.path / ".lock").open("a+b")
        started = time.monotonic()
        while not _try_lock(file):
            holder = read_json(self.path / ".lock")
            # After a launcher is killed, its ranks hold the lock until they have saved and exited.
            leaving = holder.get("host") == socket.gethostname() and is_gone(holder["pid"])
            if time.monotonic() - started > (60 if leaving else timeout):
                file.close()
                raise ConfigError(
                    f"{self.name} is in use: another run is live in it (process "
                    f"{holder.get('pid', '?')} on {holder.get('host', '?')}). See `robusttrain "
                    f"status {self.name}`; stop that run, or set run.dir to another folder."
                )
            time.sleep(0.1)
        with contextlib.suppress(OSError):
            os.ftruncate(file.fileno(), 0)
            holder = {"pid": os.getpid(), "host": socket.gethostname()}
            os.write(file.fileno(), json.dumps(holder).encode())
        self._lock = file

    def _unusable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"run.dir is '{self.name}', which cannot be used ({error.strerror}). "
            "Set run.dir to a folder that you can write to."
        )


def experiment(config: Config, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys that decide what the run computes, flat, with secrets as digests."""

    def flat(tree: dict[str, Any]) -> dict[str, Any]:
        sections = {name: keys for name, keys in tree.items() if name != "trainer"}
        values = {f"{s}.{k}": value for s, keys in sections.items() for k, value in keys.items()}
        return {"trainer": tree["trainer"], **values}

    values, resolved = flat(storable(config)), flat(plain(config))
    for key in values:
        if any(f"{name}.".startswith(f"{key}.") for name in config.source.from_environment):
            digest = hashlib.sha256(repr(resolved[key]).encode()).hexdigest()[:6]
            values[key] = f"(from the environment, digest {digest})"
    kept = {
        key: value
        for key, value in values.items()
        if key.startswith(also) or not key.startswith(_FREE_KEYS)
    }
    return json.loads(json.dumps(kept))


def _same(key: str, before: Any, now: Any) -> bool:
    if before == now or not (isinstance(before, str) and isinstance(now, str)):
        return before == now
    if key == "trainer":  # a script is `__main__` when it is run, and has a name when imported
        return before.rpartition(":")[2] == now.rpartition(":")[2]
    with contextlib.suppress(OSError, ValueError):
        return os.path.samefile(before, now)
    return False


def _is_harmless(name: str) -> bool:
    return name in (".lock", ".DS_Store", "lost+found") or name.endswith(PARTIAL_SUFFIX)


def is_gone(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
    return True


def _try_lock(file: BinaryIO) -> bool:
    try:
        if os.name == "nt":
            import msvcrt

            file.seek(4096)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)  # type: ignore[attr-defined]
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        console.warn(f"This file system has no locks ({error}): never start two runs in a folder.")
    return True
