"""Which keys of a config make a run's experiment, and which of them have changed."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from robusttrain.config.loading import plain, storable
from robusttrain.config.schema import Config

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
    "eval.split",
    "checkpoint.",
    "log.",
    "guards.",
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


def changed_keys(before: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each."""
    now = experiment(config)
    # A key that only one side has was added or removed with the code, at its default.
    shared = [key for key in now if key in before or key in config.source.origins]
    return {k: (before.get(k), now[k]) for k in shared if not _same(k, before.get(k), now[k])}


def is_complete(record: dict[str, Any]) -> bool:
    """Whether this is the whole run.json of a run that has trained."""
    first = record.get("first_start")
    has_first = isinstance(first, dict) and first.keys() >= {
        "batch_size",
        "samples",
        "world_size",
        "workers",
    }
    return has_first and is_experiment(record.get("experiment"))


def is_experiment(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.keys() >= {"trainer", "run.seed", "optim.lr"}


def _same(key: str, before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict) and key.startswith("options."):
        return before.keys() == now.keys() and all(_same(key, before[k], now[k]) for k in now)
    if before == now or not (isinstance(before, str) and isinstance(now, str)):
        return before == now
    if key == "trainer":  # a script is `__main__` when it is run, and has a name when imported
        return before.rpartition(":")[2] == now.rpartition(":")[2]
    with contextlib.suppress(OSError, ValueError):
        if os.path.isdir(now) and not os.path.exists(before):
            return Path(before).name == Path(now).name  # moved data: its content is compared later
        return os.path.samefile(before, now)
    return False
