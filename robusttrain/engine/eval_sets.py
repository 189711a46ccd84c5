"""Build the sets that are scored: one or several for validation, or another split such as test."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from robusttrain.data.identity import dataset_facts, digest
from robusttrain.data.objects import attributes, reachable
from robusttrain.data.reading import Reader
from robusttrain.data.references import is_trainer
from robusttrain.data.sampling import Request
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import building, set_labels
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, DataError, RobustTrainError

_COMPARED_SAMPLES = 6
_DEEPEST = 8


class HookMetrics(dict[str, float]):
    """For `on_eval_end`, which may ask for `val/accuracy` while `test/accuracy` is scored."""

    def __missing__(self, name: str) -> float:
        for own in self:
            if name == f"val/{own.partition('/')[2]}":
                return self[own]
        raise KeyError(name)


def for_validation(trainer: BaseTrainer, comm: Communicator) -> list[Reader]:
    return _readers(trainer, comm, _build(trainer, "val"))


def for_scoring(trainer: BaseTrainer, comm: Communicator) -> list[Reader]:
    """The sets of `eval.split`."""
    split, known = trainer.config.eval.split, {}
    set_labels.require_name(split, "eval.split is")
    if split == "train":
        raise ConfigError(
            "eval.split is train, whose samples are augmented. To score the training data, let "
            "build_dataset return it for another name, and give that name."
        )
    # The model may take its shape from the training set, as in `fit`; but there may be none.
    try:
        with contextlib.suppress(NotImplementedError, DataError):
            known = _build(trainer, "train")
    except FileNotFoundError as error:
        trainer.notify(f'Scoring without the training set: build_dataset("train") says {error}')
    sets = _build(trainer, split) if split == "val" else _other_split(trainer, split, known)
    if not (readers := _readers(trainer, comm, sets)):
        raise ConfigError(f'There is nothing to evaluate: build_dataset("{split}") gave no data.')
    question_random_splits(trainer, known.get("train"), readers)
    return readers


def question_random_splits(trainer: BaseTrainer, train: Any, readers: Sequence[Reader]) -> None:
    """Each split is built under its own seed, so an unseeded `random_split` differs by split."""
    trained = _subset_in(train)
    for reader in readers:
        if trained is None or (own := _subset_in(reader.dataset)) is None:
            continue
        scored = np.asarray(own.indices)
        shared = int(np.isin(scored, np.asarray(trained.indices)).sum())
        # A set that lies wholly inside the training set was chosen so.
        if 0 < shared < len(scored) and _is_same(own.dataset, trained.dataset, True, reader.split):
            trainer.notify(
                f"{shared:,} of the {len(scored):,} samples of the {reader.split} set are trained "
                "on too, which flatters the score. build_dataset has another seed for each split: "
                "give random_split a generator=torch.Generator().manual_seed(0), or seed your own "
                "shuffle, and train again.",
                "warning",
            )


def _subset_in(dataset: Any) -> Subset[Any] | None:
    """The dataset, or the one that it wraps to add a transform."""
    inside = [dataset, *attributes(dataset).values()]
    return next((one for one in inside if isinstance(one, Subset)), None)


def by_path(readers: Sequence[Reader]) -> dict[str, Any]:
    """The validation sets, under the paths that checkpoints hold for their state."""
    names = {one.split.partition("/")[2]: one.dataset for one in readers}
    return {f"val_set[{name!r}]" if name else "val_set": one for name, one in names.items()}


def _build(trainer: BaseTrainer, split: str, seeded_as: str | None = None) -> dict[str, Any]:
    building.seed_for(trainer, seeded_as or split)
    return set_labels.labelled(trainer.build_dataset(split), split)


def _readers(trainer: BaseTrainer, comm: Communicator, sets: dict[str, Any]) -> list[Reader]:
    building.require_same_sets(comm, list(sets))
    found = (building.reader_of(trainer, comm, one, label) for label, one in sets.items())
    return [reader for reader in found if reader]


def _other_split(trainer: BaseTrainer, split: str, known: dict[str, Any]) -> dict[str, Any]:
    """Most `build_dataset`s answer any name with their validation or their training set."""
    is_named = split in _texts_in(trainer)
    fix = f'Add a branch for "{split}" to {type(trainer).__name__}.build_dataset'
    try:
        sets = _build(trainer, split)
    except (KeyError, ValueError, AssertionError, NotImplementedError) as error:
        if is_named or isinstance(error, RobustTrainError):
            raise
        raise ConfigError(f'build_dataset("{split}") raised {error!r}. {fix}.') from error
    own = [_own_notices(one) for one in sets.values()]
    if all(own):
        for message, kind in dict.fromkeys(notice for notices in own for notice in notices):
            trainer.notify(message, kind)
        return sets
    with contextlib.suppress(Exception):  # this machine may have only the test data
        known = _build(trainer, "val") | known
    for label, other in known.items():
        if not any(_length(one) == _length(other) for one in sets.values()):
            continue
        if not is_named:  # generated data follows the seed, which differs by split
            sets = _build(trainer, split, seeded_as=label.partition("/")[0])
        by_facts = label == "train" and not is_named
        if any(_is_same(one, other, by_facts, split) for one in sets.values()):
            problem = f'build_dataset("{split}") gives the same samples as the {label} set'
            if not is_named:
                raise ConfigError(f"{problem}, which would be scored as {split}. {fix}.")
            trainer.notify(f"{problem}, so this is not a score on unseen data.", "warning")
            break
    return _build(trainer, split)  # last, as it may set attributes; and a stream has been read


def _own_notices(dataset: Any) -> list[tuple[str, str]]:
    """Vision's datasets know which of their files the other splits have, and say so themselves."""
    inside = (attributes(value) for _, value in reachable(dataset, "", is_trainer))
    return [notice for found in inside for notice in found.get("split_notices") or ()]


def _texts_in(trainer: BaseTrainer) -> Iterator[str]:
    methods = (vars(kind).get("build_dataset") for kind in type(trainer).__mro__)
    found: list[Any] = [getattr(method, "__code__", None) for method in methods]
    for value in found:  # the list grows
        if isinstance(value, CodeType | tuple | frozenset):
            found += value.co_consts if isinstance(value, CodeType) else value
        elif isinstance(value, str):
            yield value


def _length(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(dataset)
    return None


def _is_same(one: Any, other: Any, by_facts: bool, split: str) -> bool:
    """By their files or, `by_facts`, their lists too: only one of the two may be augmented."""
    if (size := _length(one)) != _length(other):
        return False
    with contextlib.suppress(Exception), set_labels.scoring(split, one):
        readers = [Reader(each, _as_list, split, 0, 0) for each in (one, other)]
        places = list(range(_COMPARED_SAMPLES))
        if not readers[0].is_stream and size:
            places = sorted({place * (size - 1) // places[-1] for place in places})
            files = [[reader.file_of(place) for place in places] for reader in readers]
            if all(map(os.path.isfile, files[0] + files[1])) and len(set(files[0])) > 1:
                if all(map(os.path.samefile, *files)):
                    return True
            elif by_facts:
                facts = dataset_facts(one, "")
                if len(facts) > 1 and facts == dataset_facts(other, ""):  # more than the length
                    return True
        first, second = (reader.read(Request(0, [places]), {}).batches for reader in readers)
        return bool(first) and _is_equal(first, second)
    return False


def _as_list(samples: list[Any], split: str) -> list[Any]:
    return samples


def _is_equal(one: Any, other: Any, depth: int = 0) -> bool:
    if type(one) is not type(other) or depth > _DEEPEST:
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and digest(one) == digest(other)
    if isinstance(one, Mapping):
        return _is_equal(list(one.items()), list(other.items()), depth)
    if isinstance(one, list | tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_is_equal(*pair, depth + 1) for pair in pairs)
    has_no_comparison = type(one).__eq__ is object.__eq__ or dataclasses.is_dataclass(one)
    if has_no_comparison and one is not other and hasattr(one, "__dict__"):
        return _is_equal(vars(one), vars(other), depth)
    return bool(one == other)
