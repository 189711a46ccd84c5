"""Put the parts of a run together on one rank, for training or for evaluation."""

import contextlib
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from robusttrain.checkpoint.store import CheckpointStore, load_checkpoint
from robusttrain.checkpoint.weights import (
    Weights,
    find_weights,
    read_weights,
    starting_weights,
    weights_in_checkpoint,
)
from robusttrain.data.loader import Loader, LoaderContext
from robusttrain.data.sampling import BatchPlan
from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.sync_bn import SyncBN, batch_norm_layers
from robusttrain.engine import batching, building, overview
from robusttrain.engine.evaluation import Evaluator
from robusttrain.engine.loop import Loop
from robusttrain.engine.recovery import remembered_micro_batch
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.state import TrainingState
from robusttrain.engine.step import TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.transfer import Transfer
from robusttrain.errors import ConfigError, DataError
from robusttrain.optim import defaults
from robusttrain.optim.ema import EMA
from robusttrain.optim.freezing import Freezer
from robusttrain.optim.module_names import modules_named
from robusttrain.process.fork_server import ForkServer
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console
from robusttrain.rundir.files import append_line
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.stacks import Frame

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer


class Session:
    def __init__(
        self, trainer: "Trainer", comm: Communicator, folder: RunFolder, fork_server: ForkServer
    ) -> None:
        self.trainer = trainer
        self.comm = comm
        self.folder = folder
        self.config, self.runtime = trainer.config, trainer._runtime
        self.events = folder.events(comm.rank)
        on_gpu = comm.device.type == "cuda"
        self.loading = LoaderContext(
            fork_server, comm.control, comm.rank_info, self.events, lambda: trainer.step, on_gpu
        )
        self.store = CheckpointStore(folder, self.config.checkpoint.keep, self.events)
        self.reporter = Reporter(trainer, folder, self.events)
        self.state: TrainingState | None = None
        self.loaders: list[Loader] = []
        self.on_ready: Callable[[], None] = lambda: None
        self.places = {
            "train": _place_of(trainer.compute_losses),
            "eval": _place_of(trainer.eval_batch),
        }
        comm.control.post(f"places-{comm.rank}", self.places)

    def fit(self) -> dict[str, float]:
        checkpoint = self._newest_checkpoint()
        if self.folder.final_weights.exists() and not checkpoint:
            return self._already_finished()
        self.runtime.resuming = checkpoint is not None
        loop = self._build_loop(checkpoint)
        if loop.progress.finished and self.folder.final_weights.exists():
            return self._already_finished()
        self.reporter.open(for_training=True)
        self.on_ready()
        loop.run()
        self.reporter.close()
        if self.comm.rank == 0:
            weights = self.folder.shown(self.folder.final_weights)
            console.say(f"Finished at step {self.trainer.step}. Weights: {weights}")
        return loop.final_metrics()

    def evaluate(self) -> dict[str, float]:
        trainer, train = self.trainer, self.config.train
        weights = self._weights_to_score()
        self.runtime.resuming = weights is not None
        heartbeat.current().enter(Phase.BUILDING)
        # The model may take its shape from the training set, as in `fit`; but there may be none.
        with contextlib.suppress(NotImplementedError, DataError):
            building.seed_for(trainer, "train")
            trainer.build_dataset("train")
        loader = self._loader("val")
        if loader is None:
            raise ConfigError('There is nothing to evaluate: build_dataset("val") gave no data.')
        model = building.build_model(trainer, self.comm)
        if weights:
            building.load_weights(trainer, model, weights, whole=True)
            self.runtime.progress.step = weights.step
        else:
            trainer.notify(f"{self.folder.name} has no weights: scoring the model as it is built.")
        building.require_equal_weights(self.comm, model)
        precision = building.agree_on_precision(trainer, self.comm, model)
        share = train.batch_size_per_device or math.ceil(
            (train.batch_size or 1) / self.comm.world_size
        )
        size = self.config.eval.batch_size or min(share, train.micro_batch_size or share)
        samples = f"{overview.describe_size(loader)} for validation, {size} at a time"
        overview.show(trainer, {"samples": samples, "precision": precision.name})
        self.reporter.open(for_training=False)
        self.on_ready()
        scores = Evaluator(trainer, self.comm, loader, precision, size).evaluate(model)
        trainer.on_eval_end(dict(scores))
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        if self.comm.rank == 0:
            row = {"step": trainer.step, "eval": True, **metrics}
            append_line(self.folder.metrics, row)
            for writer in self.reporter.writers:
                writer.put(row)
            console.say("\n".join(format_metrics({name: v}) for name, v in metrics.items()))
        return metrics

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()
        self.store.finish()
        self.reporter.close()

    def _newest_checkpoint(self) -> Path | None:
        heartbeat.current().enter(Phase.BUILDING)
        found = self.store.newest_intact() if self.comm.rank == 0 else None
        name = self.comm.broadcast_object(found and found.name, "the choice of a checkpoint")
        return self.folder.checkpoints / name if name else None

    def _already_finished(self) -> dict[str, float]:
        weights = read_weights(self.folder.final_weights)
        self.runtime.progress.step = weights.step
        if self.comm.rank == 0:
            console.say(
                f"The run in {self.folder.name} has already finished, at step {weights.step}: "
                f"{format_metrics(weights.metrics)}\nTo train again, set run.dir to a new folder."
            )
        return weights.metrics

    def _weights_to_score(self) -> Weights | None:
        folder = self.folder
        if self.config.eval.weights:
            return read_weights(find_weights(self.config.eval.weights))
        if not folder.final_weights.exists() and (checkpoint := self._newest_checkpoint()):
            return weights_in_checkpoint(checkpoint)
        if folder.final_weights.exists() or folder.best_weights.exists():
            return read_weights(find_weights(folder.name))
        start = self.config.train.init_from
        return starting_weights(start) if start else None

    def _loader(self, split: str) -> Loader | None:
        dataset = building.build_dataset(self.trainer, self.comm, split)
        if dataset is None:
            return None
        self.loaders.append(building.build_loader(self.trainer, dataset, split, self.loading))
        return self.loaders[-1]

    def _build_loop(self, checkpoint: Path | None) -> Loop:
        trainer, comm, train = self.trainer, self.comm, self.config.train
        start = None if checkpoint or not train.init_from else starting_weights(train.init_from)
        training, validation = self._loader("train"), self._loader("val")
        assert training
        first = batching.settle_first_start(
            train, training, comm, self.folder, lambda text: trainer.notify(text, "warning")
        )
        model = self._trainable_model()
        if start:
            building.load_weights(trainer, model, start, whole=False)
        if not checkpoint:
            building.require_equal_weights(comm, model)
        sync_bn = self._sync_bn(model)
        feed = TrainData(training, self._plan(first, sync_bn), comm, self.config, bool(sync_bn))
        feed.dataset_may_change = trainer._overrides("on_epoch_start")
        self.runtime.total_steps = feed.total_steps
        precision = building.agree_on_precision(trainer, comm, model)
        optimizer, scaling = self._optimizer(model, first.world_size)
        decay = self.config.optim.ema_decay
        self.state = TrainingState(
            trainer,
            comm,
            self.store,
            model,
            Buffers(model, comm, set(sync_bn.layers.values()) if sync_bn else ()),
            optimizer,
            trainer.build_scheduler(optimizer, feed.total_steps),
            precision.new_scaler(),
            EMA(model, decay) if decay else None,
        )
        freezer = Freezer(model, train.freeze)
        stepper = TrainStep(self.state, precision, sync_bn, Transfer(comm.device))
        overview.show(trainer, overview.training(stepper, feed, validation, scaling))
        self._restore(self.state, checkpoint)
        if train.compile:
            model.compile()
        size = self.config.eval.batch_size or feed.plan.largest_micro_batch
        evaluator = Evaluator(trainer, comm, validation, precision, size) if validation else None
        return Loop(stepper, feed, evaluator, freezer, self.reporter)

    def _trainable_model(self) -> nn.Module:
        model = building.build_model(self.trainer, self.comm)
        if next(model.parameters(), None) is None:
            raise ConfigError("The model has no parameters, so there is nothing to train.")
        if not model.training or all(module.training for module in model.modules()):
            return model.train()
        resting = [name for name, module in model.named_modules() if not module.training]
        self.trainer.notify(
            f"build_model left {len(resting)} module(s) in eval mode, from {resting[0]} on. They "
            "stay so in training; call .train() on them there if they should not."
        )
        return model

    def _sync_bn(self, model: nn.Module) -> SyncBN | None:
        train = self.config.train
        excluded = modules_named(model, train.sync_bn_exclude, "train.sync_bn_exclude")
        is_alone = self.comm.world_size == 1
        layers = batch_norm_layers(model, train.sync_bn and not is_alone, excluded)
        # torch's own SyncBatchNorm refuses the CPU, even on one rank.
        is_needed = layers and (not is_alone or self.comm.device.type == "cpu")
        return SyncBN(layers, self.comm, self.places["train"]) if is_needed else None

    def _plan(self, first: batching.FirstStart, sync_bn: SyncBN | None) -> BatchPlan:
        configured = self.config.train.micro_batch_size
        own = remembered_micro_batch(self.events, configured)
        micro = self.comm.broadcast_object(own, "the choice of the micro-batch")
        if micro != configured:
            self.trainer.notify(f"Keeping train.micro_batch_size={micro}, since memory ran out.")
        plan = BatchPlan(first.batch_size, self.comm.world_size, micro)
        if sync_bn:
            batching.require_equal_micro_batches(plan)
        return plan

    def _optimizer(self, model: nn.Module, first_world_size: int) -> tuple[Any, str]:
        optimizer = self.trainer.build_optimizer(model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = type(optimizer).__name__
            raise ConfigError(f"build_optimizer returned {kind}. Return one torch optimizer.")
        known = set(model.parameters())
        if any(p not in known for group in optimizer.param_groups for p in group["params"]):
            raise ConfigError(
                "The optimizer has parameters that are not the model's, so they would be neither "
                "synchronised nor saved. Make their module a part of what build_model returns."
            )
        rule, factor = defaults.lr_scaling(self.config.optim, optimizer, first_world_size)
        if not self.config.train.batch_size_per_device or factor == 1:
            return optimizer, ""
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor
        return optimizer, f" (scaled by {factor:.3g}: {rule}, for {first_world_size} ranks)"

    def _restore(self, state: TrainingState, checkpoint: Path | None) -> None:
        beat = heartbeat.current()
        beat.enter(Phase.RESTORING)
        if checkpoint:
            state.restore(load_checkpoint(checkpoint))
            if self.comm.rank == 0 and not state.progress.finished:
                message = f"Resuming from step {state.progress.step}."
                self.events.record("resume", state.progress.step, message)
                console.say(message)
        else:  # what a checkpoint cannot hold is better refused now than in an hour
            self.store.snapshotter.take(
                {**state.as_dict(), "model": None, "optimizer": None, "average": None}, copy=False
            )
        beat.set_step(state.progress.step, self.runtime.total_steps)


def _place_of(method: Any) -> str:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return str(Frame(code.co_filename, code.co_firstlineno, code.co_name)) if code else ""
