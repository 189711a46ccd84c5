"""Python imports this at start-up. It starts the simulator when the process first uses CUDA."""

import importlib.machinery
import importlib.util
import os
import sys


def load_package():
    """Make `simulator` importable, without putting the rest of the tests on the path."""
    folder = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.util.spec_from_file_location("simulator", os.path.join(folder, "__init__.py"))
    sys.modules["simulator"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["simulator"])


def start():
    from simulator import dispatch

    dispatch.start()


class AfterTorch:
    """An import hook: a process that never imports torch must not pay for it."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch" or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_register(torch):
            execute(torch)
            torch.cuda._lazy_call(start)

        spec.loader.exec_module = execute_and_register
        return spec


if "SIM_LIBRARY" in os.environ:
    load_package()
    sys.meta_path.insert(0, AfterTorch)
