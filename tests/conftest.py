import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from warm import launching

pytest.register_assert_rewrite("harness")
ROOT = Path(__file__).resolve().parents[1]

# Tests run side by side, and start ranks of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A Gloo thread that wakes up must not take the core from the thread whose lock it then spins on.
with contextlib.suppress(AttributeError, OSError):  # only Linux has this policy
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# On import, albumentations would ask the internet for its newest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Under scripts/simulate.sh, the runs need the simulator's start-up code too.
startup = [ROOT / "tests/simulator/startup"] if "SIM_LIBRARY" in os.environ else []
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [*startup, ROOT, ROOT / "tests"]))
# `nohup` and `&` ignore these signals, and jobs would inherit that. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_addoption(pluginmanager):
    pluginmanager.import_plugin("warm.plugin")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: runs on simulated GPUs (set by the fixture)")
    config.addinivalue_line("markers", "slow: takes half a minute or more, so it starts first")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if "simulator" in item.fixturenames:
            item.add_marker("simulated")
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROBUSTTRAIN_CACHE"] = folder
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, cwd=tmp_path, timeout=300):
        with launching.warm():
            return subprocess.run(
                [sys.executable, "-m", "robusttrain", *map(str, arguments)],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=timeout,
            )

    return run


@pytest.fixture
def space(tmp_path, request):
    from harness import Workspace

    with contextlib.closing(Workspace(tmp_path, "gpu" in request.keywords)) as workspace:
        yield workspace


@pytest.fixture(scope="session")
def simulator():
    """The environment of a job on two simulated GPUs."""
    from simulator import build

    try:
        return build.environment() | {"SIM_GPUS": "2"}
    except build.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def gpus(tmp_path_factory, simulator):
    """Like `space`, on two simulated GPUs. The test fails if a job breaks stream order."""
    from harness import Workspace

    folder = tmp_path_factory.mktemp("gpus")
    with contextlib.closing(Workspace(folder, environment=simulator)) as workspace:
        yield workspace


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """An undisturbed two-rank run, started cold. Disturbed runs must equal it bit for bit."""
    from harness import shared_run

    with launching.cold():
        return shared_run(tmp_path_factory, "clean")
