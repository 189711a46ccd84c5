"""Most tests start their jobs from the warm server, so a fork must act like a new `python`."""

import json
import os
import signal
import subprocess
import sys

import pytest
from warm import launching

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the warm server needs Linux")

DESCRIBE = """
import atexit, json, os, signal, sys
atexit.register(print, "at exit", file=sys.stderr)
print(json.dumps({
    "arguments": sys.argv,
    "path": sys.path,
    "name": __name__,
    "folder": os.getcwd(),
    "environment": {k: v for k, v in os.environ.items() if k != "LC_CTYPE"},
    "input": sys.stdin.read(),
    "family": [os.getppid(), os.getpgrp(), os.getsid(0)],
    "handlers": [str(signal.getsignal(number)) for number in signal.Signals],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}))
sys.exit(7)
"""
HAS_TORCH = "import sys; print('torch' in sys.modules)"
NESTED = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HAS_TORCH!r}])"


def output_of(space, code, **options):
    return space.launch([sys.executable, "-c", code], **options).finish().strip()


@pytest.mark.parametrize(
    "start", [["-m", "describe"], ["describe.py"], ["-c", DESCRIBE]], ids=lambda words: words[0]
)
def test_a_fork_sees_what_a_new_interpreter_sees(tmp_path, start):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    seen = []
    for way in (launching.warm, launching.cold):
        with way():
            done = subprocess.run(
                [sys.executable, *start, "a word"],
                cwd=tmp_path,
                env={**os.environ, "EXTRA": "1"},
                input="typed",
                capture_output=True,
                text=True,
            )
        seen.append((done.returncode, done.stderr, json.loads(done.stdout)))
    assert seen[0] == seen[1]
    assert seen[0][:2] == (7, "at exit\n")


def test_jobs_and_their_own_launches_are_warm_unless_start_up_differs(space, request):
    expected = str(not request.config.getoption("--cold"))
    assert output_of(space, HAS_TORCH) == output_of(space, NESTED) == expected
    assert output_of(space, HAS_TORCH, env={"PYTHONHASHSEED": "123"}) == "False"


@pytest.mark.cold
def test_the_marker_gives_a_new_interpreter(space):
    assert output_of(space, HAS_TORCH) == "False"


def test_forks_do_not_share_their_random_numbers(space):
    code = "import numpy, random, torch\n"
    code += "print(random.random(), numpy.random.rand(), torch.initial_seed())"
    first, second = (output_of(space, code).split() for _ in range(2))
    assert not set(first) & set(second)


def test_a_job_is_found_by_its_tag_and_ends_on_a_signal(space):
    job = space.launch([sys.executable, "-c", "import time; time.sleep(3600)"])
    job.wait_for(job.processes, "its process")
    assert [process.pid for process in job.processes()] == [job.process.pid]
    job.process.terminate()
    job.finish(-signal.SIGTERM)
