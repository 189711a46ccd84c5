"""A run in MLflow. A tag finds it again, and the store itself says which values it has."""

import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any

from robusttrain.report.trackers.history import Announce, History, RunIdentity, take_new
from robusttrain.wording import listed

_ID_TAG = "robusttrain.id"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_BATCH, _LONGEST_NAME, _LONGEST_VALUE = 1000, 200, 5000
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # then the uploader says why, and retries
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


class MlflowRun:
    def __init__(
        self, project: str, identity: RunIdentity, as_running: bool, warn: Announce
    ) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        self._warn, self._names = warn, _Names()
        run = self._find_or_create(project, identity)
        self._id, self._status = run.info.run_id, run.info.status
        self.address = f"run {self._id} of the experiment {project}, in {self._client.tracking_uri}"
        if as_running and self._status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
            self._status = "RUNNING"
        self._log_config(identity.config, run.data)
        self._known = {name: self._stored(name) for name in run.data.metrics}

    def send(self, history: History) -> None:
        points = take_new(self._renamed(history), self._known)
        now = int(time.time() * 1000)
        metrics = [self._entities.Metric(name, value, now, step) for step, name, value in points]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(self._id, metrics[start : start + _BATCH], synchronous=True)

    def finish(self, state: str) -> None:
        if self._status != _STATUSES[state]:
            self._client.set_terminated(self._id, _STATUSES[state])

    def _renamed(self, history: History) -> History:
        names = {name: self._names.allowed(name) for name in history}
        changed = (pair for pair in names.items() if pair[0] != pair[1])
        if pairs := [f"{old!r} as {new!r}" for old, new in changed if new not in self._known]:
            self._warn(f"MLflow does not allow some names, so it gets {listed(pairs, 3)}.")
        return {names[name]: values for name, values in history.items()}

    def _find_or_create(self, project: str, identity: RunIdentity) -> Any:
        client = self._client
        experiment = client.get_experiment_by_name(project)
        where = experiment.experiment_id if experiment else client.create_experiment(project)
        found = client.search_runs([where], f"tags.`{_ID_TAG}` = '{identity.id}'", max_results=1)
        tags = {_ID_TAG: identity.id, "robusttrain.run_dir": str(identity.folder)}
        return (
            found[0]
            if found
            else client.create_run(where, tags=tags, run_name=identity.folder.name)
        )

    def _log_config(self, config: dict[str, Any], stored: Any) -> None:
        """Params cannot change, so a key that has another value on a resume gets a tag."""
        names, params, tags = _Names(), [], []
        for key, value in _flat(config):
            name, text = names.allowed(key), value[:_LONGEST_VALUE]
            if name not in stored.params:
                params.append(self._entities.Param(name, text))
            elif stored.tags.get(f"now.{name}", stored.params[name]) != text:
                tags.append(self._entities.RunTag(f"now.{name}", text))
        if params or tags:
            self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def _stored(self, name: str) -> dict[int, float]:
        points = self._client.get_metric_history(self._id, name)
        return {one.step: one.value for one in sorted(points, key=lambda one: one.timestamp)}


class _Names:
    """Turns names into ones that MLflow takes. Two never become one."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def allowed(self, name: str) -> str:
        if name not in self._given:
            parts = name[:_LONGEST_NAME].split("/")
            new = "/".join(re.sub(r"[^\w.\- ]|^\.+|[. ]$|^$", "_", part) for part in parts)
            # A store of files, also behind a server, cannot hold both `val/iou` and `val/iou/cat`.
            if self._clashes(new):
                new = ".".join(new.rsplit("/", 1))
            if self._clashes(new):
                new = f"{new.replace('/', '.')}-{zlib.crc32(ascii(name).encode()):08x}"
            self._given[name] = new
        return self._given[name]

    def _clashes(self, name: str) -> bool:
        pairs = (sorted([f"{name}/", f"{taken}/"], key=len) for taken in self._given.values())
        return any(longer.startswith(shorter) for shorter, longer in pairs)


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}", text
