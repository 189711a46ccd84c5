"""Turn the exception that ended a rank into an outcome: what kind of fault, where, and the fix."""

import os
import traceback

from robusttrain import errors
from robusttrain.data.worker import WorkerError
from robusttrain.distributed.communicator import Communicator, is_link_error
from robusttrain.engine.device_errors import device_error
from robusttrain.rundir import console
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.control_dir import Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome, StopReason


def outcome_of_error(
    error: BaseException, comm: Communicator, step: int, is_restart: bool
) -> Outcome:
    rank, phase = comm.rank, heartbeat.current().phase
    heartbeat.current().stop_waiting()
    if isinstance(error, OSError) and console.notice_if_closed():
        comm.control.flags[Flag.STOP] = StopReason.CONSOLE_CLOSED
        return Outcome(Ending.STOPPED)
    if isinstance(error, errors.StopRequested | KeyboardInterrupt):
        return Outcome(Ending.STOPPED)
    if isinstance(error, errors.RestartNeeded):
        return Outcome(Ending.REMEDIED, str(error))
    if isinstance(error, errors.Stalled):
        return Outcome(Ending.STALL, f"Rank {rank} was stuck {stacks.place_of_error(error)}.")
    if not comm.monitor.failure and (cuda := device_error(error, comm.device)):
        return _kernel_failure(error, cuda, rank, step)
    if isinstance(error, errors.PeerLost) or is_link_error(error):
        known = str(error) if isinstance(error, errors.PeerLost) else ""
        return Outcome(
            Ending.PROBE if phase == Phase.PROBING else Ending.LINK,
            known or f"Rank {rank} lost contact with the others while {phase.words}.",
            evidence=str(error.__cause__ or error),
        )
    if isinstance(error, errors.RobustTrainError):
        ending = Ending.REFUSED if error.exit_status == errors.EXIT_BAD_INPUT else Ending.FAILED
        return Outcome(ending, str(error), exit_status=error.exit_status)
    if isinstance(error, WorkerError):
        kind, place, trace = error.summary.split(":")[0], error.place, error.trace
    else:
        kind, place = type(error).__name__, stacks.place_of_error(error)
        trace = "".join(traceback.format_exception(error))
    when = "During start-up" if phase <= Phase.RESTORING else f"At step {step}"
    message = f"{when}, rank {rank} raised {kind} {place}".rstrip() + "."
    if "more than 1 value per channel" in str(error):
        message += " BatchNorm needs two samples in a pass here: raise the (micro-)batch size."
    elif "view size is not compatible" in str(error):
        message += " With train.channels_last, use .reshape in place of .view."
    starting = phase <= Phase.RESTORING and not is_restart
    return Outcome(Ending.ERROR, message, place=place, traceback=trace, while_starting=starting)


def _kernel_failure(error: BaseException, cuda: str, rank: int, step: int) -> Outcome:
    message = f"At step {step}, a kernel failed on rank {rank}'s GPU ({cuda})"
    place = trace = ""
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        place, trace = stacks.place_of_error(error), "".join(traceback.format_exception(error))
        message = f"{message} {place}".rstrip() + "."
    else:
        message += ". CUDA says so late; with CUDA_LAUNCH_BLOCKING=1 it names the line."
    if "assert" in cuda:
        message += " The usual cause is a label or an index that is out of range."
    return Outcome(Ending.ERROR, message, place=place, traceback=trace, on_device=True)
