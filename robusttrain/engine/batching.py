"""Choose the global batch, which is fixed at a run's first start, and the micro-batch."""

from dataclasses import asdict, dataclass

from robusttrain.data.reading import Reader
from robusttrain.data.sampling import LARGEST_SHUFFLE, BatchPlan
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir import going_on, rescue
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.remedies import Remedies, SmallerMicroBatch
from robusttrain.watch.resources import gigabytes, memory_state


@dataclass(frozen=True)
class FirstStart:
    """What a resume must keep, whatever devices it has."""

    batch_size: int
    world_size: int
    samples: int | None  # None for a stream
    workers: int


def first_start(
    trainer: BaseTrainer,
    comm: Communicator,
    folder: RunFolder,
    reader: Reader,
    workers: int,
    ranks: int,
) -> tuple[FirstStart, int]:
    """What was fixed at the run's first start, and the number of loader workers to use now.

    A new run takes `ranks` as its first, for its batch and its rate.
    """
    config = trainer.config.train
    samples = None if reader.is_stream else len(reader.dataset)
    if samples and trainer.config.data.shuffle:
        _require_memory_to_shuffle(samples, comm.rank_info.local_size)
    wanted = config.batch_size or (config.batch_size_per_device or 1) * ranks
    now = FirstStart(min(wanted, samples or wanted), ranks, samples, workers)
    if comm.rank == 0:
        rescue.require_in_place(folder)
        folder.record = folder.fix_at_first_start(asdict(now))
    folder.record = comm.broadcast_object(folder.record, "the choice of the batch size")
    first = FirstStart(**folder.record["first_start"])
    if first.samples != samples:
        raise DataError(
            f"The training set has {samples} samples, but had {first.samples} when the run in "
            f"{folder.name} began, so it cannot be resumed. Put the data back, or set run.dir to a "
            f"new folder, where train.init_from={folder.name} starts from only its weights.\n"
            + going_on.advice(trainer.config, folder.name, [], has_new_data=True)
        )
    if samples is None and first.world_size != comm.world_size:
        raise ConfigError(
            f"The run in {folder.name} reads a stream, which can be replayed only on the "
            f"{first.world_size} ranks that it began with. Set run.devices={first.world_size}."
        )
    if samples is None and max(first.workers, 1) != max(workers, 1):
        workers = first.workers
        trainer.notify(
            f"Keeping data.workers={workers}: a stream's order depends on it.", "warning"
        )
    if samples and first.batch_size == samples < wanted:
        message = f"The training set has only {samples} samples, so the batch is {samples}"
        trainer.notify(f"{message}, not {wanted}.", "warning")
    if first.batch_size < comm.world_size:
        raise ConfigError(
            f"The global batch is {first.batch_size}, too small for {comm.world_size} ranks: each "
            f"needs a sample. Raise train.batch_size, or set run.devices={first.batch_size}."
        )
    return first, workers


def _require_memory_to_shuffle(samples: int, local_ranks: int) -> None:
    needed = 4 * samples * local_ranks
    if (
        needed > 2**30
        and samples <= LARGEST_SHUFFLE
        and needed > (free := memory_state().available)
    ):
        raise DataError(
            f"Shuffling {samples:,} samples takes {gigabytes(needed)} on this machine, where "
            f"{gigabytes(free)} is free: the limit here is {free // 4 // local_ranks:,} samples. "
            "Set data.shuffle=false, or give the dataset a smaller length. Above "
            f"{LARGEST_SHUFFLE:,} samples the order is computed, and takes no memory."
        )


def plan_batches(
    trainer: BaseTrainer, comm: Communicator, remedies: Remedies, first: FirstStart, sync_bn: bool
) -> BatchPlan:
    configured = trainer.config.train.micro_batch_size
    sizes = [
        r.micro_batch_size for r in remedies.all(SmallerMicroBatch) if r.configured == configured
    ]
    micro = comm.broadcast_object(min(sizes, default=configured), "the choice of the micro-batch")
    if micro != configured:
        trainer.notify(f"Keeping train.micro_batch_size={micro}, since memory ran out.")
    plan = BatchPlan(first.batch_size, comm.world_size, micro)
    if sync_bn and not plan.has_equal_micro_batches:
        even = plan.local_sizes[0] * plan.world_size
        raise ConfigError(
            f"A batch of {plan.global_size} on {plan.world_size} ranks cannot be cut into equally "
            f"many passes of train.micro_batch_size={plan.micro_size}, which SyncBN needs. Set "
            f"train.batch_size={even}, raise train.micro_batch_size, or set train.sync_bn=false."
        )
    return plan
