"""The fixed waits, in seconds. Users set the `guards.*` limits instead.

Tests shorten them for a whole job with, for example, ROBUSTTRAIN_WAITS="explain=3,probe=6".
"""

import os


class _Wait:
    def __init__(self, default: float) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: None, owner: type) -> float:
        pairs = (pair.partition("=") for pair in os.environ.get("ROBUSTTRAIN_WAITS", "").split(","))
        return next((float(value) for name, _, value in pairs if name == self.name), self.default)


class Waits:
    explain = _Wait(30.0)  # before a stall is explained
    busy = _Wait(300.0)  # before `watch` mentions a job that only computes
    unseen = _Wait(10.0)  # for a watched command to start Python
    inspect = _Wait(10.0)  # between two stack dumps of a stalled rank
    probe = _Wait(60.0)  # for the first collective, before a fallback setting is tried
    long_limit = _Wait(90.0)  # the least default limit of start-up, evaluation and saving
    first_step = _Wait(30.0)  # the least limit of a first step, which loads kernels
    repeated_step = _Wait(10.0)  # the same, if the last attempt stalled at that step
    stop = _Wait(20.0)  # for a step to end after a stop request
    interrupt = _Wait(3.0)  # for a stuck rank to react to an interrupt
    survivor = _Wait(10.0)  # for a rank to begin saving after another's fault
    silent = _Wait(4.0)  # before a machine that sends nothing counts as lost
    shared_disk = _Wait(5.0)  # for a new file to appear on another machine
    writer = _Wait(3.0)  # for a metrics writer to take its next row, at the end of a run
    tracker = _Wait(20.0)  # for MLflow or W&B to answer
    exit_handlers = _Wait(20.0)  # for the user's threads and atexit handlers
    exit = _Wait(45.0)  # for a finished rank's process to end
    orphan = _Wait(25.0)  # for ranks to save after their supervisor has died
