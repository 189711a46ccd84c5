"""A process's rank and world size, globally and on its machine."""

import os
from dataclasses import dataclass

from robusttrain.process.launchers import number_in, read_launch


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    found_locally: tuple[int, ...] = ()  # this machine's ranks, if the launcher did not name them

    @property
    def local_ranks(self) -> list[int]:
        first = self.rank - self.local_rank
        return list(self.found_locally or range(first, first + self.local_size))

    def as_environment(self) -> dict[str, str]:
        """The variables that torchrun sets, which users' code and libraries read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


def rank_info_from_environment() -> RankInfo:
    """Before the rendezvous. Only torchrun's variables tell the place on the machine for sure."""
    if not (launch := read_launch()):
        return RankInfo()
    local_rank = number_in("LOCAL_RANK" if "LOCAL_RANK" in os.environ else "SLURM_LOCALID")
    local_size = number_in("LOCAL_WORLD_SIZE") or launch.world_size
    return RankInfo(launch.rank, launch.world_size, local_rank, local_size)
