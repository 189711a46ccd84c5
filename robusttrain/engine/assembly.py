"""Build the parts of the training loop, and connect them."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from torch import Tensor, nn

from robusttrain.checkpoint.store import CheckpointStore, load_checkpoint
from robusttrain.checkpoint.weights import starting_weights
from robusttrain.data.loader import Loader, LoaderContext, fitting_workers
from robusttrain.data.reading import Reader
from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.engine import (
    batching,
    building,
    changes,
    continuing,
    dry_run,
    eval_sets,
    loading,
    overfitting,
    overview,
    post_step,
    samplers,
)
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.callbacks import build_callbacks
from robusttrain.engine.continued_optimizer import record_as_built
from robusttrain.engine.ending import EarlyEnd
from robusttrain.engine.evaluation import Evaluator
from robusttrain.engine.health import Health
from robusttrain.engine.hooks import Hooks
from robusttrain.engine.loop import Loop
from robusttrain.engine.loss_log import LossLog
from robusttrain.engine.optimizers import build_optimizer
from robusttrain.engine.orders import OrderContext
from robusttrain.engine.post_step import PeriodicCheckpoint, PostStepTasks, Task
from robusttrain.engine.pre_step import PreStep
from robusttrain.engine.recovery import Recovery
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Runtime
from robusttrain.engine.scheduling import build_schedule
from robusttrain.engine.state import Components, TrainingState
from robusttrain.engine.step import TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.unused_keys import announcing_unused
from robusttrain.engine.user_state import UserState
from robusttrain.engine.validation import Validation
from robusttrain.optim.ema import EMA
from robusttrain.optim.freezing import Freezer
from robusttrain.optim.precision import Precision
from robusttrain.process.fork_server import ForkServer
from robusttrain.rundir import console
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase


@dataclasses.dataclass
class Assembly:
    _trainer: BaseTrainer
    _comm: Communicator
    _runtime: Runtime
    _store: CheckpointStore
    _reporter: Reporter
    _fork_server: ForkServer
    _cleanup: contextlib.ExitStack

    def __post_init__(self) -> None:
        self._config, self._progress = self._trainer.config, self._runtime.progress
        self._folder = folder = self._store.folder
        self._events, self._remedies = folder.events(self._comm.rank), folder.remedies()

    def training(self, checkpoint: Path | None, earlier: continuing.Continuation | None) -> Loop:
        trainer, comm, config, progress = self._trainer, self._comm, self._config, self._progress
        init_from = None if checkpoint or earlier else config.train.init_from
        start = starting_weights(init_from) if init_from else None
        reader, val_readers = self._datasets()
        ranks, workers = comm.world_size, self._workers(reader)
        if earlier:
            ranks, workers = earlier.first_start(reader, workers)
        first, workers = batching.first_start(trainer, comm, self._folder, reader, workers, ranks)
        changes.announce_data(trainer, self._folder, reader, *val_readers)
        if earlier:
            earlier.choose_start(bool(val_readers))
        self._cleanup.enter_context(continuing.without_second_warmup(trainer, self._folder))

        self._runtime.model = model = building.build_model(trainer)
        building.prepare_for_training(trainer, model)
        if start:
            loading.load_weights(trainer, model, start, whole=False)
        if not checkpoint:
            building.require_equal_weights(comm, model)
        sync_bn = building.build_sync_bn(trainer, comm, model)

        is_overfit = overfitting.sets_sampler_aside(trainer, reader, self._folder)
        sampling = None if is_overfit else samplers.build_sampler(trainer, reader, self._folder)
        plan = batching.plan_batches(trainer, comm, self._remedies, first, bool(sync_bn))
        loader, events = self._loader(reader, workers), self._events
        set_total = functools.partial(setattr, self._runtime, "total_steps")
        began = continuing.start_of(self._folder)
        context = OrderContext(
            config, comm, progress, events, began, bool(sync_bn), set_total, vars(trainer)
        )
        order, plan = samplers.build_order(context, reader, sampling, plan)
        data = TrainData(config, comm, progress, events, loader, plan, order, bool(sync_bn))
        self._runtime.total_steps = data.total_steps

        precision = building.agree_on_precision(trainer, comm, model)
        with announcing_unused(trainer):
            parts, scaling = self._components(model, sync_bn, precision, first.world_size, data)
        sets = {"train_set": reader.dataset, **eval_sets.by_path(val_readers)}
        self._runtime.callbacks = build_callbacks(trainer, comm)
        saved = [part.scheduler for part in parts.scheduler.parts]
        sampler = sampling[0].sampler if sampling else None
        user = UserState(
            trainer, comm, events, model, parts.optimizer, parts.buffers, sets, saved, sampler
        )
        state = TrainingState(trainer, comm, parts, user, data, progress, self._store)
        freezer = Freezer(model, config.train.freeze)
        self.show(overview.training(trainer, data, val_readers, parts, precision, sync_bn, scaling))
        if not checkpoint:
            record_as_built(trainer, self._folder, parts)
        earlier.restore(state, parts, data) if earlier else self._restore(state, checkpoint)
        if config.train.compile:
            model.compile()

        reducer = None
        if comm.world_size > 1:
            reducer = GradientReducer(model, parts.parameters, comm, sync_bn)
        log = LossLog(trainer, comm, self._remedies, self._runtime.is_loss)
        step = TrainStep(
            trainer, comm, parts, precision, sync_bn, reducer, data, state.has_changed, log
        )
        recovery = Recovery(
            config, comm, progress, parts, reducer, step, data, self._remedies, self._events
        )
        hooks, reporter = Hooks(trainer, progress, state, freezer), self._reporter
        size = config.eval.batch_size or plan.largest_micro_batch
        evaluator = self.evaluator(val_readers, precision, size) if val_readers else None
        health = Health(trainer, progress, self._events, order.settling_steps if order else 0)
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
        early_end = EarlyEnd(comm, progress, self._remedies, events, lambda: state.running)
        self._runtime.on_stop_request = early_end.request
        return Loop(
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
            early_end,
        )

    def evaluator(self, readers: list[Reader], precision: Precision, size: int) -> Evaluator:
        trainer, loaders = self._trainer, [self._loader(one, self._workers(one)) for one in readers]
        set_input = self._runtime.set_eval_input
        most = dry_run.EVALUATION_BATCHES if self._folder.is_dry_run else None
        return Evaluator(
            trainer, self._comm, self._events, loaders, precision, size, set_input, most
        )

    def show(self, lines: dict[str, str]) -> None:
        if self._comm.rank == 0 and not self._runtime.is_quiet:
            console.say("\n".join(f"  {name:<10} {text}" for name, text in lines.items()))

    def _datasets(self) -> tuple[Reader, list[Reader]]:
        trainer, comm = self._trainer, self._comm
        reader = building.build_reader(trainer, comm, "train")
        val_readers = eval_sets.for_validation(trainer, comm)
        assert reader
        if self._config.data.overfit_samples:
            return overfitting.readers(trainer, comm, self._folder, reader, val_readers)
        eval_sets.question_random_splits(trainer, reader.dataset, val_readers)
        return reader, val_readers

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
        optimizer, scaling = build_optimizer(self._trainer, model, first_world_size)
        self._runtime.optimizer = optimizer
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
