"""After a divergence: the last healthy weights, and the command that goes on from them."""

import contextlib
import json
import os
import shlex
from pathlib import Path

from robusttrain.rundir import commands
from robusttrain.rundir.events import Event
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.healthy import healthy_checkpoint


def advice(folder: RunFolder) -> str:
    """Empty, unless the run has diverged and has not come back."""
    events = folder.events().read("diverged", "recovered")
    latest = {event["what"]: event for event in events if "what" in event}  # not from `notify`
    if not (alarms := [event for event in latest.values() if event["kind"] == "diverged"]):
        return ""
    lines = ["This run went wrong.", *(f"  {event['message'].split('. ')[0]}." for event in alarms)]
    settings: dict[str, str | None] = {"run.dir": commands.free_name(folder.name)}
    if "continued" in read_json(folder.marker):
        settings["train.continue_from"] = None
    if found := _healthy_weights(folder, alarms):
        settings["train.init_from"] = folder.shown(found[1])
        plan = f"The last healthy weights are those of step {found[0]}. To go on from them"
    else:
        plan = "No healthy weights were saved (checkpoint.every_steps saves sooner). To start again"
    if lr := alarms[-1]["lr"]:
        settings["optim.lr"] = f"{lr / 3:.2g}"
        plan += ", with a new schedule and a third of the learning rate,"
    else:
        plan += ", lower the learning rate in build_optimizer, and then"
    overrides = [commands.as_override(key, value) for key, value in settings.items()]
    if (path := alarms[-1]["import_path"]) is None:
        return "\n".join([*lines, f"{plan}, call fit() with these overrides:", f"  {overrides}"])
    return "\n".join([*lines, f"{plan} run:", f"  {_command(folder, path, overrides)}"])


def _healthy_weights(folder: RunFolder, alarms: list[Event]) -> tuple[int, Path] | None:
    """A short run has no checkpoint, but it may have its best weights."""
    healthy_step = min(event["healthy_step"] for event in alarms)
    found = healthy_checkpoint(folder, healthy_step)
    best = _step_of(folder.best_weights)
    # The best of scores that were all taken after the divergence is not healthy.
    if (found[0] if found else 0) < best <= healthy_step + 1:
        return best, folder.best_weights
    return found


def _step_of(weights: Path) -> int:
    """From the safetensors header, since the supervisor imports no torch."""
    with contextlib.suppress(OSError, ValueError, KeyError), weights.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**27)))
        return int(json.loads(header["__metadata__"]["robusttrain"])["step"])
    return 0


def _command(folder: RunFolder, import_path: str, overrides: list[str]) -> str:
    command = shlex.join([*commands.program(), "fit", folder.shown(folder.config), *overrides])
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if not import_path or import_path in map(os.path.abspath, paths):
        return command
    return f"PYTHONPATH={shlex.quote(os.pathsep.join([import_path, *paths]))} {command}"
