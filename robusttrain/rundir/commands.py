"""Commands that a message prints for the user to copy: their own, with some settings changed."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping

import psutil

from robusttrain.config.schema import Config

_VARIABLE = "ROBUSTTRAIN_COMMAND"  # takes the command line to the ranks


def remember(config_name: str, overrides: list[str]) -> None:
    """Call it in the process that the user, or their launcher, has started."""
    os.environ[_VARIABLE] = json.dumps([_launcher() or program(), config_name, overrides])


def fit_again(config: Config, settings: Mapping[str, object]) -> str:
    """The end of a sentence: how to repeat this `fit` with `settings`."""
    start, name, overrides = json.loads(os.environ.get(_VARIABLE, "[[], null, []]"))
    if name != config.source.name:
        lines = (f"\n  config.{key} = {value!r}" for key, value in settings.items())
        return "make the trainer with these settings, and call fit():" + "".join(lines)
    kept = [text for text in overrides if text.partition("=")[0].strip() not in settings]
    changed = [as_override(key, value) for key, value in settings.items()]
    return f"run:\n  {shlex.join([*start, 'fit', name, *kept, *changed])}"


def as_override(key: str, value: object) -> str:
    """Quoted for YAML, where it would otherwise be read as something else."""
    if not isinstance(value, str):
        return f"{key}={json.dumps(value)}"
    if re.fullmatch(r"[\w./\\][\w./\\ -]*(?<! )", value) and value.lower() != "null":
        return f"{key}={value}"
    return f"{key}=" + json.dumps(value.replace("${", "\\${"), ensure_ascii=False)


def program() -> list[str]:
    script = shutil.which("robusttrain")
    is_ours = script and os.path.dirname(script) == os.path.dirname(sys.executable)
    return ["robusttrain"] if is_ours else [sys.executable, "-m", "robusttrain"]


def free_name(folder: str) -> str:
    """For a new folder beside `folder`."""
    name = os.path.normpath(folder)
    name = os.path.abspath(name) if os.path.basename(name) in (".", "..") else name
    return next(new for n in itertools.count(2) if not os.path.lexists(new := f"{name}-{n}"))


def _launcher() -> list[str]:
    """torchrun's command line, up to our own arguments."""
    own = sys.argv[1:]
    with contextlib.suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ and own:
            words = psutil.Process(os.getppid()).cmdline()
            return words[: -len(own)] if words[-len(own) :] == own else []
    return []
