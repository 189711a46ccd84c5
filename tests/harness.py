"""Start real runs, and read what they leave behind."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from once import made_once
from safetensors.torch import load_file
from warm import launching

STEPS = 10
CONFIG = f"""\
trainer: subjects:Faulty
run: {{dir: run, devices: 2}}
train: {{steps: {STEPS}, batch_size: 8, precision: fp32}}
optim: {{lr: 0.01, ema_decay: 0.9}}
data: {{workers: 0}}
log: {{every_steps: 1, report: false}}
"""
PYTHON = [sys.executable, "-m", "robusttrain"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def torchrun(ranks, *flags):
    alone = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*TORCHRUN, *alone, f"--nproc-per-node={ranks}", *flags]


def faults(*specs):
    return f"options.faults={json.dumps(specs)}"


def waits(**seconds):
    """The environment that shortens some of the product's fixed waits."""
    return {"ROBUSTTRAIN_WAITS": ",".join(f"{name}={value}" for name, value in seconds.items())}


def wait_until(condition, what, timeout=180, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


class Job:
    """One command in a process group of its own, and every process that descends from it."""

    def __init__(self, folder, command, **options):
        self.folder = folder
        self.tag = secrets.token_hex(launching.TAG_LENGTH // 2)
        self.log = folder / f"output-{self.tag}.txt"
        environment = {**os.environ, launching.TAG: self.tag, **options.pop("env", {})}
        with self.log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env=environment,
                start_new_session=True,
                **streams | options,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(launching.TAG) == self.tag:
                    found.append(process)
        return found

    def wait_for(self, condition, what):
        def holds():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"ended before {what}:\n{self.output}"
            return result

        return wait_until(holds, what)

    def wait_for_text(self, text):
        self.wait_for(lambda: text in self.output, repr(text))

    def wait_at_gate(self):
        self.wait_for((self.folder / "at-gate").exists, "the gate")

    def open_gate(self):
        (self.folder / "open-gate").touch()

    def wait_until_gone(self, timeout=180):
        wait_until(lambda: not self.processes(), "every process to end", timeout, pause=0.2)

    def finish(self, status=0):
        """The output, once the job has ended with `status` and left no process behind."""
        try:
            self.process.wait(300)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it did not end:\n{self.output}") from None
        self.wait_until_gone(60)
        assert self.process.returncode == status, self.output
        return self.output

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Workspace:
    """A folder with a config, in which jobs are started."""

    def __init__(self, folder: Path, on_gpu=False, environment=None):
        self.folder = folder
        self.environment = dict(environment or {})
        self.simulator_log, self.trace = folder / "simulator.log", folder / "trace.jsonl"
        self._violations = folder / "violations.txt"
        if on_gpu or "SIM_LIBRARY" in self.environment:
            self.environment["SIM_LOG"] = str(self.simulator_log)
            self.environment["SIM_TRACE"] = str(self.trace)
            self.environment["SIM_VIOLATIONS"] = str(self._violations)
        else:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.run = folder / "run"
        self.jobs = []
        if not (folder / "config.yaml").exists():
            self.write("config.yaml", CONFIG)

    def launch(self, command, env=None, **options):
        environment = self.environment | (env or {})
        with launching.warm(os.environ | self.environment):
            self.jobs.append(Job(self.folder, command, env=environment, **options))
        return self.jobs[-1]

    def start(self, *overrides, **options):
        return self.launch([*PYTHON, "fit", "config.yaml", *overrides], **options)

    def fit(self, *overrides, status=0):
        return self.start(*overrides).finish(status)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def rows(self):
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def events(self, kind):
        file = self.run / "events.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def saved_steps(self):
        return sorted(int(file.stem[5:]) for file in self.run.glob("checkpoints/step-*.pt"))

    def weights(self):
        return load_file(self.run / "model.safetensors")

    def diagnosis(self):
        return (self.run / "diagnosis.txt").read_text()

    def assert_same_as(self, other, tolerance=0.0):
        assert_close(self.weights(), other.weights(), tolerance)
        assert [row["step"] for row in self.rows()] == [row["step"] for row in other.rows()]
        assert_close(self.rows(), other.rows(), tolerance)

    def take_violations(self):
        """What simulated GPUs have reported since the last call."""
        text = self._violations.read_text() if self._violations.exists() else ""
        self._violations.unlink(missing_ok=True)
        return text

    def close(self):
        for job in self.jobs:
            job.kill()
        violations = self.take_violations()
        assert not violations, violations


def shared_run(tmp_path_factory, name, *overrides, environment=None):
    """The workspace of a finished `fit`, which is made once for all tests. Only read it."""

    def fit(folder):
        with contextlib.closing(Workspace(folder, environment=environment)) as workspace:
            workspace.fit(*overrides)

    return Workspace(made_once(tmp_path_factory, name, fit)[0])


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def line_of(comment, file="subjects.py"):
    """`subjects.py:N`, for the line that ends with `comment`."""
    lines = (Path(__file__).parent / file).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(comment))
    return f"{file}:{number}"
