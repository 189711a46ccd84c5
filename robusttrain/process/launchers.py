"""Read the variables by which torchrun, Slurm or Kubernetes makes this process one of a job's."""

import os
import re
from dataclasses import dataclass

from robusttrain.errors import ConfigError

# Set by each rank. Its subprocesses inherit the launcher's variables, but are not ranks.
RANK_PID = "ROBUSTTRAIN_RANK_PID"

_DEFAULT_PORT = 29500  # as in torchrun
_SLURM_PORTS = range(20000, 29000)  # below those that the kernel hands out
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, salloc's shell and ssh logins


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    variables: tuple[str, str]  # that gave these two

    @property
    def is_torchrun(self) -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ

    @property
    def address(self) -> str:
        """Of rank 0's machine."""
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
        is_alone = os.environ.get("SLURM_STEP_NUM_NODES", os.environ.get("SLURM_NNODES")) == "1"
        default = first_host(nodes) if nodes and not is_alone else "127.0.0.1"
        return os.environ.get("MASTER_ADDR") or default

    @property
    def port(self) -> int:
        if os.environ.get("MASTER_PORT"):
            return number_in("MASTER_PORT", below=2**16)
        if "SLURM_JOB_ID" not in os.environ:
            return _DEFAULT_PORT
        position = 97 * number_in("SLURM_JOB_ID") + number_in("SLURM_STEP_ID")
        return _SLURM_PORTS[position % len(_SLURM_PORTS)]

    def __str__(self) -> str:
        names = [name for name in (*self.variables, "LOCAL_RANK") if name in os.environ]
        words = [f"{name}={os.environ[name]}" for name in names]
        for name, value in (("MASTER_ADDR", self.address), ("MASTER_PORT", self.port)):
            words.append(f"{name}={value}" + " (by default)" * (not os.environ.get(name)))
        return " ".join(words)


def read_launch() -> Launch | None:
    """None if the variables name no rank. RANK and WORLD_SIZE come before Slurm's."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        rank, size = "RANK", "WORLD_SIZE"
    elif _is_task_of_srun() and os.environ.get("WORLD_SIZE") != "1":
        rank = "SLURM_PROCID"
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    else:
        return None
    if os.environ[rank] == "-1":  # many scripts' way to say "not distributed"
        return None
    world_size = number_in(size) or 1
    return Launch(number_in(rank, below=world_size), world_size, (rank, size))


def external_launch() -> Launch | None:
    """None if this process is to start the ranks itself, as the only task of a job does."""
    if os.environ.get(RANK_PID, str(os.getpid())) != str(os.getpid()):
        return None
    launch = read_launch()
    has_torchrun_variables = "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ
    return launch if launch and (launch.world_size > 1 or has_torchrun_variables) else None


def unused_nodes_notice() -> str:
    """For a process that starts its own ranks."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes == "1" or RANK_PID in os.environ or _is_task_of_srun():
        return ""
    return (
        f"Slurm gave this job {nodes} nodes, but it trains on this one alone. To use them all, "
        "start the command with srun, with one task for each GPU."
    )


def number_in(name: str, below: int | None = None) -> int:
    """0 if the variable is not set."""
    text = os.environ.get(name) or "0"
    if not text.strip().isdecimal() or (below is not None and int(text) >= below):
        wanted = "a number" if below is None else f"a number from 0 to {below - 1}"
        raise ConfigError(f"The variable {name} is '{text}', but must be {wanted}.")
    return int(text)


def first_host(nodes: str) -> str:
    """Of a list in Slurm's notation, such as `rack[2-3]-gpu[07,09],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def _is_task_of_srun() -> bool:
    """The scripts and shells of sbatch, salloc and `srun --pty` also have a count of tasks."""
    if "SLURM_PROCID" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return False
    if "SLURM_STEP_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ:
        return number_in("SLURM_STEP_ID") < _FIRST_SPECIAL_STEP
    # A container may get only some of the variables.
    has_a_master = "MASTER_ADDR" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH"
    return has_a_master or number_in("SLURM_PROCID") > 0
