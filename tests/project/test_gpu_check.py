"""The runner of scripts/gpu_check.sh, with real processes and parts that need no GPU."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from scripts.benchmark.figures import Figure
from scripts.gpu_check import judges
from scripts.gpu_check.parts import LIMITS, Plan, pytest_command
from scripts.gpu_check.report import Report
from scripts.gpu_check.results import FOLDER, Part, Verdict, exit_status
from scripts.gpu_check.runner import run_parts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check needs Linux")
# It ignores SIGTERM, and has an orphan in another session, a stopped child, and a child with an
# empty environment.
HANGING = f"""
trap '' TERM
(setsid sleep 600 & echo $! >> {FOLDER}/pids)
sleep 600 & echo $! >> {FOLDER}/pids; kill -STOP $!
env -i sleep 600 & echo $! $$ >> {FOLDER}/pids
echo waiting for ever; touch {FOLDER}/ready; sleep 600
"""
TESTS = """
import time, pytest
@pytest.fixture
def untidy():
    yield
    raise OSError("the tear-down broke")
def test_good(): pass
def test_absent(): pytest.skip("needs two cards")
def test_bad(): assert 1 + 1 == 3, "the sum is off"
def test_untidy(untidy): pass
def test_stuck(request):
    (request.path.parent / "stuck").touch()
    time.sleep(600)
def test_after(): pass
"""


def shell(name, script, limit=60):
    return Part(name, ["bash", "-c", script], limit)


def check(folder, parts, seconds=120, stop=None, is_simulated=False):
    """The exit status, each part's verdict, and the report."""
    now = time.monotonic()
    report = Report(folder / "report.txt", {"GPU 0": "a card"}, now, is_simulated, False)
    results = run_parts(parts, report, folder, now + seconds, stop or threading.Event())
    return exit_status(results), [one.verdict.value for one in results], report.file.read_text()


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def assert_ended(folder, count=4):
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == count
    for pid in pids:
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_failing_and_a_hanging_part_do_not_stop_the_rest(tmp_path):
    parts = [
        shell("fails", "seq 1000; echo the last words; exit 7"),
        shell("hangs", HANGING, limit=1.5),
        Part("absent", ["no-such-program"], 60),
        shell("reads", f"cp {tmp_path}/report.txt {tmp_path}/meanwhile.txt"),
        shell("litters", f"setsid sleep 600 & echo $! > {FOLDER}/pids"),
    ]
    status, verdicts, report = check(tmp_path, parts)
    assert (status, verdicts) == (1, ["FAILED", "CUT", "FAILED", "passed", "passed"])
    for words in ("exit status 7", "the last words", "ended at its limit", "waiting for ever"):
        assert words in report
    assert "  500\n" not in report
    assert "2 passed, 2 FAILED, 1 CUT" in report
    assert "2 FAILED, 1 CUT, 1 NOT RUN, 1 RUNNING" in (tmp_path / "meanwhile.txt").read_text()
    assert_ended(tmp_path / "hangs")
    assert_ended(tmp_path / "litters", count=1)


def test_the_deadline_holds(tmp_path):
    started = time.monotonic()
    parts = [shell("hangs", HANGING, limit=15), shell("late", f"touch {tmp_path}/ran")]
    status, verdicts, report = check(tmp_path, parts, seconds=2)
    assert time.monotonic() - started < 8
    assert (status, verdicts) == (1, ["CUT", "NOT RUN"])
    assert "the deadline of the whole check" in report and "no time was left" in report
    assert not (tmp_path / "ran").exists()
    assert_ended(tmp_path / "hangs")


def test_a_signal_ends_the_part_and_leaves_the_report(tmp_path):
    code = f"""
import sys, pathlib, test_gpu_check as here
from scripts.gpu_check.runner import stop_on_signals
parts = [here.shell("hangs", here.HANGING), here.shell("late", "true")]
sys.exit(here.check(pathlib.Path({str(tmp_path)!r}), parts, stop=stop_on_signals())[0])
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent) as runner:
        wait_for(tmp_path / "hangs/ready")
        runner.send_signal(signal.SIGTERM)
        assert runner.wait(30) == 1
    assert "the check was interrupted" in (tmp_path / "report.txt").read_text()
    assert_ended(tmp_path / "hangs")


def test_only_passes_give_status_0(tmp_path):
    assert check(tmp_path, [shell("one", "true")])[0] == 0
    lacking = Part("lacking", ["false"], 60, reason_to_skip="it needs transformers")
    status, verdicts, report = check(tmp_path, [shell("two", "true"), lacking])
    assert (status, verdicts) == (3, ["passed", "SKIPPED"])
    assert "it needs transformers" in report


def part_of_tests(folder, name, selection, *flags):
    (folder / "test_some.py").write_text(TESTS)
    command = pytest_command(str(folder / "test_some.py"), "-k", selection, *flags)
    return Part(name, command, 60, judges.judge_tests)


def test_skipped_tests_and_none_at_all_are_not_passes(tmp_path):
    parts = [
        part_of_tests(tmp_path, "good", "test_good"),
        part_of_tests(tmp_path, "some", "test_good or test_absent", "-p", "xdist.plugin", "-n1"),
        part_of_tests(tmp_path, "none", "no_such_name"),
    ]
    _, verdicts, report = check(tmp_path, parts)
    assert verdicts == ["passed", "SKIPPED", "FAILED"]
    for words in ("1 passed, 1 skipped", "test_absent: needs two cards", "no test ran"):
        assert words in report


def test_tests_that_are_cut_keep_their_failures(tmp_path):
    stop = threading.Event()
    threading.Thread(target=lambda: (wait_for(tmp_path / "stuck"), stop.set())).start()
    _, verdicts, report = check(tmp_path, [part_of_tests(tmp_path, "all", "test_")], stop=stop)
    assert verdicts == ["CUT"]
    assert "2 failed, 1 not run, 1 passed, 1 skipped, 1 unfinished" in report
    assert "the sum is off" in report and "the tear-down broke" in report
    assert any("unfinished: " in line and "test_stuck" in line for line in report.splitlines())


def benchmark_part(name, figure, is_judged=True):
    content = json.dumps({"hardware": "", "step": {figure.name: dataclasses.asdict(figure)}})
    command = ["bash", "-c", f'echo "$0" > {FOLDER}/{judges.FIGURES}', content]
    return Part(name, command, 60, partial(judges.judge_figures, is_judged))


def test_figures_are_held_against_their_targets(tmp_path):
    parts = [
        benchmark_part("even", Figure("step / bare", [1.0, 1.01, 1.5], at_most=1.02)),
        benchmark_part("slow", Figure("ours / plain", [1.1, 1.2, 1.4], at_least=1.3)),
        benchmark_part("empty", Figure("bare loop", [9.0], "ms")),
    ]
    _, verdicts, report = check(tmp_path, parts)
    assert verdicts == ["passed", "MISSED", "FAILED"]
    assert "at most 1.02: met" in report and "at least 1.3: MISSED" in report


def test_a_report_from_simulated_gpus_says_so_and_meets_no_target(tmp_path):
    part = benchmark_part("step", Figure("step / bare", [1.0], at_most=1.02), is_judged=False)
    report = check(tmp_path, [part], is_simulated=True)[2]
    assert report.startswith("ON SIMULATED GPUS") and "MEANINGLESS" in report
    assert "at most 1.02: not judged" in report


@pytest.mark.parametrize(
    ("output", "row", "event", "summary"),
    [
        ("on the CPU", {}, "data", "did not run on the H100"),
        ("on H100", {"step": 2}, "data", "did not finish"),
        ("on H100", {}, "restart", "after these events: restart"),
        ("on H100", {}, "data", "3 steps and an evaluation"),
    ],
)
def test_a_recipe_passes_only_undisturbed_and_on_the_gpu(tmp_path, output, row, event, summary):
    run = tmp_path / judges.RUN
    run.mkdir()
    (run / "metrics.jsonl").write_text(json.dumps({"step": 3, "train/loss": 1, "val/a": 1} | row))
    (run / "events.jsonl").write_text(json.dumps({"kind": event, "message": ""}))
    result = judges.judge_recipe("H100", 3, tmp_path, output)
    assert summary in result.summary
    assert (result.verdict is Verdict.PASSED) == summary.startswith("3 steps")


def test_all_cards_are_measured_only_where_there_are_several():
    one, many = (Plan(["card"] * count, 560, False).parts() for count in (1, 8))
    assert [part.name for part in many] == list(LIMITS)
    assert [part.name for part in one] == [name for name in LIMITS if name != "step-all"]


def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "scripts.gpu_check"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "No usable GPU" in done.stderr
    assert "no usable GPU, so nothing ran" in (tmp_path / "gpu-check.txt").read_text()
