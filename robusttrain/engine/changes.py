"""Say what has changed in the user's code and data since the run's stored work was made."""

from typing import Any

from robusttrain.data.reading import Reader
from robusttrain.engine import fingerprints
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import listed

_FORMAT_VERSION = 1


def announce_code(trainer: BaseTrainer, folder: RunFolder) -> None:
    if trainer.rank == 0:
        now = fingerprints.of_code(type(trainer))
        before, changed = _exchange(folder, "code", now), []
        for file in (file for file in now if isinstance(before.get(file), dict)):
            old, new = before[file], now[file]
            if names := [name for name in {**new, **old} if old.get(name) != new.get(name)]:
                changed.append(f"{file} ({listed(names, 4)})")
        _announce(folder, "The trainer's code", changed)


def announce_data(trainer: BaseTrainer, folder: RunFolder, *readers: Reader | None) -> None:
    """Call it before any hook or checkpoint changes the datasets."""
    for reader in readers if trainer.rank == 0 else ():
        if reader:
            held, files = fingerprints.of_dataset(reader.dataset, "dataset")
            now = {**files, **held}
            if not reader.is_stream:
                now["the number of samples"] = str(len(reader.dataset))
            before = _exchange(folder, reader.split, now)
            changed = [key for key in now if before.get(key, now[key]) != now[key]]
            names = [
                f"the file {key.rpartition(' (')[0]}" if key in files else key for key in changed
            ]
            which = {"train": "training", "val": "validation"}.get(reader.split, reader.split)
            _announce(folder, f"The {which} data (its labels or samples)", names)


def between(earlier: RunFolder, folder: RunFolder) -> set[str]:
    """Of "code", "train" and the validation sets, those that differ in the two runs."""
    old, new = read_json(earlier.fingerprints), read_json(folder.fingerprints)
    parts = [part for part in new if isinstance(old.get(part), dict)]
    return {part for part in parts if any(old[part].get(k, v) != v for k, v in new[part].items())}


def _exchange(folder: RunFolder, part: str, now: dict[str, Any]) -> dict[str, Any]:
    """Store the checksums, and return the earlier ones. A finished run keeps its own."""
    stored = read_json(folder.fingerprints)
    before = stored.get(part)
    if before != now and not folder.final_weights.exists():
        folder.try_to_write(folder.fingerprints, {**stored, "version": _FORMAT_VERSION, part: now})
    return before if isinstance(before, dict) and folder.has_work() else {}


def _announce(folder: RunFolder, what: str, changed: list[str]) -> None:
    """Not through `notify`, which is silent in a restart: that too imports the edited code."""
    if not changed:
        return
    step = max(folder.saved_steps(), default=0)
    if folder.final_weights.exists():
        when, effect = "finished", "Its weights and scores are from before the change."
    else:
        when, effect = "last started", f"The steps up to {step} are from before the change."
    message = (
        f"{what} has changed since the run in {folder.name} {when}: {listed(changed, 5)}. "
        f"{effect} To train from the start, set run.dir to a new folder."
    )
    folder.events(0).announce("changed", step, message)
