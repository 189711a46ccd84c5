"""What is compared, and at which sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    gpus: int
    has_bf16: bool
    rounds: int
    world_sizes: list[int]
    peers: list[str]  # the frameworks that take part, beside the bare loop
    is_quick: bool

    @property
    def side(self) -> int:
        return 64 if self.is_quick else 512 if self.gpus else 128

    @property
    def batch(self) -> int:
        return 2 if self.is_quick else 8

    @property
    def file_count(self) -> int:
        """Enough that an epoch lasts several seconds."""
        return 2048 if self._is_fast else 128

    @property
    def warm_up_steps(self) -> int:
        """On a GPU, enough to meet every image size, and to drain the loader's queue."""
        return 60 if self._is_fast else 2

    @property
    def repeats(self) -> int:
        """For measurements that need a start or a restart each time."""
        return max(self.rounds // 4, 1)

    @property
    def steps_between_checkpoints(self) -> int:
        """Enough for the previous checkpoint to reach the disk."""
        return 100 if self._is_fast else 5

    @property
    def _is_fast(self) -> bool:
        return bool(self.gpus) and not self.is_quick

    def workload(self, name: str, *overrides: str) -> list[str]:
        trainer = f"trainer=scripts.benchmark.workloads:{name}"
        return ["scripts/benchmark/workload.yaml", trainer, *overrides]

    def segmenter(self, ranks: int, *overrides: str, name: str = "Segmenter") -> list[str]:
        """CPU ranks share the cores, and so the batch. Each GPU gets a whole batch, and the
        default number of loader workers."""
        batch = self.batch * ranks if self.gpus else max(self.batch, ranks)
        sizes = [f"options.side={self.side}", f"train.batch_size={batch}"]
        if self.gpus:
            sizes.append("data.workers=auto")
        return self.workload(name, *sizes, *overrides)
