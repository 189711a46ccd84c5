"""After a crash, `robusttrain watch` names the rank that failed first, as the last thing."""

import sys

import pytest
from watching import JOB_PYTHON, JOBS, at, reports_in, row, watch, worlds


def crash(space, name, *flags, module="crashes"):
    output = watch(space, *flags, *worlds("cpu", module, [name])).finish(1)
    return output.replace(f"{JOBS}/", "").rstrip()


def test_the_rank_that_raised_and_not_the_one_that_exited_first(space):
    *_, traceback, line = crash(space, "raises_and_cleans_up").splitlines()
    assert traceback == "ValueError: no such class"
    assert line == (
        "The first to fail was rank 1: it raised ValueError (no such class) in "
        f"raises_and_cleans_up at {at('RAISES', 'crashes.py')}."
    )


def test_a_killed_rank(space):
    line = crash(space, "is_killed").splitlines()[-1]
    assert line.startswith("The first to fail was rank 1: it was killed by SIGKILL")
    assert "lack of memory" in line


def test_a_rank_that_ran_out_of_batches_and_left(space):
    ending = crash(space, "exits_early").partition("The job failed because rank 1 never came.")[2]
    assert row(ending, "rank 1").startswith("exited after DDP's all_reduce of the gradients")
    assert row(ending, "rank 0").startswith("was only waiting")
    assert "The likely cause is unequal numbers of batches" in ending


def test_a_worker_that_crashes_is_named_with_its_sample(space):
    line = crash(space, "crashes_in_a_worker").splitlines()[-1]
    assert "was rank 1" in line and line.endswith("Its loader worker died while loading sample 5.")


def test_a_timeout_is_blamed_on_the_stall_and_not_on_the_rank_that_waited(space):
    output = crash(space, "times_out", "--explain-after=2")
    ending = output.partition("The job has failed, because of this stall:\n")[2]
    assert row(ending, "rank 1") == f"stuck, in times_out at {at('BLOCKS', 'crashes.py')}"


def test_a_mismatch_that_the_backend_lets_pass_is_told_at_the_end(space):
    output = watch(space, *worlds("cpu", "crashes", ["sums_other_types"])).finish()
    assert "results may be wrong" in output
    assert "float32[3]" in row(output, "rank 0") and "int32[3]" in row(output, "rank 1")


def test_under_mp_spawn(space):
    line = watch(space, JOB_PYTHON, JOBS / "spawned.py").finish(1).splitlines()[-1]
    assert line.startswith("The first to fail was rank 1: it raised KeyError ('boxes') in main")
    assert at("RAISES", "spawned.py") in line


def test_ranks_that_a_shell_script_starts_and_that_fail_before_they_join(space):
    space.write("job.py", "import os, time\ntime.sleep(2 - int(os.environ['RANK']) * 2)\n1 / 0\n")
    script = f"for rank in 0 1; do RANK=$rank {sys.executable} job.py & done; wait; exit 9"
    line = watch(space, "sh", "-c", script).finish(9).splitlines()[-1]
    assert line.startswith("The first to fail was rank 1: it raised ZeroDivisionError")


def test_a_scripts_own_error_counts_and_not_a_failure_that_it_has_lived_with(space):
    space.write("helper.py", "import torch\nraise KeyError")
    space.write("job.py", "import os, sys\nos.system(f'{sys.executable} helper.py')\n1 / 0\n")
    line = watch(space, sys.executable, "job.py").finish(1).splitlines()[-1]
    assert "it raised ZeroDivisionError" in line


def test_ranks_that_leave_through_os_exit_have_not_failed(space):
    space.write("job.py", "import os\nos._exit(int(os.environ['RANK']))")
    script = f"for rank in 0 3; do RANK=$rank {sys.executable} job.py; done"
    line = watch(space, "sh", "-c", script).finish(3).splitlines()[-1]
    assert line.startswith("The first to fail was rank 3: it exited by itself with status 3")


def assert_points_at_the_logging(report):
    for rank, keys in ((0, 21), (1, 12)):
        text = row(report, f"rank {rank}")
        assert f"all_reduce of float32[{keys}]" in text
        assert f"in mean_over_ranks at {at('LOGS', 'detr_logging.py')}" in text
    assert "The likely cause is loss keys that differ between ranks" in report


@pytest.mark.slow
def test_rt_detr_without_boxes_on_one_rank_hangs_in_its_logging(gpus):
    words = ["--kill-after=10", *worlds("cuda", "detr_logging", ["trains"])]
    assert_points_at_the_logging(reports_in(watch(gpus, *words).finish(1))[-1])
    assert "48 bytes on communicator 0 meets a peer's all_reduce of 84" in gpus.take_violations()


def test_gloo_aborts_at_other_shapes_and_the_call_is_named(space):
    ending = crash(space, "passes_other_shapes", module="stalls").partition("did not match.")[2]
    for rank, size in ((0, 21), (1, 12)):
        assert f"all_reduce of float32[{size}] (call 4)" in row(ending, f"rank {rank}")
        assert at("SHAPES") in row(ending, f"rank {rank}")
