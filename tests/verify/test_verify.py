"""`robusttrain verify`, on real ranks. Each subject's right verdict follows from its code."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import cases
import pytest
import yaml
from harness import PYTHON, line_of, waits
from warm import launching

from robusttrain.config.loading import load_config
from robusttrain.verify.checks import Verification
from robusttrain.verify.comparison import Tolerance
from robusttrain.verify.records import Item, Key
from robusttrain.verify.runner import Runner
from robusttrain.verify.trial import Trial, full_batch, several_ranks

HERE = Path(__file__).parent


@pytest.fixture
def verify(space):
    """Starts the command. Afterwards, its temporary folder must be empty."""
    temporary = space.folder / "temporary"
    temporary.mkdir()
    space.write("config.yaml", cases.CONFIG)
    space.write("habits.py", (HERE / "habits.py").read_text())

    def start(*words, env=None, **options):
        environment = {"TMPDIR": str(temporary), **(env or {})}
        return space.launch([*PYTHON, "verify", "config.yaml", *words], environment, **options)

    yield start
    assert not list(temporary.iterdir())
    assert not space.run.exists()


@pytest.fixture
def report(verify, space):
    def run(*words, status):
        files = space.folder / "result.json", space.folder / "progress.txt"
        with files[0].open("wb") as stdout, files[1].open("wb") as progress:
            job = verify("--json", *words, stdout=stdout, stderr=progress)
            job.finish(status)
        result = json.loads((space.folder / "result.json").read_text())
        assert result["ok"] == (status == 0)
        return result | {check["name"]: check for check in result.get("checks", ())}

    return run


@pytest.fixture
def check(monkeypatch):
    """One check alone, in two epochs, which costs half as much as the command."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(HERE)

    def run(name, trainer, *overrides):
        with launching.warm(), Runner.opened() as runner:
            settings = [f"trainer={trainer}", f"run.dir={runner.run_dir}", *overrides]
            config = load_config(yaml.safe_load(cases.CONFIG), settings)
            trial = Trial(config, runner.scratch, ranks=2, batch=full_batch(config, 2), epochs=2)
            verification = Verification(trial, lambda trial, _: runner.run(trial, lambda *_: None))
            (verdict,) = verification.verdicts([name])
        return verdict, " ".join(verification.notes)

    return run


def statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def test_a_healthy_trainer_passes_and_nothing_of_the_users_is_touched(report, space):
    words = "trainer=habits:Observed", "options.notes=${run.dir}/notes", "optim.ema_decay=0.9"
    result = report(*words, "train.batch_size_per_device=3", status=0)
    expected = {"repeat": "same", "ranks": "rounding", "workers": "same", "restart": "same"}
    assert statuses(result) == expected
    assert (result["batch_size"], result["steps"], result["epochs"]) == (6, 6, 3)
    assert result["ranks"]["summary"].startswith("one rank and 2")
    assert "batch_size_per_device" in result["notes"][0] and len(result["notes"]) == 1
    assert not (space.folder / "written").exists()
    assert "running with a kill at step 5" in (space.folder / "progress.txt").read_text()


def test_pooled_dice_is_named_and_cross_entropy_is_cleared(verify):
    output = verify("trainer=cases:BatchDice", "--epochs=2").finish(1)
    assert "At step 0, the loss term `dice` differs by" in output
    assert "Different: dice. The same: ce." in output
    assert output.endswith("Not passed: ranks.\n")


def test_a_sequences_state_in_the_model_is_found_by_a_resume_on_one_rank(check):
    verdict, _ = check("ranks", "ordered:Misplaced")
    assert (verdict.status, verdict.finding.step) == ("differs", 1)
    assert "a resume on one" in verdict.summary
    assert "self.carry()" in verdict.finding.fix


def test_each_check_finds_its_own_fault(report):
    result = report("trainer=habits:ThreeFaults", "--epochs=2", status=1)
    ranks, workers, restart = (result[name]["finding"] for name in ("ranks", "workers", "restart"))
    assert result["repeat"]["status"] == "same"
    assert (ranks["kind"], ranks["step"], ranks["size"]) == ("learning rate", 0, pytest.approx(0.5))
    assert (workers["kind"], workers["step"]) == ("sample", 0)
    assert "get_worker_info" in workers["cause"]
    assert (restart["kind"], restart["name"]) == ("attribute", "self.ramp.<steps>")
    assert "count(3) without the kill, and count(0) after it" in restart["message"]


@pytest.mark.parametrize(
    ("subject", "kind", "name", "cause"),
    [
        ("habits:OwnPixels", "loss term", "own", "own count of pixels"),
        ("habits:Contrastive", "loss term", "nce", "contrastive"),
        ("habits:ScaledByRanks", "loss term", "ce", "scaled by world_size"),
        ("habits:OnlyFirstRank", "loss term", "decay", "rank"),
        ("habits:MeanOfBatches", "metric", "val/loss", "mean of batch means"),
        ("habits:Unsharded", "sample", "the train stream", "reads the whole stream"),
        ("cases:Base train.sync_bn=false", "layer", "model.1", "each rank's own samples"),
        ("cases:Base train.micro_batch_size=2", "layer", "model.1", "one micro-batch"),
        ("cases:Critic", "layer", "self.critic, call 2 of 2", "self.critic is trained by"),
    ],
)
def test_what_depends_on_the_ranks_is_named(check, subject, kind, name, cause):
    verdict, _ = check("ranks", *subject.split())
    finding = verdict.finding
    assert (verdict.status, finding.kind, finding.name) == ("differs", kind, name)
    assert cause in finding.cause
    if name == "own":
        assert (finding.differing_terms, finding.agreeing_terms) == (["own"], ["shared"])


@pytest.mark.parametrize(
    ("subject", "note"),
    [
        ("habits:Random", "as dropout does"),
        ("habits:RandomByNumpy", "too much for a close comparison"),
        ("habits:Gathered", ""),
        ("habits:Streamed", "drew from the stream"),
    ],
)
def test_chance_and_rounding_are_no_difference(check, subject, note):
    verdict, notes = check("ranks", subject)
    assert verdict.status == "rounding", verdict
    assert note in notes
    assert ("too much" in notes) == ("too much" in note)


def test_bf16_and_kernels_that_are_not_deterministic_pass(report):
    result = report("trainer=habits:Halves", "--epochs=2", status=0)
    assert set(statuses(result).values()) == {"rounding"}


def test_an_unseeded_sample_is_named_by_its_index_in_the_whole_set(check):
    verdict, _ = check("repeat", "habits:Unseeded")
    assert (verdict.finding.kind, verdict.finding.name) == ("sample", "sample 6, item [0]")
    assert "os.urandom" in verdict.finding.cause


@pytest.mark.skipif("PYTHONHASHSEED" in os.environ, reason="sets have a fixed order")
def test_the_second_run_has_another_order_of_sets(check):
    with launching.cold():
        verdict, _ = check("repeat", "habits:SetOrder")
    assert verdict.status == "differs" and "the order of a set" in verdict.finding.cause


def test_a_crash_is_reported_with_its_line(report):
    result = report("trainer=habits:Crashes", status=1)
    finding = result["repeat"]["finding"]
    assert line_of("# crashes", "verify/habits.py").removeprefix("verify/") in finding["message"]
    assert (finding["step"], finding["cause"]) == (1, "IndexError: list index out of range")
    assert "robusttrain-verify" not in json.dumps(result)
    assert list(statuses(result).values()) == ["failed", "skipped", "skipped", "skipped"]


def test_a_hang_on_several_ranks_is_reported_with_its_line(check, monkeypatch):
    monkeypatch.setenv(*waits(interrupt=1, survivor=1).popitem())
    verdict, _ = check("ranks", "habits:HangsOnSecondRank", "guards.hang_timeout=4")
    assert verdict.summary == "the trainer does not finish on 2 ranks, though it does on one"
    assert line_of("# hangs", "verify/habits.py").removeprefix("verify/") in verdict.finding.message


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 75)])
def test_a_signal_leaves_nothing_behind(verify, number, status):
    job = verify("trainer=habits:Waits")
    job.wait_at_gate()
    (os.killpg if number == signal.SIGINT else os.kill)(job.process.pid, number)
    assert "Stopped before the checks were done" in job.finish(status)


@pytest.mark.parametrize("word", ["train.batch_sise=2", "--epochs=1", "trainer=cases:Images"])
def test_bad_input_is_refused(report, word):
    assert (
        word.split("=")[-1 if "Images" in word else 0].split(":")[-1]
        in report(word, status=2)["error"]
    )


@pytest.mark.parametrize(
    ("devices", "gpus", "ranks"), [("auto", 0, 2), ("auto", 8, 8), (1, 1, 2), (4, 8, 4), (8, 2, 2)]
)
def test_the_users_gpus_are_used_if_there_are_several(devices, gpus, ranks):
    assert several_ranks(load_config({"run": {"devices": devices}}), gpus) == ranks


def test_slow_trials_are_cut_unless_the_user_has_chosen():
    trial = Trial(load_config(), Path(), ranks=2, batch=16, epochs=3)
    assert trial.affordable(0.01, fixed=[]) == trial
    assert trial.affordable(0.3, fixed=[]) == replace(trial, batch=4)
    assert trial.affordable(9, fixed=[]) == replace(trial, batch=2, epochs=2)
    assert trial.affordable(9, fixed=["batch"]) == replace(trial, epochs=2)


def test_a_choice_that_rounding_changes_excuses_single_steps_only():
    def gaps(item, gap, steps):
        return {Key(step, item, "name"): gap for step in steps}

    swapped = gaps(Item.LAYER, 0.1, range(6))
    tolerance = Tolerance(steps=6)
    tolerance.learn(swapped, jitter=4e-6)
    assert not tolerance.beyond(swapped | gaps(Item.LOSS_TERM, 0.01, [0, 3]))
    assert tolerance.beyond(swapped | gaps(Item.LOSS_TERM, 0.01, range(4)))
    assert tolerance.beyond(gaps(Item.LOSS_TERM, 0.01, [3]))


def test_on_simulated_gpus_dropout_passes_and_a_real_difference_is_found(gpus):
    gpus.write("config.yaml", cases.CONFIG)
    gpus.write("habits.py", (HERE / "habits.py").read_text())
    words = "trainer=habits:OwnPixels", "run.devices=auto", "train.precision=bf16", "--epochs=2"
    output = gpus.launch([*PYTHON, "verify", "config.yaml", *words]).finish(1)
    assert "in fp32, on 2 GPUs" in output and "Different: own. The same: shared." in output
    assert output.endswith("Not passed: ranks.\n")


def test_what_only_a_short_trial_trips_over_is_not_held_against_the_trainer(check, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    verdict, notes = check("workers", "habits:Delicate", "train.epochs=20")
    assert verdict.status == "same", verdict
    assert "summarize raised ZeroDivisionError" in notes
