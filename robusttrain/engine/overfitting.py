"""`data.overfit_samples`: train on a few fixed samples, and score the same ones."""

import copy
import dataclasses
import random
from typing import Any

from torch.utils.data import Dataset

from robusttrain.data.quarantine import BadSampleLog
from robusttrain.data.reading import Reader
from robusttrain.data.sampling import Request
from robusttrain.data.sequences import Sequences
from robusttrain.data.wrappers import Listeners
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import samplers
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.wording import counted, listed


class HeldSamples(Dataset[Any]):
    """Each was read once, so its augmentation stays as it was drawn. They repeat to `length`."""

    def __init__(self, source: Any, held: list[tuple[str, Any]], length: int) -> None:
        self.source = source  # where scoring code finds the samples' labels
        self._cache, self._length = held, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self._cache[index % len(self._cache)][1])  # collate may write to it

    def describe_sample(self, index: int) -> str:
        return self._cache[index % len(self._cache)][0]


def readers(
    trainer: BaseTrainer, comm: Communicator, folder: RunFolder, train: Reader, val: list[Reader]
) -> tuple[Reader, list[Reader]]:
    """In place of `train` and `val`. Named sets keep their names, which eval.monitor may use."""
    config = trainer.config
    if isinstance(train.dataset, Sequences):
        raise ConfigError(
            "data.overfit_samples cannot pick frames out of Sequences. Remove it, and let "
            'build_dataset return the same few sequences for "train" and "val".'
        )
    # For datasets that are scored against their own labels, which augmentation would move.
    for part in Listeners(train.dataset, "stop_augmenting").datasets:
        part.stop_augmenting()
    held = _read(train, config.data.overfit_samples or 0, comm, folder)
    batch = config.train.batch_size or (config.train.batch_size_per_device or 1) * comm.world_size
    length = -(-len(held) // batch) * batch  # so that the batch stays, and leaves none of them out
    if folder.has_work():  # the ranks may be others than at the first start
        length = read_json(folder.marker).get("first_start", {}).get("samples") or length
    names = listed([name for name, _ in held], 4)
    trainer.notify(
        f"OVERFITTING, as data.overfit_samples asks: this run trains on "
        f"{counted(len(held), 'fixed sample')} ({names}), and scores the same ones. The score "
        "should near its top. It says nothing about other data, and nor do the weights."
        + f" They are repeated to fill batches of {batch}."
        * (length > len(held))
    )
    if (steps := (config.train.epochs or 0) * length // batch) in range(1, 100):
        trainer.notify(f"These epochs come to only {counted(steps, 'step')}. Try train.steps=300.")
    scored = HeldSamples(train.dataset, held, len(held))
    return (
        dataclasses.replace(train, dataset=HeldSamples(train.dataset, held, length)),
        [dataclasses.replace(one, dataset=scored) for one in val]
        or [dataclasses.replace(train, dataset=scored, split="val")],
    )


def sets_sampler_aside(trainer: BaseTrainer, reader: Reader, folder: RunFolder) -> bool:
    """A sampler is written for the whole set."""
    if not isinstance(reader.dataset, HeldSamples):
        return False
    whole = dataclasses.replace(reader, dataset=reader.dataset.source)
    if samplers.build_sampler(trainer, whole, folder):
        trainer.notify("build_sampler's sampler is not used with data.overfit_samples.")
    return True


def _read(
    train: Reader, count: int, comm: Communicator, folder: RunFolder
) -> list[tuple[str, Any]]:
    """Each with its name. They are drawn from the whole set, which may be sorted by class."""
    reader = dataclasses.replace(train, collate=_as_they_are)
    if reader.is_stream:  # each rank would get its own shard
        requests = [Request(0, [[place]]) for place in range(count * (comm.rank == 0))]
    else:
        places = range(len(reader.dataset))
        chosen = random.Random(0).sample(places, min(count, len(places)))
        requests = [Request(0, [[place]]) for place in sorted(chosen)]
    held, log = [], BadSampleLog(folder.events(0), "train")
    for request in requests:
        if not (fetched := reader.read(request, {})).batches:
            break
        log.report(0, fetched.bad if comm.rank == 0 else [])
        (index,) = fetched.all_indices
        held.append((reader.file_of(index) or f"number {index}", copy.deepcopy(fetched.batches[0])))
    if reader.is_stream:
        held = comm.broadcast_object(held, "the choice of the samples")
    if not held:
        raise DataError("The training stream gave no sample. Check the path that it reads.")
    return held


def _as_they_are(samples: list[Any], split: str) -> Any:
    return samples[0]
