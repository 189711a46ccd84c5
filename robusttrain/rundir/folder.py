"""The run folder: what is where, who may use it, and which experiment it belongs to."""

import contextlib
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from robusttrain.config.loading import to_yaml
from robusttrain.config.locate import is_run_folder
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError
from robusttrain.rundir import console, going_on, ownership, reading_rules
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.experiment import changed_keys, experiment, is_experiment
from robusttrain.rundir.files import (
    DISK_FULL,
    PARTIAL_SUFFIX,
    checkpoint_steps,
    overwrite_json,
    read_json,
    replacing,
    write_atomically,
    write_json,
)
from robusttrain.rundir.remedies import Remedies

FORMAT_VERSION = 1
STATUS_VERSION = 1
DRY_RUN_PREFIX = ".robusttrain-dry-run-"
_PROBE_BYTES = 2**14


def _inside(name: str) -> Any:
    return property(lambda folder: folder.path / name)


class RunFolder:
    marker: Path = _inside("run.json")
    config: Path = _inside("config.yaml")
    fingerprints: Path = _inside("fingerprints.json")
    metrics: Path = _inside("metrics.jsonl")
    status: Path = _inside("status.json")
    diagnosis: Path = _inside("diagnosis.txt")
    final_weights: Path = _inside("model.safetensors")
    best_weights: Path = _inside("best.safetensors")
    checkpoints: Path = _inside("checkpoints")
    tensorboard: Path = _inside("tensorboard")
    logs: Path = _inside("logs")
    live: Path = _inside("logs/live")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.given_name = os.fspath(path)
        self._given_path = Path(os.path.abspath(path))
        self._lock: BinaryIO | None = None
        # run.json and config.yaml. Each rank keeps them, in case the folder is deleted.
        self.record: dict[str, Any] = {}
        self.config_text = b""

    @property
    def current_claim(self) -> ownership.Claim | None:
        return ownership.claim_on(self._given_path)

    @property
    def path(self) -> Path:
        """It follows a live run to the place where its work is kept. It does not ask the disk."""
        claim = self.current_claim
        return claim.home if claim else self._given_path

    @property
    def name(self) -> str:
        return self.given_name if self.path == self._given_path else str(self.path)

    @property
    def is_dry_run(self) -> bool:
        """The folder goes when the command ends, so no message may point into it."""
        return self._given_path.name.startswith(DRY_RUN_PREFIX)

    def diagnosis_pointer(self, label: str = " Details") -> str:
        return "" if self.is_dry_run else f"{label}: {self.shown(self.diagnosis)}"

    def shown(self, path: Path) -> str:
        """A path inside the folder, written the way the user wrote the folder."""
        root = self.path if path.is_relative_to(self.path) else self._given_path
        return os.path.join(self.name, path.relative_to(root))

    def events(self, rank: int | None = None) -> EventLog:
        return EventLog(self.path / "events.jsonl", rank, is_kept=not self.is_dry_run)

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
        if names and not is_run_folder(self.path):
            raise ConfigError(
                f"run.dir is '{self.name}', which holds other files ({names[0]}) and is not a run. "
                "Nothing was changed. Set run.dir to a new or empty folder."
            )
        version = read_json(self.marker).get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(f"{self.name} was made by a newer robusttrain. Upgrade to open it.")

    def claim(self, patience: float = 1.0) -> None:
        """Create the folder and hold its lock until `release`, or until the process ends."""
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            claim = self._acquire(patience)
            self._remove_leftovers()
            if not self.marker.exists():
                write_json(self.marker, {"version": FORMAT_VERSION})
            for folder in (self.checkpoints, self.live):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self.release()
            raise self._unusable(error) from None
        ownership.hold(claim)

    def release(self) -> None:
        if self._lock:
            if not self.is_lost():
                self._remove_leftovers()
            self._lock.close()
            self._lock = None
        ownership.drop(self._given_path)

    def is_lost(self) -> bool:
        """Whether a live run has no folder left. What is at its path is then not its own."""
        claim = self.current_claim
        return bool(claim and not (claim.find() or claim.original()))

    def require_space(self) -> None:
        """Refuse to train when not even a small file fits: no step could be saved."""
        try:
            with replacing(self.logs / "probe") as scratch:
                scratch.write_bytes(os.urandom(_PROBE_BYTES))
            (self.logs / "probe").unlink()
        except OSError as error:
            if error.errno in DISK_FULL:
                problem = self._unusable(error)
                self.update_status(state="failed", message=str(problem))
                raise problem from None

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
        return [] if self.is_lost() else checkpoint_steps(self.checkpoints)

    def has_work(self) -> bool:
        return self.final_weights.exists() or any(self.checkpoints.glob("step-*"))

    def check_same_experiment(
        self, config: Config, only: tuple[str, ...] = ("",), for_training: bool = True
    ) -> None:
        before: Any = read_json(self.marker).get("experiment")
        if not is_experiment(before) or not (self.has_work() or self.best_weights.exists()):
            return
        if changed := {k: v for k, v in changed_keys(before, config).items() if k.startswith(only)}:
            lines = "".join(f"\n  {k}: was {a!r}, is now {b!r}" for k, (a, b) in changed.items())
            advice = f"\n{going_on.advice(config, self.name, list(changed))}" * for_training
            raise ConfigError(
                f"{self.name} holds a run of another experiment:{lines}\nNothing was changed. To "
                "resume it, put those values back. With run.dir set to a new folder, "
                f"train.init_from={self.name} starts from only its weights, and "
                f"eval.weights={self.name} scores them.{advice}"
            )

    def adopt(self, config: Config) -> None:
        """Store `config` as this folder's experiment. It may change until work is saved."""
        self.check_same_experiment(config)
        marker, now = read_json(self.marker), experiment(config)
        if marker.get("experiment") != now and not self.has_work():
            if marker.get("experiment"):
                self.events().record("start", 0, "Starting again, with another config.")
            self.remedies().clear()
            marker = {}
        wanted = {**marker, "version": FORMAT_VERSION, "experiment": now}
        wanted |= {"id": marker.get("id") or secrets.token_hex(8), "working_dir": os.getcwd()}
        if not self.has_work():
            wanted[reading_rules.KEY] = reading_rules.of_config(config)
        if marker.get("experiment") != now:
            self.write_record(wanted)
        elif wanted != marker:
            self.try_to_write(self.marker, wanted)
        self.remedies().prepare()
        with contextlib.suppress(OSError):
            write_atomically(self.config, config_text(config))

    def fix_at_first_start(self, facts: dict[str, Any]) -> dict[str, Any]:
        """The content of run.json, in which "first_start" is what `facts` were at that time."""
        marker = read_json(self.marker)
        if "first_start" not in marker or not self.has_work():
            marker["first_start"] = facts
            self.write_record(marker)
        return marker

    def write_record(self, record: dict[str, Any]) -> None:
        try:
            write_json(self.marker, record)
        except OSError as error:
            raise self._unusable(error) from None

    def try_to_write(self, path: Path, value: Any) -> None:
        """For what a run can do without. A full disk is reported by the checkpoint."""
        with contextlib.suppress(OSError):
            write_json(path, value)

    def restore_layout(self) -> None:
        """Before a save: put back what a resume needs, if someone has emptied the folder."""
        self.checkpoints.mkdir(exist_ok=True)
        if self.record and not self.marker.exists():
            write_json(self.marker, self.record)
            write_atomically(self.config, self.config_text)

    def update_status(self, **changes: Any) -> None:
        """status.json: whether the run is going, how it ended, and where its time went."""
        now = time.time()
        blank = {"state": "running", "message": "", "step": 0, "total_steps": None, "seconds": {}}
        status = {**blank, "started": now, **read_json(self.status), **changes, "updated": now}
        status["version"] = STATUS_VERSION
        try:
            write_json(self.status, status, durable=False)
        except OSError as error:
            if error.errno in DISK_FULL:
                with contextlib.suppress(OSError):
                    overwrite_json(self.status, {**status, "message": status["message"][:600]})

    def _remove_leftovers(self) -> None:
        for folder in (self.path, self.checkpoints, self.logs, self.live, self.path / "remedies"):
            with contextlib.suppress(OSError):
                for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    leftover.unlink(missing_ok=True)

    def _acquire(self, timeout: float) -> ownership.Claim:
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
        claim = ownership.new_claim(self.path, file.fileno())
        if self.is_dry_run:  # its work is not worth a spare folder
            claim.spare_parents.clear()
        with contextlib.suppress(OSError):
            os.ftruncate(file.fileno(), 0)
            holder = {"pid": os.getpid(), "host": socket.gethostname(), "token": claim.token}
            os.write(file.fileno(), json.dumps(holder).encode())
            os.fsync(file.fileno())  # other machines read it while it is still open here
        self._lock = file
        return claim

    def _unusable(self, error: OSError) -> ConfigError:
        if error.errno in DISK_FULL:
            steps = self.saved_steps()
            plan = f"resumes from step {steps[-1]}" if steps else "starts the run"
            return ConfigError(
                f"The disk that holds {self.name} is full ({error.strerror}), so nothing could be "
                f"saved. Free some space; the same command then {plan}."
            )
        return ConfigError(
            f"run.dir is '{self.name}', which cannot be used ({error.strerror}). "
            "Set run.dir to a folder that you can write to."
        )


def config_text(config: Config) -> bytes:
    return to_yaml(config).encode(errors="backslashreplace")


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
