"""The first start of a run that goes on from another, with `train.continue_from`.

It ends by saving the run's own first checkpoint, so every later start is an ordinary resume.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from typing import Any

from robusttrain.checkpoint import earlier
from robusttrain.checkpoint.weights import read_weights
from robusttrain.data.reading import Reader
from robusttrain.data.sampling import Start
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import changes, post_step
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.continued_optimizer import ContinuedOptimizer, new_start_needed
from robusttrain.engine.resuming import changes_structure
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import Components, TrainingState
from robusttrain.engine.train_data import TrainData
from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir import commands, console
from robusttrain.rundir.experiment import changed_keys
from robusttrain.rundir.files import PARTIAL_SUFFIX
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.remedies import PlannedSkip, SmallerMicroBatch, StalledSample, TermRole
from robusttrain.state import outdated
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase
from robusttrain.wording import counted, listed

_LENGTH = {"train.steps", "train.epochs"}
# Fields of `Progress` that begin anew when what they were measured on has changed.
_SCALES = ("usual_loss", "usual_gradient", "usual_variance")
_BEST = ("best", "evaluations_since_best")
_SCORES = (*_BEST, "metrics", "score_trend", "evaluated_step", "has_questioned_mode")


def start_of(folder: RunFolder) -> Start:
    return Start(**folder.record.get("continued", {}).get("start", {}))


@contextlib.contextmanager
def without_second_warmup(trainer: BaseTrainer, folder: RunFolder) -> Iterator[None]:
    """An automatic warm-up grows with the length, and would make a constant rate fall."""
    config, before = trainer.config.optim, trainer.config.optim.warmup_steps
    if folder.record.get("continued", {}).get("warmup_is_over"):
        config.warmup_steps = 0
    try:
        yield
    finally:
        config.warmup_steps = before


class Continuation:
    """On all ranks. Call the methods in the order in which they stand."""

    def __init__(
        self, trainer: BaseTrainer, comm: Communicator, folder: RunFolder, progress: Progress
    ) -> None:
        self._trainer, self._comm, self._folder, self._progress = trainer, comm, folder, progress
        self._config, self._events = trainer.config, folder.events(comm.rank)
        self._source = source = str(self._config.train.continue_from)
        heartbeat.current().enter(Phase.RESTORING)
        copy = folder.checkpoints / f".earlier{PARTIAL_SUFFIX}"  # where all machines see it
        found: Any = earlier.copy_checkpoint(source, copy, self._events) if comm.rank == 0 else None
        run, self._record = comm.broadcast_object(found, "the choice of a checkpoint")
        self._stored = earlier.load_copy(source, copy)
        comm.barrier("the wait for the earlier checkpoint")
        if comm.rank == 0:
            copy.unlink()
        heartbeat.current().enter(Phase.BUILDING)
        self._run = RunFolder(run) if run else None
        self._first: dict[str, Any] = self._record.get("first_start", {})
        before = self._record.get("experiment")
        self._changed = changed_keys(before, self._config) if before else {}
        self._changed.pop("train.continue_from", None)
        self._notes: list[str] = []
        self._edited: set[str] = set()  # "code", "train", and the validation sets
        self._keeps_scores = True
        # Not yet under its own name: the config of a start that is refused must be free to change.
        self._best = folder.path / f".{folder.best_weights.name}{PARTIAL_SUFFIX}"
        # The old run's own starting weights may still stand in the config.
        is_new = self._changed.pop("train.init_from", not before)
        if is_new and (init_from := self._config.train.init_from):
            raise ConfigError(
                f"train.init_from ({init_from}) and train.continue_from ({source}) are both set. "
                "To start from those weights with a new optimizer, set train.continue_from=null. "
                f"To go on, {commands.fit_again(self._config, {'train.init_from': None})}"
            )

    def first_start(self, reader: Reader, workers: int) -> tuple[int, int]:
        """The ranks that the batch and the rate are for, and the workers, as a resume has them."""
        ranks, before = self._comm.world_size, self._first.get("world_size")
        if reader.is_stream:
            is_same = before == ranks and self._config.data.workers == "auto"
            return ranks, self._first["workers"] if is_same else workers
        per_device = self._config.train.batch_size_per_device
        if not (before and per_device) or "train.batch_size_per_device" in self._changed:
            return ranks, workers
        if before != ranks:
            self._notes.append(
                f"The global batch stays {per_device * before} and the rate keeps its scale, as on "
                f"the first {counted(before, 'rank')}. For another batch, set train.batch_size."
            )
        return before, workers

    def choose_start(self, has_validation: bool) -> None:
        """Once the data is built: decide what of the position, and of the past, still holds."""
        folder, comm, changed = self._folder, self._comm, self._changed.keys()
        own = changes.between(self._run, folder) if self._run and comm.rank == 0 else set()
        self._edited = edited = comm.broadcast_object(own, "the comparison with the earlier run")
        old, now = self._first, folder.record["first_start"]
        progress = Progress()
        progress.load(self._stored["progress"])
        has_new_size = old.get("samples", now["samples"]) != now["samples"]
        has_new_folder = bool(changed & {"options.data", "data.overfit_samples"})
        has_new_data = has_new_size or has_new_folder or "train" in edited
        if has_new_data:
            size = f" (from {old['samples']} samples to {now['samples']})" if has_new_size else ""
            self._notes.append(f"The training data has changed{size}.")
        if "code" in edited:
            self._notes.append("The trainer's code has changed.")
        start = self._place(progress, has_new_data)

        is_only_longer = not (has_new_data or edited or changed - _LENGTH)
        has_new_loss = has_new_data or any(
            key.startswith(("options", "trainer")) for key in changed
        )
        has_new_batch = old.get("batch_size") != now["batch_size"]
        self._drop_outdated_state(has_new_data, has_new_batch)
        about_scores = {"eval.monitor", "eval.mode", "options.val_data"}
        self._keeps_scores = not (
            has_new_folder or edited - {"code", "train"} or changed & about_scores
        )
        anew = ["finished", "stopped_early", *["evaluations_since_best"] * progress.stopped_early]
        anew += [*_SCORES] * (not self._keeps_scores) + ["loss_trend"] * has_new_loss
        anew += [*_SCALES] * (has_new_loss or has_new_batch)
        anew += ["recent_skips", "recent_spikes"] * (not is_only_longer)
        anew += ["row"] * (not progress.owed)  # the old run has logged it
        has_best = comm.rank == 0 and self._keeps_scores and self._copy_best(progress)
        if not comm.broadcast_object(has_best, "the copy of the best weights"):
            anew += _BEST
            self._notes += ["The best score begins anew."] * (progress.best is not None)
        if not has_validation and post_step.EVALUATE in progress.owed:
            progress.owed.remove(post_step.EVALUATE)
        kept = dataclasses.asdict(progress)
        self._stored["progress"] = {name: kept[name] for name in kept if name not in anew}
        if comm.rank == 0:
            kinds = [StalledSample] * (not has_new_data) + [PlannedSkip] * is_only_longer
            self._copy_remedies([SmallerMicroBatch, *kinds, *[TermRole] * (not has_new_loss)])
        comm.barrier("the copy of the remedies")
        folder.record["continued"] = {
            "from": self._source,
            "id": self._record.get("id"),
            "start": dataclasses.asdict(start),
            "warmup_is_over": self._is_warmup_over(),
        }

    def restore(self, state: TrainingState, parts: Components, data: TrainData) -> None:
        heartbeat.current().enter(Phase.RESTORING)
        stored = self._stored
        self._require_same_model(parts)
        self._optimizer = ContinuedOptimizer(
            self._trainer, self._progress, parts, data, start_of(self._folder)
        )
        has_new_rate = "code" in self._edited or any(
            key.startswith(("optim.lr", "options.", "train.batch_size")) for key in self._changed
        )
        state.restore(self._optimizer.adapted(stored, self._record, has_new_rate))
        self._require_steps_left(data)
        heartbeat.current().set_step(self._progress.step, data.total_steps)

    def finish(self, state: TrainingState) -> None:
        """Once the user's state is back, which a schedule may read."""
        heartbeat.current().enter(Phase.RESTORING)
        lines = self._optimizer.apply(self._keeps_scores)
        del self._optimizer, self._stored
        if self._comm.rank == 0 and self._best.exists():
            self._best.replace(self._folder.best_weights)
        state.save(in_background=False)
        self._comm.barrier("the wait for the first checkpoint")
        if self._comm.rank == 0:
            step = self._progress.step
            changed = [f"{k}: was {a!r}, is now {b!r}" for k, (a, b) in self._changed.items()]
            title = f"Going on from step {step} of {self._source}, with its optimizer's state."
            message = "\n  ".join([title, *changed, *self._notes, *lines])
            self._events.record("continued", step, message)
            console.say(message)

    def _place(self, progress: Progress, has_new_data: bool) -> Start:
        old, now = self._first, self._folder.record["first_start"]
        has_new_order = has_new_data or bool(self._changed.keys() & {"run.seed", "data.shuffle"})
        if now["samples"] is None:  # a stream's place is found by reading it again
            old, now = ({**one, "workers": max(one.get("workers", 0), 1)} for one in (old, now))
            has_new_order = has_new_order or old != now
        if not old:
            self._notes.append("The checkpoint does not hold its config, so none is compared.")
        if has_new_order or not old:
            self._stored.pop("data", None)
            if progress.batch:
                progress.next_epoch()
            self._notes.append(f"Epoch {progress.epoch} begins here: the old order does not hold.")
            return Start(progress.step, progress.epoch)
        is_over = progress.batch == (old["samples"] or 0) // old["batch_size"]
        in_older = (old["samples"] or 0) if is_over else progress.batch * old["batch_size"]
        place = (self._stored.get("data") or {}).get("place", in_older)
        keeps_batch = old["batch_size"] == now["batch_size"]
        return Start(progress.step, progress.epoch, progress.batch, place, keeps_batch)

    def _drop_outdated_state(self, has_new_data: bool, has_new_batch: bool) -> None:
        """A shuffled list of the old indices, for one, would hide the new samples."""
        roots = ["train_set"] * has_new_data + ["sampler"] * (has_new_data or has_new_batch)
        roots += ["val_set"] * bool(self._edited - {"code", "train"})
        paths = {"optim": "self.config.optim", "options": "self.options"}  # a hook may write there
        parts = (key.partition(".") for key in self._changed)
        keys = [(paths[section], name) for section, _, name in parts if section in paths]
        if dropped := outdated.drop(self._stored.get("ranks") or [], roots, keys):
            names = listed([f"{path}.{name}" for path, name in dropped], 6)
            self._notes.append(f"Left as they are built now, and not restored: {names}.")

    def _is_warmup_over(self) -> bool:
        optim, group = self._config.optim, self._stored["optimizer"]["param_groups"][0]
        is_default = not overrides(self._trainer, "build_scheduler")
        if not (is_default and optim.schedule == "constant" and optim.warmup_steps == "auto"):
            return False
        if self._changed.keys() & _LENGTH and "optim.schedule" not in self._changed:
            self._notes.append(
                "optim.warmup_steps=auto follows the length, so one run of this length would have "
                "warmed up differently. Set it to a number for runs that must be equal."
            )
        is_at_peak = group["lr"] == group.get("initial_lr", group["lr"])
        return bool(is_at_peak) or "optim.schedule" in self._changed

    def _copy_best(self, progress: Progress) -> bool:
        """False if the old run's best weights are gone, or are from after the checkpoint."""
        with contextlib.suppress(OSError, DataError):
            if self._run and progress.best is not None:
                best = read_weights(shutil.copyfile(self._run.best_weights, self._best))
                if best.step <= progress.step and progress.best in best.metrics.values():
                    return True
        self._best.unlink(missing_ok=True)
        return False

    def _copy_remedies(self, kinds: list[Any]) -> None:
        own = self._folder.remedies()
        own.clear()  # a start that was killed may have copied them already
        for kind in kinds:
            for remedy in self._run.remedies().all(kind) if self._run else ():
                if problem := own.add(remedy):
                    raise ConfigError(f"{self._source} has a remedy to pass on. {problem}")

    def _require_same_model(self, parts: Components) -> None:
        stored, own = self._stored["model"], parts.model.state_dict()
        weights = dict(parts.model.named_parameters(remove_duplicate=False))
        misfits = [
            f"{name} (was {list(stored[name].shape)}, is now {list(own[name].shape)})"
            for name in own
            if name in weights and name in stored and stored[name].shape != own[name].shape
        ]
        misfits += [f"{name} (new)" for name in own if name in weights and name not in stored]
        modules = dict(parts.model.named_modules(remove_duplicate=False))
        gone = (name for name in stored.keys() - own if name.rpartition(".")[0] not in modules)
        misfits += [f"{name} (gone)" for name in sorted(gone)]
        if changes_structure(self._stored.get("ranks") or [{}]):  # the hooks will do so again
            misfits = []
        theirs = self._old_classes()
        ours = theirs and self._trainer.describe().get("classes")
        if ours and list(theirs or ()) != list(ours):
            misfits.insert(0, f"the classes (were {theirs}, are now {list(ours)})")
        if misfits:
            raise new_start_needed(self._config, f"another model: {listed(misfits, 4)}")

    def _old_classes(self) -> Any:
        if facts := self._stored.get("facts"):
            return facts["description"].get("classes")
        files = (self._run.final_weights, self._run.best_weights) if self._run else ()
        for file in files if self._comm.rank == 0 else ():  # an older checkpoint has no facts
            with contextlib.suppress(DataError):
                return read_weights(file).description.get("classes")
        return None

    def _require_steps_left(self, data: TrainData) -> None:
        progress, train = self._progress, self._config.train
        if data.is_finished():
            unit = "step" if train.steps else "epoch"
            done = progress.step if train.steps else progress.epoch + bool(progress.batch)
            raise ConfigError(
                f"train.{unit}s is {train.steps or train.epochs}, but {self._source} has already "
                f"trained for {counted(done, unit)}. The length is the total, counted from the "
                f"first run's start, so set train.{unit}s to more than {done}. For as many again, "
                + commands.fit_again(self._config, {f"train.{unit}s": 2 * done})
            )
