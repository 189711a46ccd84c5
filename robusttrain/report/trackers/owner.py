"""Start and end the uploaders, from the process that holds the run folder. No torch."""

import contextlib
import importlib.util
import os
import pickle
import re
import subprocess
import threading
import time

from robusttrain.config.binding import refuse
from robusttrain.config.schema import Config
from robusttrain.process.fork_server import run_python
from robusttrain.report.trackers import uploader
from robusttrain.report.trackers.history import TITLES, Upload
from robusttrain.rundir import console
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.messages import name_exit
from robusttrain.watch.outcome import Ending

_PROJECT_VARIABLES = {"mlflow": "MLFLOW_EXPERIMENT_NAME", "wandb": "WANDB_PROJECT"}
_MOST_STARTS = 3
_QUIET_SECONDS = 5.0


class Trackers:
    """The trackers that a config turns on. A wrong setting is refused here, before any work."""

    def __init__(self, config: Config, command: str) -> None:
        self._projects = {tool: name for tool in TITLES if (name := _project(config, tool))}
        self._is_training = command == "fit"
        self._uploaders: list[_UploaderProcess] = []
        self._earlier_state = ""

    def start(self, folder: RunFolder) -> None:
        if self._projects and not self._is_training and folder.has_work():
            self._earlier_state = str(read_json(folder.status).get("state", "finished"))
        for tool, project in self._projects.items():
            upload = Upload(tool, project, folder.given_name, self._is_training)
            self._uploaders.append(_UploaderProcess(upload, self._earlier_state, folder))

    def end(self, ending: Ending) -> None:
        """Tell the uploaders how the run ended. Only the first call counts."""
        for process in self._uploaders:
            process.tell(ending)

    def wait(self) -> None:
        """For the last rows, and for a bounded time."""
        self.end(Ending.FAILED)
        deadline = time.monotonic() + uploader.closing_limit() + 10
        with contextlib.suppress(KeyboardInterrupt):  # they also end by themselves
            while self._uploaders:
                self._uploaders.pop().wait(deadline)


class _UploaderProcess:
    def __init__(self, upload: Upload, earlier_state: str, folder: RunFolder) -> None:
        self._title, self._events = TITLES[upload.tool], folder.events()
        self._messages: list[object] = [(upload, earlier_state, os.getpid())]
        self._lock = threading.Lock()
        self._process = self._start()
        self._thread = threading.Thread(target=self._tend, name=upload.tool, daemon=True)
        self._thread.start()

    def tell(self, ending: Ending) -> None:
        with self._lock:
            self._messages.append(ending)
            _send(self._process, ending)

    def wait(self, deadline: float) -> None:
        self._thread.join(_QUIET_SECONDS)
        if self._thread.is_alive():
            console.warn(f"Waiting for {self._title} to take the last rows. Ctrl-C skips the wait.")
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():  # it is stopped, or it would have given up by itself
            with self._lock:
                self._messages.clear()
                self._process.kill()
            self._thread.join(1)

    def _start(self) -> subprocess.Popen[bytes]:
        process = run_python(
            f"from {uploader.__name__} import main; main()",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        for message in self._messages:
            _send(process, message)
        return process

    def _tend(self) -> None:
        for starts in range(1, _MOST_STARTS + 1):
            status = self._process.wait()
            with self._lock:
                assert self._process.stdin
                self._process.stdin.close()
                if not status:
                    return
                fate = f"The uploader for {self._title} {name_exit(status)}."
                if starts == _MOST_STARTS or not self._messages:
                    self._events.announce("dropped", 0, f"{fate} {uploader.CATCH_UP}")
                    return
                self._events.announce("warning", 0, f"{fate} Starting another.")
                self._process = self._start()


def _send(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    with contextlib.suppress(OSError, ValueError):  # it has ended
        process.stdin.write(pickle.dumps(message))


def _project(config: Config, tool: str) -> str | None:
    name, key = getattr(config.log, tool), f"log.{tool}"
    if not name:
        return None
    if str(name).lower() in ("true", "yes", "on"):
        name = os.environ.get(_PROJECT_VARIABLES[tool]) or "robusttrain"
    if tool == "mlflow" and re.match(r"file:|[\w+]+://", name):
        problem = "is an address. Put that in MLFLOW_TRACKING_URI, and the experiment's name here."
        refuse(config.source, key, problem)
    if tool == "wandb" and not re.fullmatch(r"[^/\\#?%:]{1,128}", name):
        problem = (
            "must be a project's name: at most 128 characters, and none of / \\ # ? % :. Put the "
            "team in WANDB_ENTITY, and the server in WANDB_BASE_URL."
        )
        refuse(config.source, key, problem)
    spec = importlib.util.find_spec(tool)
    if not (spec and spec.origin):  # a folder of logs named `wandb` is found too, with no origin
        problem = (
            f"needs the {tool} package, which is not installed. Run "
            f"`pip install 'robusttrain[{tool}]'`, or add {key}=null to the command."
        )
        refuse(config.source, key, problem)
    return name
