"""A process's rank and world size, globally and on its machine."""

import os
from dataclasses import dataclass

from robusttrain.errors import ConfigError


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def local_ranks(self) -> list[int]:
        first = self.rank - self.local_rank
        return list(range(first, first + self.local_size))

    def as_environment(self) -> dict[str, str]:
        """The variables that torchrun sets, which users' code and libraries read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


def torchrun_rank_info() -> RankInfo | None:
    """None unless torchrun started this process."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    return rank_info_from_environment() if all(name in os.environ for name in names) else None


def rank_info_from_environment() -> RankInfo:
    """Known before the rendezvous, with any launcher that sets torchrun's variables."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return RankInfo()
    try:
        rank, size, local_rank = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return RankInfo(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    except ValueError as error:
        raise ConfigError(f"RANK, WORLD_SIZE or LOCAL_RANK is not a number ({error}).") from None
