"""Run scenarios side by side, each on ranks of its own, with one import of torch for them all.

    python worlds.py cpu|cuda MODULE:FUNCTION ...

These jobs know nothing of robusttrain, and also run on Python 3.8 with torch 1.13.
"""

import importlib
import multiprocessing
import os
import sys

import parts


def run_rank(scenario, rank):
    size = getattr(scenario, "size", 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    parts.ADDRESS = "file://" + os.path.abspath("store-" + scenario.__name__)
    if not getattr(scenario, "joins_itself", False):
        parts.join()
    scenario(rank)


def run_all(target, arguments):
    """Like a shell script, it ends none of them."""
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=target, args=one) for one in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


def run_world(scenario):
    ranks = getattr(scenario, "ranks", range(getattr(scenario, "size", 2)))
    if os.environ.get("ONLY_RANK"):
        ranks = [int(os.environ["ONLY_RANK"])]
    run_all(run_rank, [(scenario, rank) for rank in ranks])


if __name__ == "__main__":
    parts.DEVICE = sys.argv[1]
    names = [name.split(":") for name in sys.argv[2:]]
    scenarios = [getattr(importlib.import_module(module), name) for module, name in names]
    uses_ddp = any("wrap" in scenario.__code__.co_names for scenario in scenarios)
    if hasattr(parts.torch, "compile") and (uses_ddp or parts.DEVICE == "cuda"):
        importlib.import_module("torch._dynamo")  # or every rank would
    run_all(run_world, [(scenario,) for scenario in scenarios])
