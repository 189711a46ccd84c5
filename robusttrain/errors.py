"""Exception types, and the exit status that each one stands for."""

from robusttrain.wording import printable

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75
EXIT_INTERRUPTED = 130


class RobustTrainError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""

    exit_status = EXIT_FAILED

    def __str__(self) -> str:
        return printable(super().__str__())  # in a script, Python prints it itself


class ConfigError(RobustTrainError, ValueError):
    """The config, the command line, the run folder or the subclass cannot be used as it is."""

    exit_status = EXIT_BAD_INPUT


class DataError(RobustTrainError, ValueError):
    """The data, or a weights file, cannot be used as it is."""

    exit_status = EXIT_BAD_INPUT


class TrainingFailed(RobustTrainError, RuntimeError):
    """The run ended on a fault. The message is the diagnosis."""


class TrainingStopped(RobustTrainError):
    """The run was stopped on request. Starting it again resumes it."""

    def __init__(self, message: str, exit_status: int = EXIT_STOPPED) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class PeerLost(TrainingFailed):
    """A collective failed, so the cause lies with another rank or with the link to it."""


class StopRequested(Exception):
    """Raised on all ranks together, between steps."""

    def __init__(self, reason: int) -> None:
        super().__init__(reason)
        self.reason = reason


class SeparateRuns(Exception):
    """Slurm's tasks have each named another run folder, so they are not one job."""


class RestartNeeded(Exception):
    """This rank has stored a remedy, which all ranks will apply after a restart."""


class Stalled(BaseException):
    """Raised into a stuck rank. Not an `Exception`, so that a retry loop cannot swallow it."""
