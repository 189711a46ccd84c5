"""Build the parts of a run on one rank, connect them, and train or evaluate."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist
from torch import Tensor, nn

from robusttrain.checkpoint.store import CheckpointStore, load_checkpoint
from robusttrain.checkpoint.weights import read_weights, starting_weights
from robusttrain.data.loader import Loader, LoaderContext, fitting_workers
from robusttrain.data.reading import Reader
from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator, choose_device
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.doctor.gpu import require_usable_gpus
from robusttrain.engine import (
    batching,
    building,
    changes,
    kernels,
    loading,
    overview,
    post_step,
    preflight,
)
from robusttrain.engine.base_trainer import BaseTrainer, attach, overrides
from robusttrain.engine.evaluation import Evaluator
from robusttrain.engine.health import Health
from robusttrain.engine.hooks import Hooks
from robusttrain.engine.loop import Loop
from robusttrain.engine.post_step import PeriodicCheckpoint, PostStepTasks, Task
from robusttrain.engine.pre_step import PreStep
from robusttrain.engine.recovery import Recovery
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Runtime
from robusttrain.engine.scheduling import build_schedule
from robusttrain.engine.state import Components, Drifted, TrainingState
from robusttrain.engine.step import TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.unused_keys import announcing_unused
from robusttrain.engine.user_state import UserState
from robusttrain.engine.validation import Validation
from robusttrain.errors import ConfigError, DataError, PeerLost, StopRequested, TrainingFailed
from robusttrain.optim.ema import EMA
from robusttrain.optim.freezing import Freezer
from robusttrain.optim.precision import Precision
from robusttrain.process.fork_server import ForkServer
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.heartbeat import Phase


class Session:
    def __init__(
        self,
        trainer: BaseTrainer,
        comm: Communicator,
        folder: RunFolder,
        fork_server: ForkServer,
        is_restart: bool,
    ) -> None:
        self._trainer, self._config = trainer, trainer.config
        self._comm, self._folder, self._fork_server = comm, folder, fork_server
        self._events, self._remedies = folder.events(comm.rank), folder.remedies()
        self._runtime = Runtime(comm.rank_info, events=self._events, is_quiet=is_restart)
        self._progress = self._runtime.progress
        attach(trainer, self._runtime)
        self._store = CheckpointStore(folder, self._config.checkpoint.keep, self._events)
        self._reporter = Reporter(trainer, self._progress, folder, self._events)
        self._state: TrainingState | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._close_reporter)
        self._cleanup.callback(self._store.finish)

    def connect(self, store: dist.Store) -> None:
        trainer, comm = self._trainer, self._comm
        heartbeat.current().enter(Phase.JOINING)
        warn = functools.partial(trainer.notify, kind="warning")
        require_usable_gpus(warn)
        if self._config.train.deterministic:
            self._cleanup.enter_context(
                kernels.deterministic(choose_device(comm.rank_info)[0], warn)
            )
        comm.connect(store)
        self._runtime.device = comm.device
        methods = {"train": trainer.compute_losses, "eval": trainer.eval_batch}
        places = {name: stacks.place_of_function(method) for name, method in methods.items()}
        comm.control.post(f"places-{comm.rank}", places)

    def fit(self, on_ready: Callable[[], None]) -> dict[str, float]:
        self._preflight("fit")
        checkpoint = loading.newest_checkpoint(self._comm, self._store)
        has_final_weights = self._folder.final_weights.exists()
        if has_final_weights and not checkpoint:
            return self._already_finished()
        self._runtime.resuming = checkpoint is not None
        state, loop = self._build_training(checkpoint)
        if has_final_weights and self._progress.finished:
            return self._already_finished()
        self._open_reporter(for_training=True)
        on_ready()
        try:
            self._train(state, loop)
        except Drifted as error:
            file = self._folder.path / "drifted.safetensors"
            with state.evaluated_weights() as model:
                self._reporter.write_weights(file, model, self._progress.metrics)
            self._comm.barrier("the wait for rank 0's weights")
            kept = f"No checkpoint holds them. Rank 0's are in {self._folder.shown(file)}."
            raise TrainingFailed(f"{error}\n{kept}") from None
        return self._finish(state)

    def evaluate(self, on_ready: Callable[[], None]) -> dict[str, float]:
        trainer, comm, train = self._trainer, self._comm, self._config.train
        self._preflight("eval")
        weights = loading.weights_to_score(self._config, comm, self._store)
        self._runtime.resuming = weights is not None
        # The model may take its shape from the training set, as in `fit`; but there may be none.
        with contextlib.suppress(NotImplementedError, DataError):
            building.seed_for(trainer, "train")
            trainer.build_dataset("train")
        if not (reader := building.build_reader(trainer, comm, "val")):
            raise ConfigError('There is nothing to evaluate: build_dataset("val") gave no data.')
        self._runtime.model = model = building.build_model(trainer)
        if weights:
            loading.load_weights(trainer, model, weights, whole=True)
            self._progress.step = weights.step
        else:
            trainer.notify(f"{self._folder.name} has no weights: scoring the model as it is built.")
        building.require_equal_weights(comm, model)
        precision = building.agree_on_precision(trainer, comm, model)
        local = train.batch_size_per_device or math.ceil((train.batch_size or 1) / comm.world_size)
        size = self._config.eval.batch_size or min(local, train.micro_batch_size or local)
        samples = f"{overview.describe_size(reader)} for validation, {size} at a time"
        self._show({"samples": samples, "precision": precision.name})
        self._open_reporter(for_training=False)
        on_ready()
        scores = self._evaluator(reader, precision, size).evaluate(model)
        trainer.on_eval_end(dict(scores))
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        self._reporter.write_scores(metrics)
        return metrics

    def rescue(self) -> None:
        if self._state:
            self._state.rescue()

    def close(self) -> None:
        self._cleanup.close()

    def _train(self, state: TrainingState, loop: Loop) -> None:
        try:
            loop.run()
        except StopRequested:
            state.save(in_background=False)
            self._comm.barrier("the wait for the checkpoint")
            raise

    def _preflight(self, command: str) -> None:
        preflight.check(self._config, self._comm, self._folder, command)
        if self._comm.rank == 0 and not self._runtime.is_quiet:
            console.say(overview.title(self._trainer, self._folder))
        self._show({"devices": overview.devices(self._comm)})
        preflight.announce_fallbacks(self._trainer, self._comm, self._folder)

    def _build_training(self, checkpoint: Path | None) -> tuple[TrainingState, Loop]:
        trainer, comm, config, progress = self._trainer, self._comm, self._config, self._progress
        init_from = None if checkpoint else config.train.init_from
        start = starting_weights(init_from) if init_from else None
        reader, val_reader = (building.build_reader(trainer, comm, s) for s in ("train", "val"))
        assert reader
        workers = self._workers(reader)
        first, workers = batching.first_start(trainer, comm, self._folder, reader, workers)
        changes.announce_data(trainer, self._folder, reader, val_reader)

        self._runtime.model = model = building.build_model(trainer)
        building.prepare_for_training(trainer, model)
        if start:
            loading.load_weights(trainer, model, start, whole=False)
        if not checkpoint:
            building.require_equal_weights(comm, model)
        sync_bn = building.build_sync_bn(trainer, comm, model)

        plan = batching.plan_batches(trainer, comm, self._remedies, first, bool(sync_bn))
        loader, events = self._loader(reader, workers), self._events
        data = TrainData(config, comm, progress, events, loader, plan, sync_bn is not None)
        self._runtime.total_steps = data.total_steps

        precision = building.agree_on_precision(trainer, comm, model)
        with announcing_unused(trainer):
            parts, scaling = self._components(model, sync_bn, precision, first.world_size, data)
        sets = {"train_set": reader.dataset, "val_set": val_reader and val_reader.dataset}
        saved = [parts.scheduler.scheduler]
        user = UserState(trainer, comm, events, model, parts.optimizer, parts.buffers, sets, saved)
        self._state = state = TrainingState(trainer, comm, parts, user, progress, self._store)
        freezer = Freezer(model, config.train.freeze)
        self._show(overview.training(trainer, data, val_reader, parts, precision, sync_bn, scaling))
        self._restore(state, checkpoint)
        if config.train.compile:
            model.compile()

        reducer = None
        if comm.world_size > 1:
            reducer = GradientReducer(model, parts.parameters, comm, sync_bn)
        step = TrainStep(
            trainer, comm, parts, precision, sync_bn, reducer, data.peek_batch, state.has_changed
        )
        recovery = Recovery(
            config, comm, progress, parts, reducer, step, data, self._remedies, self._events
        )
        hooks, reporter = Hooks(trainer, progress, state, freezer), self._reporter
        size = config.eval.batch_size or plan.largest_micro_batch
        evaluator = self._evaluator(val_reader, precision, size) if val_reader else None
        health = Health(trainer, progress, self._events)
        validation = Validation(
            trainer,
            comm,
            progress,
            state,
            parts,
            hooks,
            reporter,
            evaluator,
            data.total_epochs,
            health,
        )
        checkpoints = PeriodicCheckpoint(config.checkpoint, state)
        pre_step = PreStep(trainer, comm, model, reducer, checkpoints.timer_has_expired)
        tasks = self._post_step_tasks(hooks, validation, checkpoints)
        return state, Loop(
            progress,
            state,
            user,
            data,
            freezer,
            hooks,
            pre_step,
            step,
            recovery,
            validation,
            tasks,
            parts.scheduler,
            health,
        )

    def _post_step_tasks(
        self, hooks: Hooks, validation: Validation, checkpoints: PeriodicCheckpoint
    ) -> PostStepTasks:
        has_step_hook = overrides(self._trainer, "on_step_end")
        in_order = [
            Task(post_step.HOOK, lambda step: has_step_hook, hooks.step_end),
            Task(post_step.EVALUATE, validation.is_due, validation.run),
            post_step.log_task(self._config.log, validation.is_due, self._reporter.write_row),
            checkpoints.task,
        ]
        return PostStepTasks(in_order, self._progress, self._reporter.show_progress)

    def _components(
        self,
        model: nn.Module,
        sync_bn: SyncBN | None,
        precision: Precision,
        first_world_size: int,
        data: TrainData,
    ) -> tuple[Components, str]:
        optimizer, scaling = building.build_optimizer(self._trainer, model, first_world_size)
        buffers = Buffers(model, self._comm, set(sync_bn.layers.values()) if sync_bn else ())
        scheduler = build_schedule(self._trainer, optimizer, data.steps_per_epoch)
        ema = EMA(model, decay) if (decay := self._config.optim.ema_decay) else None
        scaler, parameters = precision.new_scaler(), list[Tensor](model.parameters())
        return Components(model, parameters, buffers, optimizer, scheduler, scaler, ema), scaling

    def _workers(self, reader: Reader) -> int:
        if (workers := self._config.data.workers) != "auto":
            return workers
        return fitting_workers(self._comm.rank_info.local_size, self._comm.on_gpu, reader.is_stream)

    def _loader(self, reader: Reader, workers: int) -> Loader:
        comm, progress = self._comm, self._progress
        shared = self._fork_server, comm.control, comm.rank_info, self._events, self._remedies
        loader = Loader(reader, workers, LoaderContext(*shared, lambda: progress.step, comm.on_gpu))
        self._cleanup.callback(loader.close)
        return loader

    def _evaluator(self, reader: Reader, precision: Precision, size: int) -> Evaluator:
        trainer, loader = self._trainer, self._loader(reader, self._workers(reader))
        set_input = self._runtime.set_eval_input
        return Evaluator(trainer, self._comm, self._events, loader, precision, size, set_input)

    def _restore(self, state: TrainingState, checkpoint: Path | None) -> None:
        heartbeat.current().enter(Phase.RESTORING)
        if checkpoint:
            state.restore(load_checkpoint(checkpoint))
            if self._comm.rank == 0 and not self._progress.finished:
                message = f"Resuming from step {self._progress.step}."
                self._events.record("resume", self._progress.step, message)
                console.say(message)
        else:
            state.require_storable()
        heartbeat.current().set_step(self._progress.step, self._runtime.total_steps)

    def _finish(self, state: TrainingState) -> dict[str, float]:
        progress = self._progress
        state.require_finite_weights()
        progress.finished = True
        try:
            state.save(in_background=False)
        except Drifted as error:
            self._trainer.notify(f"{error}\nThe final weights are rank 0's.", "warning")
        except PeerLost:
            raise
        except TrainingFailed as error:
            self._events.announce("checkpoint_failed", progress.step, str(error))
        trained = {name: value for name, value in progress.row.items() if name.startswith("train/")}
        metrics, file = {**progress.metrics, **trained}, self._folder.final_weights
        with state.evaluated_weights() as model:
            self._reporter.write_weights(file, model, metrics)
        self._comm.barrier("the wait for the final weights")
        self._close_reporter()
        if self._comm.rank == 0:
            console.say(f"Finished at step {progress.step}. Weights: {self._folder.shown(file)}")
        return metrics

    def _already_finished(self) -> dict[str, float]:
        weights = read_weights(self._folder.final_weights)
        self._progress.step = weights.step
        if self._comm.rank == 0:
            console.say(
                f"The run in {self._folder.name} has already finished, at step {weights.step}: "
                f"{format_metrics(weights.metrics)}\nTo train again, set run.dir to a new folder."
            )
        return weights.metrics

    def _show(self, lines: dict[str, str]) -> None:
        if self._comm.rank == 0 and not self._runtime.is_quiet:
            console.say("\n".join(f"  {name:<10} {text}" for name, text in lines.items()))

    def _open_reporter(self, for_training: bool) -> None:
        self._runtime.tensorboard = self._reporter.open_tensorboard(for_training)
        self._reporter.open(for_training)
        self._runtime.is_quiet = False

    def _close_reporter(self) -> None:
        self._reporter.close()
        self._runtime.tensorboard = None
