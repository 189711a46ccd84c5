"""A run on one rank, from joining the others to the final weights: train, or evaluate."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch.distributed as dist

from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.checkpoint.weights import read_weights
from robusttrain.distributed.communicator import Communicator, choose_device
from robusttrain.doctor.gpu import require_usable_gpus
from robusttrain.engine import (
    building,
    dry_run,
    eval_sets,
    kernels,
    loading,
    overview,
    preflight,
    stored_options,
)
from robusttrain.engine.assembly import Assembly
from robusttrain.engine.base_trainer import BaseTrainer, attach, call_hook
from robusttrain.engine.callbacks import build_callbacks
from robusttrain.engine.continuing import Continuation, start_of
from robusttrain.engine.loop import Loop
from robusttrain.engine.loss_log import stored_roles
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Runtime
from robusttrain.engine.state import Drifted, TrainingState
from robusttrain.errors import PeerLost, StopRequested, TrainingFailed
from robusttrain.process.fork_server import ForkServer
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console, going_on, reading_rules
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
        self._comm, self._folder = comm, folder
        self._events = folder.events(comm.rank)
        self._runtime = Runtime(comm.rank_info, events=self._events, is_quiet=is_restart)
        self._progress = self._runtime.progress
        attach(trainer, self._runtime)
        self._store = CheckpointStore(folder, self._config.checkpoint.keep, self._events)
        self._reporter = Reporter(trainer, self._progress, folder, self._events)
        self._state: TrainingState | None = None
        self._cleanup = contextlib.ExitStack()
        reading_rules.follow(self._config)
        self._cleanup.callback(reading_rules.follow, None)
        self._cleanup.callback(self._close_reporter)
        self._cleanup.callback(self._store.finish)
        self._assembly = Assembly(
            trainer, comm, self._runtime, self._store, self._reporter, fork_server, self._cleanup
        )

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
        earlier = None
        if self._config.train.continue_from and not checkpoint:
            earlier = Continuation(self._trainer, self._comm, self._folder, self._progress)
        self._runtime.resuming = bool(checkpoint or earlier)
        loop = self._assembly.training(checkpoint, earlier)
        state = loop.state
        if has_final_weights and self._progress.finished:
            return self._already_finished()
        first_step = start_of(self._folder).step
        if self._folder.is_dry_run:
            loop = dry_run.shortened(loop, first_step)
        self._store.describe_model(loading.model_facts(self._trainer))
        self._open_reporter(for_training=True)
        on_ready()
        try:
            self._train(loop, earlier)
        except Drifted as error:
            file = self._folder.path / "drifted.safetensors"
            with state.evaluated_weights() as model:
                self._reporter.write_weights(file, model, self._progress.metrics)
            self._comm.barrier("the wait for rank 0's weights")
            kept = f"No checkpoint holds them. Rank 0's are in {self._folder.shown(file)}."
            raise TrainingFailed(f"{error}\n{kept * (not self._folder.is_dry_run)}") from None
        metrics = self._finish(state, loop.hooks.train_end)
        if self._comm.rank == 0 and self._folder.is_dry_run:
            console.say(dry_run.summary(loop, first_step, self._comm.world_size))
        elif self._comm.rank == 0:
            weights = self._folder.shown(self._folder.final_weights)
            console.say(f"Finished at step {self._progress.step}. Weights: {weights}")
        return metrics

    def evaluate(self, on_ready: Callable[[], None]) -> dict[str, float]:
        trainer, comm, train = self._trainer, self._comm, self._config.train
        self._preflight("eval")
        weights = loading.weights_to_score(self._config, comm, self._store)
        self._runtime.resuming = weights is not None
        if weights and (self._config.eval.weights or not self._folder.has_work()):
            self._cleanup.enter_context(stored_options.applied(trainer, self._runtime, weights))
        readers = eval_sets.for_scoring(trainer, comm)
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
        samples = f"{overview.describe_sets(readers)}, {size} at a time"
        self._assembly.show({"samples": samples, "precision": precision.name})
        self._runtime.callbacks = build_callbacks(trainer, comm)
        self._runtime.is_loss = stored_roles(self._folder.remedies())
        self._open_reporter(for_training=False)
        on_ready()
        heartbeat.current().enter(Phase.REPORTING)
        call_hook(trainer, "on_eval_start")
        scores = self._assembly.evaluator(readers, precision, size).evaluate(model)
        call_hook(trainer, "on_eval_end", eval_sets.HookMetrics(scores))
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        self._reporter.write_scores(metrics)
        return metrics

    def rescue(self) -> None:
        if self._state:
            self._state.rescue()

    def close(self) -> None:
        self._cleanup.close()

    def _train(self, loop: Loop, earlier: Continuation | None) -> None:
        def after_resume() -> None:
            if earlier:
                earlier.finish(loop.state)
            self._state = loop.state  # a rescue before now would save the earlier run's rates

        try:
            loop.run(after_resume)
        except StopRequested:
            loop.state.save(in_background=False)
            self._comm.barrier("the wait for the checkpoint")
            raise

    def _preflight(self, command: str) -> None:
        preflight.check(self._config, self._comm, self._folder, command)
        if self._comm.rank == 0 and not self._runtime.is_quiet:
            console.say(overview.title(self._trainer, self._folder))
        self._assembly.show({"devices": overview.devices(self._comm)})
        preflight.announce_fallbacks(self._trainer, self._comm, self._folder)

    def _finish(self, state: TrainingState, train_end: Callable[[], None]) -> dict[str, float]:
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
            if self._folder.is_dry_run:
                raise
            self._events.announce("checkpoint_failed", progress.step, str(error))
        trained = {name: value for name, value in progress.row.items() if name.startswith("train/")}
        metrics, file = {**progress.metrics, **trained}, self._folder.final_weights
        with state.evaluated_weights() as model:
            train_end()
            self._reporter.write_weights(file, model, metrics)
        self._comm.barrier("the wait for the final weights")
        self._close_reporter()
        return metrics

    def _already_finished(self) -> dict[str, float]:
        folder = self._folder
        weights = read_weights(folder.final_weights)
        self._progress.step = weights.step
        if self._comm.rank == 0:
            advice = going_on.advice(self._config, folder.name, [])
            console.say(
                f"The run in {self._folder.name} has already finished, at step {weights.step}: "
                f"{format_metrics(weights.metrics)}\nTo train again, set run.dir to a new folder."
                + f"\n{advice}"
                * bool(folder.saved_steps())
            )
        return weights.metrics

    def _open_reporter(self, for_training: bool) -> None:
        self._runtime.tensorboard = self._reporter.open_tensorboard(for_training)
        self._reporter.open(for_training)
        self._runtime.is_quiet = False

    def _close_reporter(self) -> None:
        self._reporter.close()
        self._runtime.tensorboard = None
