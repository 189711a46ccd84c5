"""MLflow, in a real SQLite store, and W&B, offline: one tracked run, whatever happens."""

import contextlib
import json
import signal
import socket
import sys
from collections import defaultdict

import psutil
import pytest
import yaml
from harness import CONFIG, PYTHON, Workspace, assert_close, wait_until, waits
from once import made_once
from tracked import (
    QUIET,
    history_of,
    mlflow_history,
    query,
    values_of,
    wandb_records,
    wandb_rows,
    wandb_starts,
)

from robusttrain import ConfigError, load_config
from robusttrain.errors import EXIT_STOPPED
from robusttrain.report.trackers.history import MetricsFollower, RunIdentity
from robusttrain.report.trackers.mlflow_run import MlflowRun
from robusttrain.report.trackers.owner import Trackers

TRAINER = """
import sys
from dataclasses import dataclass
from subjects import Faulty

class Mine(Faulty):
    @dataclass
    class Options(Faulty.Options):
        token: str = ""

    def summarize(self, totals):
        assert "mlflow" not in sys.modules
        return {**super().summarize(totals), "mAP@0.5": self.step / 10}

if __name__ == "__main__":
    from robusttrain import load_config
    Mine(load_config("child.yaml", ["run.devices=1"])).fit()
"""
BASE = CONFIG.replace("subjects:Faulty", "mine:Mine").replace("steps: 10", "epochs: 50")
CHILD = """
extends: shared/base.yaml
train: {steps: 10}
checkpoint: {every_steps: 5}
log: {mlflow: cells, wandb: true, tensorboard: false}
options:
  token: ${oc.env:TOKEN}
  faults: [SIGKILL@step:1:0, gate@step:3:0, hang@step:6:0, SIGKILL@step:7, SIGTERM@step:8]
"""
SECRET = "open-sesame"
PATIENT = waits(tracker=600)


def uploaders(job):
    """Those that hold an uploader's lock. A warm start does not show its command."""
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            if any(f.path.endswith((".mlflow.lock", ".wandb.lock")) for f in process.open_files()):
                yield process


def live_through_everything(folder):
    """Returns MLflow's runs after each start."""
    flushed = {"WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "0.2", "WANDB_PROJECT": "nuclei"}
    environment = QUIET | PATIENT | flushed | {"TOKEN": SECRET}
    with contextlib.closing(Workspace(folder, environment=environment)) as space:
        (folder / "shared").mkdir()
        for name, text in [("shared/mine.py", TRAINER), ("shared/base.yaml", BASE)]:
            space.write(name, text)
        space.write("child.yaml", CHILD)
        space.run, seen = folder / "runs/child", {}

        def note(name):
            seen[name] = query(folder, "select status, end_time from runs")

        def has_step_3():
            steps = [step for step, _ in mlflow_history(folder)["epoch"]]
            return 3 in steps and 3 in [row["step"] for row in wandb_rows(space.run)]

        # Two ranks, restarted once. Then every process is killed, with steps 4 to 6 unsent.
        job = space.launch([*PYTHON, "fit", "child.yaml"])
        job.wait_at_gate()
        wait_until(has_step_3, "the first rows", 600, pause=0.5)
        assert len([process.suspend() for process in uploaders(job)]) == 2
        job.open_gate()
        job.wait_for(lambda: (folder / "spent-hang@step:6:0-6").exists(), "step 6")
        job.wait_for(lambda: 5 in space.saved_steps(), "the checkpoint")
        for process in job.processes():  # so that none sees another die
            with contextlib.suppress(psutil.Error):
                process.suspend()
        job.kill()
        job.wait_until_gone()
        note("all killed")
        # One rank with no supervisor. It logs steps 6 and 7, which the next start repeats.
        job = space.launch([sys.executable, "shared/mine.py"])
        job.wait_until_gone()
        job.finish(-signal.SIGKILL)
        note("rank killed")
        for name, status in [("stopped", EXIT_STOPPED), ("finished", 0)]:
            space.launch([*PYTHON, "fit", "child.yaml", "run.devices=1"]).finish(status)
            note(name)
        (folder / "shared/base.yaml").unlink()
        (folder / "shared/mine.py").rename(folder / "mine.py")
        space.launch([*PYTHON, "eval", "runs/child", "run.devices=1"]).finish()
        note("scored")
    return seen


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder, seen = made_once(tmp_path_factory, "tracked", live_through_everything)
    space = Workspace(folder)
    space.run, space.seen = folder / "runs/child", seen
    return space


def expected_history(space):
    *trained, scored = space.rows()
    assert [row["step"] for row in trained] == list(range(1, 11)) and scored["eval"]
    return history_of([*trained, {k.replace("val/", "eval/"): v for k, v in scored.items()}])


@pytest.mark.slow
def test_a_tracked_child_config_trains_as_the_whole_config_does(story, clean):
    assert_close(story.weights(), clean.weights(), 1e-9)
    assert not (story.folder / "run").exists()
    assert len(story.events("restart")) == 1
    assert not story.events("dropped")


def test_mlflow_has_one_run_that_ends_as_each_start_did(story):
    statuses = {name: [status for status, _ in runs] for name, runs in story.seen.items()}
    assert statuses == {
        "all killed": ["RUNNING"],
        "rank killed": ["FAILED"],
        "stopped": ["KILLED"],
        "finished": ["FINISHED"],
        "scored": ["FINISHED"],
    }
    assert story.seen["scored"] == story.seen["finished"]
    named = "select e.name, r.name from runs r join experiments e using (experiment_id)"
    assert query(story.folder, named) == [["cells", "child"]]


def test_mlflow_has_each_value_once(story):
    expected = {name.replace("@", "_"): points for name, points in expected_history(story).items()}
    assert_close(dict(mlflow_history(story.folder)), expected, 1e-9)
    assert "'val/mAP@0.5' as 'val/mAP_0.5'" in (story.run / "logs/console.log").read_text()


def test_wandb_has_one_run_with_each_value_once(story):
    starts = wandb_starts(story.run)
    runs = {(r.run.project, r.run.run_id) for start in starts for r in start if r.HasField("run")}
    assert runs == {("nuclei", json.loads((story.run / "run.json").read_text())["id"])}
    codes = [[r.exit.exit_code for r in start if r.HasField("exit")] for start in starts]
    assert codes == [[], [1], [255], [0], [0]]
    rows = wandb_rows(story.run)
    assert_close(dict(history_of(rows)), dict(expected_history(story)), 1e-9)
    assert [row["_step"] for row in rows] == list(range(1, 12))


def test_the_config_is_logged_without_secrets_and_may_change(story):
    params = dict(query(story.folder, "select key, value from params"))
    assert (params["optim.lr"], params["run.devices"]) == ("0.01", "2")
    assert params["options.token"] == "${oc.env:TOKEN}"
    assert dict(query(story.folder, "select key, value from tags"))["now.run.devices"] == "1"
    (run,) = (record.run for record in wandb_starts(story.run)[-1] if record.HasField("run"))
    stored = yaml.safe_load((story.run / "config.yaml").read_text())
    assert values_of(run.config.update)["options"] == stored["options"]
    files = (file for file in story.folder.rglob("*") if file.is_file())
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]


def test_a_dry_run_is_not_tracked_and_going_on_is_another_run(space):
    space.environment |= QUIET | PATIENT | {"WANDB_DIR": str(space.folder)}
    common = "run.devices=1", "log.tensorboard=false", "log.wandb=a"
    space.fit(*common, "train.steps=2", "--dry-run")
    space.fit(*common, "train.steps=2", "log.wandb=false")
    assert not wandb_starts(space.folder)
    assert "already finished" in space.fit(*common, "train.steps=2")
    assert [row["step"] for row in wandb_rows(space.folder)] == [1, 2]
    more = (
        "train.steps=3",
        "train.continue_from=run",
        "run.dir=more",
        "options.faults=[gate@step:2]",
    )
    job = space.start(*common, *more)
    job.wait_for(lambda: list(uploaders(job)), "the uploader")[0].kill()
    job.wait_for_text("The uploader for Weights & Biases was killed")
    job.open_gate()
    job.finish()
    steps = defaultdict(list)
    for file in space.folder.glob("wandb/*run-*/*.wandb"):
        rows = (record.history for record in wandb_records(file) if record.HasField("history"))
        steps[file.stem.removeprefix("run-")] += [row.step.num for row in rows]
    ids = [
        json.loads((space.folder / run / "run.json").read_text())["id"] for run in ("run", "more")
    ]
    assert steps == {ids[0]: [1, 2], ids[1]: [3]}


def test_a_dead_or_silent_server_is_announced_and_does_not_hold_the_run(space):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        servers = {
            "MLFLOW_TRACKING_URI": f"http://me:{SECRET}@127.0.0.1:{dead.getsockname()[1]}",
            "WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "0" * 40,
            "NETRC": str(space.folder / "netrc"),
            "no_proxy": "*",
        }
        settings = "log.mlflow=a", "log.wandb=b", "run.devices=1", "options.faults=[gate@step:2]"
        job = space.start(*settings, env=QUIET | servers | waits(tracker=2))
        job.wait_for_text("Weights & Biases takes no rows (no answer for 2 s)")
        job.wait_for_text("MLflow takes no rows (")
        job.open_gate()
        output = job.finish()
    assert len(space.rows()) == 10 and SECRET not in output
    lost = sorted(event["message"].split(" may lack rows")[0] for event in space.events("dropped"))
    assert lost == ["MLflow", "Weights & Biases"]


def test_mlflow_takes_odd_names_and_steps_that_came_out_otherwise(tmp_path, monkeypatch):
    store = {"MLFLOW_TRACKING_URI": tmp_path.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_LOGGING_LEVEL": "WARNING"}
    for name, value in (QUIET | store | defaults).items():
        monkeypatch.setenv(name, value)
    identity, said = RunIdentity("1", tmp_path, {"a/b": "x" * 9000, "a": {"b?": 1}}), []
    names = ["ap<5", "ap>5", "/猫//../x", "n" * 300, "iou", "iou/cat", "loss"]
    MlflowRun("p", identity, True, said.append).send({name: {1: 1.0, 2: 2.0} for name in names})
    assert "'ap<5' as 'ap_5'" in said[0]
    MlflowRun("p", identity, True, said.append).send({"loss": {1: 1.000001, 2: 5.0}})
    (folder,) = tmp_path.glob("*/*/metrics")
    files = {file.name: file.read_text() for file in folder.rglob("*") if file.is_file()}
    values = {name: [line.split()[1] for line in text.splitlines()] for name, text in files.items()}
    assert values.pop("loss") == ["1.0", "2.0", "5.0"]
    assert list(values.values()) == [["1.0", "2.0"]] * 6


def test_rows_are_followed_through_a_cut_line_and_a_rewind(tmp_path):
    file, follower = tmp_path / "metrics.jsonl", MetricsFollower()
    for text, expected in [
        ('{"step": 1, "a": 1}\n{"step": 2, "a"', {1: 1}),
        ('{"step": 1, "a": 1}\n{"step": 2, "a": 2}\n', {2: 2}),
        ('{"step": 1, "a": 1}\n{"step": 2, "a": 5}\n[]\n{"step": 3, "a": 3}\n', {1: 1, 2: 5, 3: 3}),
    ]:
        file.write_text(text)
        assert follower.read(file) == {"a": expected}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("log.mlflow=a", r"pip install 'robusttrain\[mlflow\]'"),
        ("log.wandb=true", r"pip install 'robusttrain\[wandb\]'"),
        ("log.mlflow=sqlite:///a.db", "Put that in MLFLOW_TRACKING_URI"),
        ("log.wandb=team/project", "Put the team in WANDB_ENTITY"),
    ],
)
def test_a_wrong_setting_or_a_missing_package_is_refused(tmp_path, monkeypatch, setting, said):
    config = load_config({}, [setting])
    (tmp_path / "wandb").mkdir()  # as W&B leaves in a project
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=said):
        patch.setattr(sys, "path", [str(tmp_path)])
        for name in ("mlflow", "wandb"):
            patch.delitem(sys.modules, name, raising=False)
        Trackers(config, "fit")
