"""The pytest side: the flag `--cold`, the marker `cold`, and warm xdist workers."""

import contextlib
from pathlib import Path

import pytest

from . import launching

# The slow first steps in importing onnx and transformers, which every worker does.
HEAD_STARTS = ("ml_dtypes", "transformers.models")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every job as a new interpreter")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its jobs are new interpreters, not warm forks")
    launching.launch_only_on_request()
    if not config.getoption("--cold"):
        launching.turn_on()


def pytest_unconfigure():
    launching.close_servers()


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session):
    """xdist starts its workers here. As forks, they and their jobs share one import of torch."""
    has_a_gpu = Path("/dev/nvidiactl").exists()  # some tests then use CUDA in the worker itself
    if has_a_gpu or not session.config.pluginmanager.has_plugin("dsession"):
        return (yield)
    with launching.warm(optional=HEAD_STARTS):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_cold = item.get_closest_marker("cold") or item.get_closest_marker("gpu")
    with launching.cold() if is_cold else contextlib.nullcontext():
        return (yield)
