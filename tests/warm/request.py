"""What a new Python process is to run, and in which surroundings."""

import os
import signal
import sys
from dataclasses import dataclass

# Python, the loader or a library reads these once, at start-up, so a fork cannot change them.
_READ_AT_START = (
    *("PYTHON", "LD_", "MALLOC_", "OMP_", "MKL_", "OPENBLAS_", "LC_", "LANG"),
    *("HOME", "HF_", "TORCH_LOGS", "TORCHDYNAMO_", "SIM_LIBRARY"),
)


@dataclass
class Request:
    words: list[str]  # after `python` and its flags: `-m NAME ...`, `-c CODE ...` or `FILE ...`
    is_unbuffered: bool
    folder: str
    environment: dict[str, str]
    descriptors: dict[int, int]  # from the number in the new process to the caller's
    process_group: int | None  # None for a new session
    ignored_signals: list[int]
    blocked_signals: list[int]


def from_popen(call):
    """The request for the arguments of `Popen._execute_child`, or None if a fork cannot do it."""
    unsupported = ("shell", "executable", "preexec_fn", "uid", "gid", "gids")
    if any(call[name] for name in unsupported) or not isinstance(call["args"], list | tuple):
        return None
    program, *words = map(os.fsdecode, call["args"])
    flags = []
    while words and words[0] in ("-u", "-B"):
        flags.append(words.pop(0))
    if program != sys.executable or not words:
        return None
    if words[0].startswith("-") and words[0] not in ("-m", "-c"):
        return None
    streams = enumerate(call[name] for name in ("p2cread", "c2pwrite", "errwrite"))
    descriptors = {number: number if given == -1 else given for number, given in streams}
    environment = os.environ if call["env"] is None else call["env"]
    return Request(
        words=words,
        is_unbuffered="-u" in flags,
        folder=os.path.abspath(call["cwd"] or "."),
        environment={name: os.fspath(value) for name, value in environment.items()},
        descriptors=descriptors | {number: number for number in call["pass_fds"]},
        process_group=None if call["start_new_session"] else os.getpgrp(),
        ignored_signals=[n for n in signal.Signals if signal.getsignal(n) is signal.SIG_IGN],
        blocked_signals=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    )


def start_up_settings(environment):
    """The part of an environment that a server and its forks must have in common."""
    settings = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    settings["PYTHONPATH"] = tuple(dict.fromkeys(settings.get("PYTHONPATH", "").split(os.pathsep)))
    return frozenset(settings.items())
