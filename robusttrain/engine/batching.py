"""Settle the global batch: once, at a run's first start."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from robusttrain.config.schema import TrainConfig
from robusttrain.data.loader import Loader
from robusttrain.data.sampling import BatchPlan
from robusttrain.distributed.communicator import Communicator
from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.folder import RunFolder


@dataclass(frozen=True)
class FirstStart:
    """What a resume must keep, whatever devices it has."""

    batch_size: int
    world_size: int
    samples: int | None  # None for a stream
    workers: int


def settle_first_start(
    config: TrainConfig,
    loader: Loader,
    comm: Communicator,
    folder: RunFolder,
    warn: Callable[[str], None],
) -> FirstStart:
    samples = None if loader.reader.is_stream else len(loader.reader.dataset)
    wanted = config.batch_size or (config.batch_size_per_device or 1) * comm.world_size
    now = FirstStart(min(wanted, samples or wanted), comm.world_size, samples, loader.workers)
    stored = folder.fix_at_first_start(asdict(now)) if comm.rank == 0 else {}
    first = FirstStart(**comm.broadcast_object(stored, "the choice of the batch size"))
    if first.samples != samples:
        raise DataError(
            f"The training set has {samples} samples, but had {first.samples} when the run in "
            f"{folder.name} began, so it cannot be resumed. Put the data back, or set run.dir to a "
            f"new folder and train.init_from={folder.name}."
        )
    if samples is None and first.world_size != comm.world_size:
        raise ConfigError(
            f"The run in {folder.name} reads a stream, which can be replayed only on the "
            f"{first.world_size} ranks that it began with. Set run.devices={first.world_size}."
        )
    if samples is None and max(first.workers, 1) != max(loader.workers, 1):
        warn(f"Keeping data.workers={first.workers}: a stream's order depends on it.")
        loader.workers = first.workers
    if samples and first.batch_size == samples < wanted:
        warn(
            f"The training set has only {samples} samples, so the batch is {samples}, not {wanted}."
        )
    if first.batch_size < comm.world_size:
        raise ConfigError(
            f"The global batch is {first.batch_size}, too small for {comm.world_size} ranks: each needs "
            f"a sample. Raise train.batch_size, or set run.devices={first.batch_size}."
        )
    return first


def require_equal_micro_batches(plan: BatchPlan) -> None:
    if not plan.has_equal_micro_batches:
        even = plan.local_sizes[0] * plan.world_size
        raise ConfigError(
            f"A batch of {plan.global_size} on {plan.world_size} ranks cannot be cut into equally "
            f"many passes of train.micro_batch_size={plan.micro_size}, which SyncBN needs. Set "
            f"train.batch_size={even}, raise train.micro_batch_size, or set train.sync_bn=false."
        )
