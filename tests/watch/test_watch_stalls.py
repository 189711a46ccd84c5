"""What `robusttrain watch` says of each kind of stall, on gloo and on simulated GPUs."""

import contextlib
import json
import re

import pytest
from harness import Workspace, waits
from once import made_once
from watching import at, first_to_be_named, reports_in, row, watch, worlds

pytestmark = pytest.mark.slow
# Each scenario, and a text by which its report is known
ANYWHERE = {
    "has_more_batches": "has_more_batches",
    "scores_on_one_rank": "scores_on_one_rank",
    "leaves_a_layer_unused": "leaves_a_layer_unused",
    "sleeps": "in sleeps",
    "loads_for_ever": "loads_for_ever",
}
ON_GLOO = (
    "skips_long_ago one_of_four_strays skips_a_batch writes_on_one_rank waits_in_other_groups "
    "cleans_up_with_a_barrier polls spins is_stopped holds_the_gil has_a_stuck_worker_init "
    "joins_late lacks_a_rank strays_after_a_join"
)
ON_GPUS = "skips_a_few_steps_ago normalises_in_a_branch passes_other_shapes names_no_backend"
SCENARIOS = {
    "cpu": ANYWHERE
    | {name: name for name in ON_GLOO.split()}
    | {"leaves_a_thread": "uploader", "retries_on_a_thread": "retries_on_a_thread"},
    "cuda": ANYWHERE | {name: name for name in ON_GPUS.split()} | {"is_killed": "SIGKILL"},
}


def stalled(tmp_path_factory, device, environment=None):
    """The first report of each scenario. They share one job, and so one import of torch."""

    def found(output):
        # On a busy machine, the start itself can take longer than this short limit.
        reports = [one for one in reports_in(output) if not one.startswith("Start-up")]
        return {
            name: next((report for report in reports if text in report), None)
            for name, text in SCENARIOS[device].items()
        }

    def run(folder):
        with contextlib.closing(Workspace(folder, environment=environment)) as space:
            job = watch(space, "--explain-after=4", *worlds(device, "stalls", SCENARIOS[device]))
            job.wait_for(lambda: all(found(job.output).values()), "all reports")
            (folder / "reports.json").write_text(json.dumps(found(job.output)))
            assert job.process.poll() is None  # it ends nothing
            job.kill()
            space.take_violations()  # mismatched collectives are what these jobs are for

    folder = made_once(tmp_path_factory, f"stalls-on-{device}", run)[0]
    return json.loads((folder / "reports.json").read_text())


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    return stalled(tmp_path_factory, "cpu")


@pytest.fixture(scope="module")
def nccl(tmp_path_factory, simulator):
    return stalled(tmp_path_factory, "cuda", simulator | {"SIM_PATIENCE": "20"})


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.simulated)])
def either(request):
    return request.getfixturevalue(request.param)


def test_the_first_call_at_which_they_parted_is_found_thousands_of_steps_later(gloo):
    now, _, then = gloo["skips_long_ago"].partition("They parted")
    assert "the ranks wait in different collectives" in now
    assert "all_reduce of float32[1] (call 12,000)" in row(now, "rank 0")
    assert "barrier (call 12,000)" in row(now, "rank 1")
    assert then.startswith(" at call 15, 11,985 calls ago, where rank 1 left the order")
    assert at("LOSS") in row(then, "rank 0") and at("ACCURACY") in row(then, "rank 1")


def test_the_same_when_the_host_has_run_ahead_of_the_gpu(nccl):
    now, _, then = nccl["skips_a_few_steps_ago"].partition("They parted")
    assert "broadcast of float32[1] with root 0 (call 40)" in row(now, "rank 1")
    assert then.startswith(" at call 15, 25 calls ago")
    assert at("FIRST") in row(then, "rank 0") and at("SECOND") in row(then, "rank 1")


def test_one_rank_of_four_is_told_from_the_others(gloo):
    report = gloo["one_of_four_strays"]
    assert at("THREE WAIT") in row(report, "ranks 0,1,3")
    assert "barrier (call 7)" in row(report, "rank 2")
    assert "rank 2 left the order" in report
    usual = "loss keys", "validation or saving", "numbers of batches", "unused param", "SyncBN"
    assert all(cause in report for cause in usual)


def test_a_skipped_batch_is_traced_back_from_the_end_of_the_epoch(gloo):
    then = gloo["skips_a_batch"].partition("They parted")[2]
    assert "batch 5)" in row(then, "rank 0") and "batch 6)" in row(then, "rank 1")
    assert "The likely cause is a batch that one rank skipped" in then


def test_unequal_numbers_of_batches(either):
    report = either["has_more_batches"]
    assert re.search(
        r"DDP's all_reduce of the gradients \(call \d+, batch 5\)", row(report, "rank 0")
    )
    assert at("BACKWARD", "parts.py") in row(report, "rank 0")
    assert at("MEET", "parts.py") in row(report, "rank 1")
    assert "The likely cause is unequal numbers of batches" in report


def test_ddps_calls_are_counted_when_the_job_names_no_backend(nccl):
    assert "DDP's all_reduce of the gradients" in row(nccl["names_no_backend"], "rank 0")
    assert "The likely cause is unequal numbers of batches" in nccl["names_no_backend"]


def test_joins_sends_and_other_groups_do_not_upset_the_count(gloo):
    report = gloo["strays_after_a_join"]
    call = re.search(r"all_reduce of float32\[5] \(call (\d+)", row(report, "rank 0"))[1]
    assert f"barrier (call {call}," in row(report, "rank 1")
    assert f"They parted at call {call}." in report


def test_validation_on_one_rank(either):
    report = either["scores_on_one_rank"]
    assert "DDP's broadcast" in row(report, "rank 0") and at("SCORES") in row(report, "rank 0")
    assert "The likely cause is validation or saving on one rank" in report


def test_saving_on_one_rank(gloo):
    report = gloo["writes_on_one_rank"]
    assert at("SAVES") in row(report, "rank 0")
    assert "The likely cause is validation or saving on one rank" in report


def test_unused_parameters(either):
    report = either["leaves_a_layer_unused"]
    assert at("BACKWARD", "parts.py") in row(report, "rank 0")
    assert "The likely cause is unused parameters. Pass find_unused_parameters=True" in report


def test_sync_bn_in_a_branch(nccl):
    report = nccl["normalises_in_a_branch"]
    assert "a SyncBN layer's all_gather" in row(report, "rank 0")
    assert at("BRANCH") in row(report, "rank 0")
    assert "The likely cause is a SyncBN layer in a branch" in report


def test_the_same_collective_with_other_shapes(nccl):
    report = nccl["passes_other_shapes"]
    for rank, size in ((0, 21), (1, 12)):
        assert f"all_reduce of float32[{size}] (call 4)" in row(report, f"rank {rank}")
        assert at("SHAPES") in row(report, f"rank {rank}")


def test_ranks_that_wait_in_different_groups(gloo):
    report = gloo["waits_in_other_groups"]
    assert "different collectives" in report
    assert row(report, "rank 0") != row(report, "rank 1")


def test_an_error_behind_a_barrier_in_clean_up_comes_out(gloo):
    raised = (
        f"rank 1 raised ValueError (no such class) in cleans_up_with_a_barrier at {at('RAISES')}"
    )
    assert raised in gloo["cleans_up_with_a_barrier"]


def test_a_rank_in_its_own_code_is_at_fault_whatever_its_logger_does(either):
    report = either["sleeps"]
    assert first_to_be_named(report) == "rank 1"
    assert row(report, "rank 1") == f"stuck, in sleeps at {at('SLEEPS')}"
    assert row(report, "rank 0").startswith("waiting for rank 1 in DDP's all_reduce")
    assert "log_metrics" not in report


@pytest.mark.parametrize("name", ["polls", "spins"])
def test_a_loop_that_gets_nowhere_is_stuck(gloo, name):
    assert row(gloo[name], "rank 1").startswith(f"stuck, in {name} at stalls.py:")
    assert row(gloo[name], "rank 0").startswith("waiting for rank 1")


def test_a_stopped_rank(gloo):
    assert "SIGSTOP" in row(gloo["is_stopped"], "rank 1")
    assert "kill -CONT" in gloo["is_stopped"]


def test_a_dead_rank_whose_peer_hangs(nccl):
    assert row(nccl["is_killed"], "rank 1") == "was killed by SIGKILL (signal 9)"
    assert row(nccl["is_killed"], "rank 0").startswith("waiting for rank 1")


def test_a_stuck_worker_is_named_with_its_sample_and_file(either):
    expected = f"loading sample 7 (images/0007.jpg), in read at {at('LOADS')}"
    assert row(either["loads_for_ever"], "rank 1") == expected


def test_endless_retries_in_a_subset_on_a_prefetching_thread(gloo):
    assert re.match(r"loading sample 77\b.*in read at", row(gloo["retries_on_a_thread"], "rank 1"))


def test_a_sample_that_holds_the_gil(gloo):
    assert row(gloo["holds_the_gil"], "rank 0") == f"loading sample 5, in read at {at('HOLDS')}"


def test_a_worker_that_never_starts(gloo):
    expected = f"starting a loader worker, in initialise at {at('INITIALISES')}"
    assert row(gloo["has_a_stuck_worker_init"], "rank 1") == expected


def test_ranks_that_never_join(gloo):
    late, lacking = gloo["joins_late"], gloo["lacks_a_rank"]
    assert row(late, "rank 1") == f"stuck before joining the others, in joins_late at {at('LATE')}"
    assert row(late, "rank 0").startswith("waiting for rank 1 in init_process_group")
    assert row(lacking, "rank 2").startswith("never joined")
    assert "The job expects 3 ranks" in lacking


def test_a_job_that_does_not_exit(gloo):
    report = gloo["leaves_a_thread"]
    assert "has not exited" in report
    assert f"its thread uploader, in upload at {at('UPLOADS')}" in row(report, "rank 1")


def test_a_hang_while_nccl_connects_gets_the_setting_to_try(gpus):
    gpus.environment["SIM_INIT_HANG"] = "1"
    words = ["--kill-after=4", *worlds("cuda", "stalls", ["connects"])]
    report = reports_in(watch(gpus, *words).finish(1))[-1]
    assert "while NCCL connects" in report and "NCCL_P2P_DISABLE=1" in report
    assert at("CONNECTS") in report


def test_gpus_that_all_wait_are_found_without_the_flight_recorder(gpus):
    gpus.environment["TORCH_FR_BUFFER_SIZE"] = gpus.environment["TORCH_NCCL_TRACE_BUFFER_SIZE"] = (
        "0"
    )
    words = ["--kill-after=4", *worlds("cuda", "stalls", ["spins_like_cuda"])]
    report = reports_in(watch(gpus, *words).finish(1))[-1]
    assert "the ranks cannot reach each other" in report
    assert row(report, "ranks 0,1").startswith("waiting in DDP's all_reduce")


def test_each_machine_reports_its_own_ranks(space):
    words = ["--explain-after=4", *worlds("cpu", "stalls", ["polls"])]
    waiting, stuck = (watch(space, *words, env={"ONLY_RANK": rank}) for rank in "01")

    def report_of(job):
        return job.wait_for(lambda: [r for r in reports_in(job.output) if "in polls" in r], "it")[0]

    assert row(report_of(stuck), "rank 1") == f"stuck, in polls at {at('POLLS')}"
    assert "rank 0" not in report_of(stuck)
    assert row(report_of(waiting), "rank 0").startswith("waiting in barrier (call 2)")
    assert row(report_of(waiting), "rank 1") == "not on this machine"


HEALTHY = (
    "scans scans_on_threads downloads downloads_in_a_subprocess computes validates "
    "loads_one_long_batch debugs asks polls_for_a_scan takes_other_lines joins_uneven_inputs "
    "accumulates scans_folder_by_folder scans_before_it_joins"
)


def test_slow_and_unusual_jobs_raise_no_alarm_and_are_not_ended(space):
    job = watch(space, "--kill-after=6", *worlds("cpu", "healthy", HEALTHY.split()))
    assert not re.search("The job|Start-up|robusttrain watch|rank", job.finish())


def test_a_job_that_only_computes_gets_a_notice_and_lives(space):
    space.write("job.py", "import time\nfor _ in range(60):\n    time.sleep(0.1)\n")
    output = watch(space, "--kill-after=2", "python", "job.py", env=waits(busy=2)).finish()
    assert re.search(r"busy for \d s .* left alone.\n  process \d+  busy, in <module>", output)
