"""Decide whether to restart after a fault, and word the decision."""

from dataclasses import dataclass, field

from robusttrain.doctor.nccl import BLOCKING_LAUNCHES, as_shell
from robusttrain.errors import EXIT_INTERRUPTED, EXIT_STOPPED
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.outcome import Ending, Outcome, StopReason

_MAX_REMEDIES_AT_ONE_STEP = 16
_STOP_WORDS = {
    StopReason.RELAUNCH: "to start again with other settings",
    StopReason.SIGNAL: "on a signal",
    StopReason.CONSOLE_CLOSED: "because the terminal or pipe was closed",
    StopReason.MEMORY: "because host memory ran low",
    StopReason.CTRL_C: "on Ctrl-C",
}


@dataclass(frozen=True)
class Decision:
    restart: bool
    reason: str = ""
    environment: dict[str, str] | None = None


@dataclass
class RestartPolicy:
    max_restarts: int
    fallbacks: list[dict[str, str]]  # settings to try, in order, when the first collective fails
    spent: int = 0  # since the run last saved a new step
    saved_step: int = 0
    traced_step: int | None = None  # the step that is being repeated with blocking launches
    seen: list[tuple[object, ...]] = field(default_factory=list)

    def decide(self, fault: Outcome, saved_step: int = 0) -> Decision:
        if saved_step > self.saved_step:
            self.saved_step, self.spent = saved_step, 0
        signature = (fault.ending, fault.step, fault.place)
        repeats = self.seen.count(signature)
        self.seen.append(signature)
        if fault.ending in (Ending.REFUSED, Ending.FAILED):
            return Decision(False)
        if fault.ending is Ending.ERROR and fault.while_starting:
            return Decision(False)
        if fault.ending is Ending.REMEDIED and repeats < _MAX_REMEDIES_AT_ONE_STEP:
            return Decision(True, "restarting")
        if fault.ending is Ending.PROBE:
            if not self.fallbacks:
                return Decision(False, "No fallback setting is left to try")
            settings = self.fallbacks.pop(0)
            return Decision(True, f"trying again with {as_shell(settings)}", settings)
        if fault.on_device and self.traced_step is not None:
            return Decision(False, "It happened again, so the run ends")
        if repeats and fault.ending is not Ending.KILLED:
            return Decision(False, f"It happened twice at step {fault.step}, so the run ends")
        if self.spent >= self.max_restarts:
            return Decision(False, f"run.max_restarts ({self.max_restarts}) is spent")
        self.spent += 1
        reason = f"restarting ({self.spent} of {self.max_restarts})"
        if fault.on_device and not fault.traceback:
            self.traced_step = fault.step
            reason += f" with {as_shell(BLOCKING_LAUNCHES)} until that step is passed"
        return Decision(True, reason)


def saved_words(folder: RunFolder) -> str:
    steps = folder.saved_steps()
    return f"Step {steps[-1]} is saved" if steps else "No step is saved yet"


def stopped_outcome(folder: RunFolder, reason: int, step: int) -> Outcome:
    cause = _STOP_WORDS[StopReason(reason)]
    resumes = f" {saved_words(folder)}; the same command resumes."
    message = f"Stopped {cause}." + resumes * (not folder.is_dry_run)
    status = EXIT_INTERRUPTED if reason == StopReason.CTRL_C else EXIT_STOPPED
    return Outcome(Ending.STOPPED, message, step, exit_status=status)
