"""Rebuild a damaged run.json, which is what tells a resume from another experiment."""

from typing import Any

from robusttrain.checkpoint.store import stored_record
from robusttrain.config.loading import load_config
from robusttrain.errors import ConfigError
from robusttrain.rundir.experiment import experiment, is_complete
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import FORMAT_VERSION, RunFolder


def repair(folder: RunFolder) -> None:
    """On rank 0, before the config is compared with the run's."""
    marker = read_json(folder.marker)
    if not folder.has_work() or (is_complete(marker) and marker.get("id")):
        return
    records = (stored_record(folder.checkpoint(step)) for step in reversed(folder.saved_steps()))
    own = (one for one in records if is_complete(one) and marker.get("id") in (None, one.get("id")))
    record, source = next(own, None), "its checkpoints"
    if is_complete(marker):  # from a release without ids, or it has lost only its id
        if record and record["experiment"] == marker["experiment"]:
            folder.try_to_write(folder.marker, {**marker, "id": record.get("id")})
        return
    if not record:
        record = {"id": marker.get("id"), **_from_config(folder)}
        source = (
            "config.yaml. That does not hold the number of samples or of ranks that the run began "
            "with, so those cannot be checked"
        )
    folder.write_record(record)
    message = (
        f"{folder.shown(folder.marker)} was missing or damaged, and was rebuilt from {source}."
    )
    folder.events(0).announce("warning", max(folder.saved_steps(), default=0), message)


def _from_config(folder: RunFolder) -> dict[str, Any]:
    try:
        stored = load_config(folder.config)
    except ConfigError:
        stored = None
    if not (stored and stored.trainer):
        raise ConfigError(
            f"{folder.shown(folder.marker)} is damaged, and neither a checkpoint nor config.yaml "
            "says which experiment this is. Copy one of those files again; or set run.dir to a "
            f"new folder, and train.init_from={folder.name} to start from this run's weights."
        )
    return {"version": FORMAT_VERSION, "experiment": experiment(stored)}
