"""Other tests pass if the simulator reports nothing, so show that each of its checks can fail."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import pytest
from harness import Workspace
from once import made_once

from simulator import records

QUEUE = 16


@pytest.fixture(scope="module")
def played(simulator, tmp_path_factory):
    """A workspace in which two ranks have run all of scenarios.py."""
    settings = {"SIM_QUEUE": str(QUEUE), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

    def play(folder):
        with contextlib.closing(Workspace(folder, environment=simulator | settings)) as space:
            command = [sys.executable, "-m", "simulator.scenarios"]
            first, second = (space.launch(command, {"RANK": rank}) for rank in "01")
            first.finish()
            second.finish(-signal.SIGKILL)

    return Workspace(made_once(tmp_path_factory, "scenarios", play)[0])


def outcome(played, scenario):
    return json.loads(Path(played.folder, "results-0.json").read_text())[scenario]


def result(played, scenario):
    assert not outcome(played, scenario)["reports"]
    return outcome(played, scenario)["result"]


def test_collectives_are_late_and_right(played):
    assert result(played, "reductions") == []
    late = result(played, "late_collective")
    assert not late["was_ready"]
    assert late["total"] == 12
    assert late["milliseconds"] >= 100


def test_mistakes_in_stream_order_are_reported(played):
    for scenario, words in {
        "missing_wait": "neg on the default stream reads memory that all_reduce on communicator 0",
        "two_communicators": "on communicator 1 is not ordered after the last collective on",
        "side_stream": "neg on the default stream reads memory that _to_copy on side stream",
        "side_stream_without_record": "writes memory that neg on the default stream reads",
        "early_read": "tolist on the host reads memory that _to_copy on the default stream writes",
    }.items():
        assert words in outcome(played, scenario)["reports"]
        assert "at simulator/scenarios.py:" in outcome(played, scenario)["reports"]
    for scenario in ("two_communicators_in_order", "side_stream_in_order", "read_after_query"):
        assert not outcome(played, scenario)["reports"]


def test_unequal_collectives_are_reported_and_hang(played):
    mismatch = outcome(played, "mismatch")
    assert "16 bytes on communicator 2 meets a peer's all_reduce of 20 bytes" in mismatch["reports"]
    assert mismatch["result"] is False


def test_the_host_fills_the_queue_and_an_abort_frees_it(played):
    assert result(played, "dead_peer") == [QUEUE, "nan"]
    # torch aborts each communicator on a new thread, and an NCCL group belongs to one thread.
    assert records.aborts(played.trace)[0] == [[2], [1], [0]]


def test_the_trace_gives_each_ranks_order(played):
    calls = records.collectives(played.trace)
    assert calls[0][0] == (0, "all_reduce", 3)
    assert calls[0][:-2] == calls[1][:-1]  # all but the mismatch, and the one after rank 1's death


def test_host_syncs_are_counted(played):
    expected = ["H2D", "_local_scalar_dense", "index", "stream.synchronize"]
    assert result(played, "counted_syncs") == expected


def test_torchs_sync_batch_norm_equals_batch_norm(played):
    assert result(played, "sync_batch_norm")["error"] < 1e-13
    assert result(played, "sync_batch_norm")["launches"] == 13 + 1  # one counts the batches
    assert result(played, "empty_first_row") == ["nan", "3.0"]


def test_a_nondeterministic_kernel_warns_or_raises(played):
    for message in result(played, "nondeterministic"):
        assert message.startswith("adaptive_avg_pool2d_backward_cuda does not have a deterministic")


def test_a_bad_class_fails_at_the_next_sync(played):
    at_launch, at_sync = result(played, "class_out_of_range")
    assert at_launch is None
    assert "device-side assert triggered" in at_sync


def test_with_launch_blocking_a_bad_index_fails_at_its_line(gpus):
    code = "import torch\nx = torch.ones(3, device='cuda')\nx[x.long() + 5]\nprint('went on')"
    job = gpus.launch([sys.executable, "-c", code], {"CUDA_LAUNCH_BLOCKING": "1"})
    output = job.finish(1)
    assert "line 3" in output
    assert "device-side assert triggered" in output


def test_a_violation_fails_the_test(tmp_path, simulator):
    space = Workspace(tmp_path, environment=simulator)
    Path(space.environment["SIM_VIOLATIONS"]).write_text("rank 0: a missing wait\n")
    with pytest.raises(AssertionError, match="a missing wait"):
        space.close()
