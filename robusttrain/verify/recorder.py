"""Record what a trainer does on one rank, through its public methods and torch's global hooks.

The optimizer is given a stand-in for each gradient, once that is recorded. So every trial has the
same weights at every step, to the bit, and rounding cannot grow from step to step. If the real
gradients agree at each step, so do the real runs.
"""

import contextlib
import functools
import os
import pickle
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import IterableDataset

from robusttrain.config.schema import Config
from robusttrain.data.sampling import split_evenly
from robusttrain.data.seeding import mix
from robusttrain.data.sequences import Sequences
from robusttrain.data.user_sampler import SamplerExcerpt, require_usable
from robusttrain.engine import set_labels
from robusttrain.engine.base_trainer import optimizer_of, overrides
from robusttrain.engine.losses import late_counts, terms_of
from robusttrain.engine.passes import is_filler
from robusttrain.errors import RobustTrainError, TrainingFailed
from robusttrain.launch.job import import_trainer
from robusttrain.rundir.folder import RunFolder
from robusttrain.verify import records
from robusttrain.verify.attributes import describe_attributes, outside_modules
from robusttrain.verify.excerpts import (
    Envelope,
    RecordingCollate,
    Replay,
    StreamExcerpt,
    excerpt_of,
)
from robusttrain.verify.fingerprints import fingerprint, leaves, noise
from robusttrain.verify.randomness import Levelled
from robusttrain.verify.records import BATCH_NORM, END, BatchRecord, Fingerprint, Fingerprints, Item
from robusttrain.verify.slopes import LayerOutputs
from robusttrain.verify.trial import STEPS_PER_EPOCH, Trial
from robusttrain.watch import heartbeat

_WRAPPED = (
    *("build_dataset", "build_sampler", "build_scheduler", "build_writers", "describe"),
    *("count_items", "compute_losses", "eval_batch", "summarize"),
)
_TENSORS_PER_LAYER = 4
_SAVE_SECONDS = 120.0
_LARGE_MODEL = 10**6  # parameters
_PROBED = "The probe is done."
# Imported once for all trials. Their import starts no thread and touches no device.
_SLOW_IMPORTS = ("torchvision", "timm", "transformers", "scipy")

# Not on the trainer: its attributes are scanned, saved and sent to loader workers.
_recorder: "Recorder"


def recorded_trainer(trial: Trial, config: Config) -> Any:
    """The user's trainer, with its class unchanged. The engine's calls go through a `Recorder`."""
    global _recorder
    trainer = import_trainer(config)(config)
    _recorder = Recorder(trainer, trial)
    for name in _WRAPPED:
        setattr(trainer, name, _routed(name, getattr(trainer, name)))
    if not overrides(trainer, "request_stop") and "request_stop" not in vars(trainer):
        trainer.request_stop = _ignore  # as with eval.patience: the trials need all their steps
    if getattr(trainer.collate, "__self__", None) is not trainer:  # which the engine refuses
        trainer.collate = RecordingCollate(trainer.collate, mix(trial.seed))
    return trainer


def _ignore(*arguments: Any, **keywords: Any) -> None:
    pass


def _routed(name: str, own: Any) -> Any:
    return functools.update_wrapper(functools.partial(_call, name, own), own)


def _call(name: str, own: Any, /, *arguments: Any, **keywords: Any) -> Any:
    recorder = globals().get("_recorder")
    if recorder is None or recorder.is_busy or keywords:  # one method calls another
        return own(
            *(one.batch if isinstance(one, Envelope) else one for one in arguments), **keywords
        )
    recorder.is_busy = True
    try:
        return getattr(recorder, name)(own, *arguments)
    finally:
        recorder.is_busy = False


class Recorder:
    def __init__(self, trainer: Any, trial: Trial) -> None:
        self.trainer, self.trial = trainer, trial
        self.is_busy = False
        self._sizes: dict[str, int | None] = {}  # of the datasets that the engine has asked for
        self._names: dict[nn.Module, str] = {}
        self._facts: dict[str, Any] = {}
        self._repeats: Counter[Any] = Counter()
        self._begun = self._updated = -1  # the latest step that was
        self._began_at = 0.0
        self._backward = torch.autograd.backward
        register_optimizer_step_pre_hook(self._before_update)

    def build_dataset(self, own: Any, split: str) -> Any:
        built = own(split)
        if split != "train" and set_labels.is_named(built):
            return {name: self._excerpt(one, f"{split}/{name}") for name, one in built.items()}
        return self._excerpt(built, split)

    def _excerpt(self, dataset: Any, split: str) -> Any:
        trial, trainer = self.trial, self.trainer
        is_stream = isinstance(dataset, IterableDataset)
        is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if split in self._sizes or not (is_stream or is_indexed):
            self._sizes.setdefault(split, None)
            return dataset
        self._sizes[split] = None if is_stream else len(dataset)
        self._note(f"{split}_size", self._sizes[split])
        size = STEPS_PER_EPOCH * trial.batch if split == "train" else trial.validation_size
        if split == "train" and isinstance(dataset, Sequences):
            self._note("has_sequences", True)
        if not is_stream:
            return excerpt_of(dataset, size)
        if trial.replays:
            return Replay(dataset, pickle.loads(trial.replay_file.read_bytes())[split])
        if split == "train":
            local = split_evenly(trial.batch, trainer.world_size)[trainer.rank]
            return StreamExcerpt(dataset, STEPS_PER_EPOCH * local)
        return StreamExcerpt(dataset, split_evenly(size, trainer.world_size)[trainer.rank])

    def build_sampler(self, own: Any, dataset: Any) -> Any:
        """A sampler draws from the whole set, so its epochs are cut in place of the set."""
        excerpt: Any = dataset.dataset if isinstance(dataset, Sequences) else dataset
        if (sampler := own(excerpt.dataset)) is None:
            return None
        require_usable(sampler, excerpt.dataset)
        excerpt.indices = None
        return SamplerExcerpt(sampler, STEPS_PER_EPOCH)

    def build_scheduler(self, own: Any, optimizer: Any, total_steps: int | None) -> Any:
        """A schedule may not be defined for so few steps, as with a fixed warm-up."""
        train, users = self.trainer.config.train, self.trial.config.train
        short, full = (train.epochs, train.steps), self.trial.full_steps(self._sizes["train"] or 0)
        if total_steps and full > total_steps and overrides(self.trainer, "build_scheduler"):
            total_steps, train.epochs, train.steps = full, users.epochs, users.steps
        try:
            return own(optimizer, total_steps)
        finally:
            train.epochs, train.steps = short

    def summarize(self, own: Any, totals: Any) -> Any:
        """So few samples may lack a class, which a metric then divides by."""
        try:
            return own(totals)
        except (ArithmeticError, IndexError, ValueError) as error:
            if isinstance(error, RobustTrainError):
                raise
            self._note("unscored", f"{error!r:.200}")
            return {self.trainer.config.eval.monitor or "unscored": 0.0}

    def build_writers(self, own: Any) -> list[Any]:
        return []

    def describe(self, own: Any) -> Any:
        """The last call comes as the final weights are written, with the EMA's in place."""
        if self._begun >= 0 and self.trainer.step >= (self.trainer.total_steps or 0):
            self._record_state(END)
        return own()

    def count_items(self, own: Any, batch: Any) -> Any:
        if not isinstance(batch, Envelope):
            return own(batch)
        counts, record = own(batch.batch), pickle.loads(batch.record)
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            found = {str(name): float(count) for name, count in counts.items()}
            if record.split == "train" and not self._is_taken_again_alone:
                self._write("counts", self._numbered("counts", record), found)
        return counts

    def eval_batch(self, own: Any, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Envelope):
            return own(model, batch)
        record: BatchRecord = pickle.loads(batch.record)
        with (chance := Levelled()).seeded(mix(self.trial.seed), self.trainer.device):
            result = own(model, batch.batch)
        record.is_random |= chance.is_incomplete
        record.split = set_labels.current()
        self._write("batch", (record.split, record.identity), record)
        return result

    def compute_losses(self, own: Any, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Envelope):
            return own(model, batch)
        trainer, record = self.trainer, pickle.loads(batch.record)
        if record.split != "train":
            return self.eval_batch(own, model, batch)
        if self._begun != trainer.step:
            self._begin_step()
        if is_filler.get():
            return own(model, batch.batch)
        samples, outputs, chance = len(record.samples), LayerOutputs(), Levelled()
        record.epoch = trainer.epoch
        record.inputs = {
            f"batch{path}": fingerprint(leaf, samples * (leaf.shape[:1] == (samples,)))
            for path, leaf in leaves(batch.batch)
            if isinstance(leaf, Tensor)
        }
        seed = mix(trainer.config.run.seed, self.trial.seed, trainer.step)
        with self._watching_layers(record, outputs), chance.seeded(seed, trainer.device):
            returned = own(model, batch.batch)
        record.draws |= chance.draws
        record.is_random |= chance.is_incomplete
        # Activation checkpointing draws the same numbers again in the backward pass.
        torch.autograd.backward = self._levelled_backward if chance.draws else self._backward
        terms = terms_of(returned, samples)
        for term in terms:
            record.terms[term.name] = term.value.item(), term.factor, term.per, term.is_trained
            with Levelled() if chance.draws else contextlib.nullcontext():
                found = term.is_trained and outputs.slope(term.value)
            if found:
                record.slopes[term.name] = fingerprint(found[1], samples, False, found[0])
        if not self._is_taken_again_alone:
            self._write("batch", self._numbered("train", record), record)
            if counts := {name: count.item() for name, count in late_counts(terms).items()}:
                self._write("counts", self._numbered("late", record), counts)
        if (trainer.step, trainer.rank) == (self.trial.kill_at, trainer.world_size - 1):
            self._die_once()
        return returned

    @property
    def _is_taken_again_alone(self) -> bool:
        """Then this step is cut into other batches, whose records would not replace these."""
        trial, trainer = self.trial, self.trainer
        return trial.resumes_alone and trainer.step == trial.kill_at and trainer.world_size > 1

    def _numbered(self, kind: str, record: BatchRecord) -> tuple[Any, ...]:
        """A sampler may give two micro-batches of a step the same samples."""
        self._repeats[key := (kind, self.trainer.step, record.identity)] += 1
        return *key, self._repeats[key]

    def _levelled_backward(self, *arguments: Any, **keywords: Any) -> None:
        with Levelled():
            self._backward(*arguments, **keywords)

    def _begin_step(self) -> None:
        trainer = self.trainer
        self._begun = trainer.step
        inside = {
            module: f"model.{name}".rstrip(".") for name, module in trainer.model.named_modules()
        }
        self._names = outside_modules(trainer) | inside
        self._note("device", trainer.device.type)
        if trainer.rank == 0:
            loaded = [name for name in list(sys.modules) if name.split(".")[0] in _SLOW_IMPORTS]
            self._note("modules", loaded)
            (self.trial.records / f"{trainer.step}.step").touch()
        self._note("is_large", sum(p.numel() for p in trainer.model.parameters()) >= _LARGE_MODEL)
        if not self.trial.is_probe:
            self._record_state(trainer.step)
        elif not self._facts["is_large"]:
            raise TrainingFailed(_PROBED)  # its first step would be mostly warm-up
        self._began_at = time.process_time()

    def _record_state(self, step: int) -> None:
        self._write("attributes", None, describe_attributes(self.trainer), step)
        if self.trainer.rank == 0:  # the engine compares the ranks
            found: dict[Item, Fingerprints] = {Item.WEIGHT: {}, Item.BUFFER: {}}
            for name, value in self.trainer.model.state_dict(keep_vars=True).items():
                if isinstance(value, Tensor):
                    item = Item.WEIGHT if isinstance(value, nn.Parameter) else Item.BUFFER
                    found[item][f"model.{name}"] = fingerprint(value)
            for item, prints in found.items():
                self._write("prints", item, prints, step)

    @contextlib.contextmanager
    def _watching_layers(self, record: BatchRecord, outputs: LayerOutputs) -> Iterator[None]:
        calls: dict[str, int] = defaultdict(int)
        seen: list[tuple[str, int, str, Fingerprint]] = []

        def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
            if (name := self._names.get(module)) is None or torch.compiler.is_compiling():
                return None
            if torch._C._are_functorch_transforms_active():  # as under vmap: there is no data
                return None
            calls[name] += 1
            is_leaf = next(module.children(), None) is None
            if self.trial.jitter and is_leaf and module._parameters:
                output = _jittered(output, self.trial.jitter, len(seen))
            outputs.add(name, module, output)
            kinds = type(module).__mro__
            is_norm = any(kind.__name__ == "_BatchNorm" for kind in kinds)
            label = BATCH_NORM if is_norm and module.training else type(module).__name__
            tensors = [(path, one) for path, one in leaves(output) if isinstance(one, Tensor)]
            for path, tensor in (
                [] if type(module) is nn.Sequential else tensors[:_TENSORS_PER_LAYER]
            ):
                if tensor.is_floating_point() and tensor.element_size() < 4:
                    self._note("has_16_bits", True)
                one = fingerprint(tensor, len(record.samples), exact=False, label=label)
                seen.append((name, calls[name], path, one))
            return output

        with register_module_forward_hook(hook):
            yield
        for name, call, path, one in seen:
            which = f", call {call} of {calls[name]}" if calls[name] > 1 else ""
            record.layers[name + f", output{path}" * bool(path) + which] = one

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        trainer = self.trainer
        names = {value: f"model.{name}" for name, value in trainer.model.named_parameters()}
        optimized = [value for group in optimizer.param_groups for value in group["params"]]
        if not any(value in names for value in optimized):
            owners = outside_modules(trainer).items()
            first = next(iter(optimized), None)
            found = (name for one, name in owners if any(p is first for p in one.parameters()))
            self._note("trained_aside", next(found, "a module"))
        elif not self.is_busy and self._updated != self._begun:  # an optimizer may wrap another
            self._updated = self._begun
            if self.trial.is_probe:
                self._note("step_seconds", time.process_time() - self._began_at)
                raise TrainingFailed(_PROBED)
            trained = {name: value for value, name in names.items() if value.grad is not None}
            if trainer.rank == 0:
                groups = enumerate(optimizer_of(trainer).param_groups)  # of all, if several
                rates = {
                    f"group {i}": Fingerprint.of_number(float(g["lr"] or 0)) for i, g in groups
                }
                gradients = {name: fingerprint(p.grad) for name, p in reversed(trained.items())}
                self._write("prints", Item.GRADIENT, gradients)
                self._write("prints", Item.LEARNING_RATE, rates)
            _replace_gradients(list(trained.values()), trainer.step)

    def _die_once(self) -> None:
        """In mid-step, once the checkpoint is whole: a restart from step 0 would prove nothing."""
        if not (mark := self.trial.kill_mark).exists():
            folder, deadline = RunFolder(self.trainer.run_dir), time.monotonic() + _SAVE_SECONDS
            while not folder.saved_steps() and time.monotonic() < deadline:
                heartbeat.note_progress()
                time.sleep(0.02)
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def _note(self, name: str, value: Any) -> None:
        if name not in self._facts:
            self._facts[name] = value
            self._write("fact", name, value, 0)

    def _write(self, kind: str, identity: Any, value: Any, step: int | None = None) -> None:
        file = self.trial.records / f"{self.trainer.rank}.pickle"
        records.append(file, kind, self.trainer.step if step is None else step, identity, value)


def _jittered(output: Any, size: float, number: int) -> Any:
    if not isinstance(output, Tensor) or not output.is_floating_point() or output.is_nested:
        return output
    size = max(size, torch.finfo(output.dtype).eps)
    change = noise(output.numel(), output.device, mix(number)).view(output.shape)
    return output + (output.detach() * change * size).to(output.dtype)


@torch.no_grad()
def _replace_gradients(parameters: list[Any], step: int) -> None:
    """By noise with a norm of about a tenth, which no usual learning rate makes harmful."""
    scale = 0.1 / max(sum(parameter.numel() for parameter in parameters), 1) ** 0.5
    for number, parameter in enumerate(parameters):
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
        values = parameter.grad.values() if parameter.grad.is_sparse else parameter.grad
        stand_in = noise(values.numel(), values.device, mix(step, number))
        values.copy_(stand_in.view(values.shape) * scale)
