"""Checks before anything is built: the device, the links, the run folder and the config."""

import dataclasses
import threading

import torch

from robusttrain.config.schema import Config
from robusttrain.distributed import consistency
from robusttrain.distributed.communicator import Communicator
from robusttrain.doctor.gpu import kernel_problem
from robusttrain.doctor.quick import host_findings, version_notice
from robusttrain.engine import changes, run_record
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.process.fork_server import CAN_FORK
from robusttrain.rundir import going_on, ownership, rescue
from robusttrain.rundir.experiment import experiment
from robusttrain.rundir.folder import RunFolder, config_text
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

# These may change between starts, but must be equal on all ranks.
_MUST_MATCH = ("train.micro_batch_size", "eval.", "checkpoint.every_steps", "log.every_steps")


def check(config: Config, comm: Communicator, folder: RunFolder, command: str) -> None:
    heartbeat.current().enter(Phase.PROBING)
    if comm.on_gpu and (problem := kernel_problem(comm.device.index)):
        raise TrainingFailed(f"Rank {comm.rank} cannot use its GPU. {problem}")
    consistency.probe_links(comm)
    heartbeat.current().enter(Phase.BUILDING)
    claim = comm.broadcast_object(folder.current_claim, "the claim on the run folder")
    if claim and not folder.current_claim:  # another launcher's rank
        ownership.hold(dataclasses.replace(claim, path=str(folder.path)))
    folder.config_text = config_text(config)
    if comm.rank == 0:
        rescue.require_in_place(folder)
        if command == "fit" and not folder.final_weights.exists():
            folder.require_space()
    consistency.require_shared_folder(comm, folder)
    _require_one_config(config, comm)
    if comm.rank == 0:
        run_record.repair(folder)
        if command == "fit":
            going_on.require_another_folder(config)
        if command == "fit" or not folder.has_work():
            folder.adopt(config)
        elif not config.eval.weights:
            folder.check_same_experiment(config, ("trainer", "options."), for_training=False)
    comm.barrier("the check of the run folder")


def announce_fallbacks(trainer: BaseTrainer, comm: Communicator, folder: RunFolder) -> None:
    devices, ranks = trainer.config.run.devices, comm.world_size
    notices = []
    if comm.on_gpu and ranks > 1 and comm.backend != "nccl":
        notices.append("There are more ranks than GPUs, or no NCCL: they share over gloo, slowly.")
    if devices not in ("auto", ranks):
        notices.append(f"run.devices={devices} is ignored: the launcher started {ranks} ranks.")
    if not CAN_FORK:
        notices.append("This is not Linux: stack dumps, fast restarts and cgroup limits are off.")
    if threading.current_thread() is not threading.main_thread():
        notices.append("This is not the main thread, so a signal cannot trigger a checkpoint.")
    for notice in notices:
        trainer.notify(notice, "fallback")
    if newer := version_notice():
        trainer.notify(newer)
    if comm.rank_info.local_rank == 0:
        for finding in host_findings(folder.path, comm.rank_info.local_size):
            trainer.notify(finding, "warning", every_rank=True)
    if not trainer.config.eval.weights:
        changes.announce_code(trainer, folder)


def _require_one_config(config: Config, comm: Communicator) -> None:
    facts = {"torch": torch.__version__.split("+")[0], **experiment(config, _MUST_MATCH)}
    facts.pop("trainer")
    if found := consistency.differences(comm, facts, "the comparison of the configs"):
        raise ConfigError(
            f"The ranks do not have the same config:{found}\nGive every machine the same file "
            "and the same overrides."
        )
