"""A run folder is the one that was named, and its checkpoints and its writes belong to one run."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PYTHON, Workspace, assert_close, faults, shared_run
from once import made_once

from robusttrain import ConfigError, load_config
from robusttrain.rundir.files import append_line, write_json
from robusttrain.rundir.folder import RunFolder

ONE = ["run.devices=1", "log.tensorboard=false"]
STOP = faults("SIGTERM@step:4:0")
GATE = faults("gate@hook:4:0", "sleep0.3@hook:4:0")  # the folder is checked by the clock


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    return shared_run(tmp_path_factory, "undisturbed-alone", *ONE)


@pytest.fixture
def stopped(space, tmp_path_factory):
    """`space`, with a copy of a run that was stopped after step 5."""

    def stop(folder):
        Workspace(folder).fit(*ONE, STOP, "checkpoint.every_steps=3", status=75)

    source = made_once(tmp_path_factory, "stopped-alone", stop)[0]
    shutil.copytree(source, space.folder, dirs_exist_ok=True)
    return space


def command(space, *words, status=0):
    return space.launch([*PYTHON, *words]).finish(status)


def in_mount_namespace(space, script):
    probe = ["unshare", "-m", "mount", "-t", "tmpfs", "tmpfs", str(space.folder)]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    return space.launch(["unshare", "-m", "sh", "-c", script])


def test_a_moved_run_resumes_and_is_scored_where_it_is(stopped, alone):
    moved = stopped.folder / "elsewhere" / "moved"
    moved.parent.mkdir()
    stopped.run.rename(moved)
    output = command(stopped, "fit", "elsewhere/moved")
    assert "Resuming from step 5" in output
    assert "changed" not in output
    output = command(stopped, "eval", moved / "config.yaml")
    assert f"tensors from {moved}/model.safetensors (step 10)" in output
    assert "finished" in command(stopped, "status", moved / "config.yaml")
    assert not stopped.run.exists()
    stopped.run = moved
    assert stopped.rows()[:-1] == alone.rows()
    assert stopped.rows()[-1]["val/accuracy"] == alone.rows()[-1]["val/accuracy"]


def test_only_a_runs_own_config_names_its_folder(stopped, monkeypatch):
    monkeypatch.chdir(stopped.folder)
    shutil.copytree("run", "copy")
    shutil.copy("run/config.yaml", "config.yaml")
    assert load_config("copy").run.dir == "copy"
    assert load_config("copy", ["run.dir=new"]).run.dir == "new"
    shutil.copy("run/best.safetensors", ".")
    assert load_config("config.yaml").run.dir == "run"
    Path("copy/run.json").unlink()  # as when only some files are shared
    assert load_config("copy").run.dir == "copy"


def test_relative_data_is_found_from_another_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project" / "cells").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    folder = RunFolder("run")
    folder.claim()
    folder.adopt(load_config({"trainer": "a:B", "options": {"data": "cells"}}))
    folder.release()
    folder.checkpoint(1).touch()
    monkeypatch.chdir(tmp_path)
    config = load_config("project/run")
    assert config.options.data == str(tmp_path / "project" / "cells")
    folder.check_same_experiment(config)
    with pytest.raises(ConfigError, match="another experiment"):
        folder.check_same_experiment(load_config("project/run", ["options.data=project"]))


def test_a_deleted_run_keeps_its_work_and_leaves_its_successor_alone(space, clean):
    old = space.start(GATE, "checkpoint.every_steps=1")
    old.wait_at_gate()
    os.rename(space.run, space.folder / "doomed")  # in one step, since the watcher writes there
    shutil.rmtree(space.folder / "doomed")
    space.fit(*ONE, "run.seed=1", "train.steps=2")
    before = {file: file.read_bytes() for file in space.run.rglob("*") if file.is_file()}
    old.open_gate()
    output = old.finish(1)
    assert {file: file.read_bytes() for file in space.run.rglob("*") if file.is_file()} == before
    assert [row["step"] for row in space.rows()] == [1, 2]
    (kept,) = space.folder.glob("run-rescued-*")
    assert "run was deleted, or moved to another disk, and another run is there now" in output
    assert f"`robusttrain fit {kept}`" in output
    assert "Free some space" not in output
    assert "failed" in command(space, "status", kept)
    assert "Resuming from step 4" in command(space, "fit", kept)
    space.run = kept
    assert_close(space.weights(), clean.weights(), 0)


def test_a_live_run_that_is_moved_saves_where_it_now_is(space, alone):
    job = space.start("run.devices=1", GATE)
    job.wait_at_gate()
    moved = space.run.rename(space.folder / "moved")
    job.open_gate()
    assert f"The run folder run was moved to {moved}" in job.finish(1)
    assert not space.run.exists()
    assert "Resuming from step 4" in command(space, "fit", "moved")
    space.run = moved
    space.assert_same_as(alone)


def test_a_folder_that_is_deleted_in_the_last_step_does_not_cost_the_weights(space, alone):
    job = space.start(*ONE, faults("gate@score:10"))
    job.wait_at_gate()
    shutil.rmtree(space.run.rename(space.folder / "doomed"))
    job.open_gate()
    assert "The run folder run was deleted" in job.finish()
    (space.run,) = space.folder.glob("run-rescued-*")
    assert_close(space.weights(), alone.weights(), 0)


def test_a_live_run_that_becomes_read_only_saves_beside_it(space, alone):
    script = f"""
        {" ".join(PYTHON)} fit config.yaml {" ".join(ONE)} '{GATE}' &
        until [ -e at-gate ]; do sleep 0.1; done
        mount --bind run run && mount -o remount,bind,ro run
        touch open-gate
        wait $!
    """
    output = in_mount_namespace(space, script).finish(1)
    assert "The run folder run has become read-only (Read-only file system)" in output
    assert "Free some space" not in output
    (space.run,) = space.folder.glob("run-rescued-*")
    assert "Resuming from step 4" in command(space, "fit", space.run)
    space.assert_same_as(alone)


def test_writes_go_on_without_the_lock_file_but_not_into_another_runs_folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.claim()
    try:
        (folder.path / ".lock").unlink()
        write_json(folder.status, {})
        (folder.path / ".lock").write_text(json.dumps({"token": "another start's"}))
        for write in (write_json, append_line):
            with pytest.raises(FileNotFoundError):
                write(folder.metrics, {})
    finally:
        folder.release()


def test_a_checkpoint_of_another_run_is_never_resumed(stopped, alone):
    foreign = max(alone.run.glob("checkpoints/*.pt"))
    own = stopped.run / "checkpoints"
    own.rename(stopped.folder / "own")
    own.mkdir()
    shutil.copy(foreign, own)
    assert "belongs to another run, and this run has none" in command(
        stopped, "fit", "run", status=2
    )
    shutil.copytree(stopped.folder / "own", own, dirs_exist_ok=True)
    output = command(stopped, "fit", "run")
    assert "was renamed to step-00000010.foreign" in output
    assert "Resuming from step 5" in output
    stopped.assert_same_as(alone)


@pytest.mark.parametrize("content", ["", '{"version": "1", "experiment": {"trainer": 3}}'])
def test_a_damaged_run_json_is_rebuilt_from_the_checkpoints(stopped, content):
    marker = stopped.run / "run.json"
    before = json.loads(marker.read_text())
    marker.write_text(content)
    (stopped.run / "config.yaml").unlink()
    output = stopped.fit(*ONE, STOP, "run.seed=1", status=2)
    assert "was rebuilt from its checkpoints" in output
    assert "run.seed: was 0, is now 1" in output
    assert json.loads(marker.read_text()) == before


def test_an_older_releases_run_json_is_rebuilt_from_its_config(space):
    shutil.copytree(Path(__file__).parents[1] / "project" / "format-1", space.run)
    (space.run / "run.json").write_text("")
    (space.folder / "spent-SIGTERM@step:4:0-4").touch()
    output = command(space, "fit", "run", "run.devices=1", "run.seed=1", status=2)
    assert "was rebuilt from config.yaml" in output
    assert output.count(": was ") == output.count("run.seed: was 0, is now 1") == 1
    assert "Resuming from step 5" in command(space, "fit", "run", "run.devices=1")


FILLS_THE_DISK = """
import contextlib, os, signal, time
from subjects import Toy

class Filler(Toy):
    def on_step_end(self):
        if self.step == 6 and not os.path.exists("disk/filler"):
            while not os.path.exists("disk/run/status.json"):
                time.sleep(0.05)
            with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_restart_on_a_full_disk_says_so_once_and_leaves_nothing(space, alone):
    space.write("mine.py", FILLS_THE_DISK)
    holder = in_mount_namespace(space, "mount -t tmpfs -o size=1m tmpfs . && echo up && sleep 600")
    holder.wait_for_text("up")
    disk = space.folder / "disk"
    disk.symlink_to(f"/proc/{holder.process.pid}/root{space.folder}")
    settings = (
        "trainer=mine:Filler",
        "run.dir=disk/run",
        "run.devices=1",
        "checkpoint.every_steps=2",
    )
    output = space.fit(*settings, status=2)
    assert output.count("The disk that holds disk/run is full") == 1
    assert "Traceback" not in output
    assert not list((disk / "run").rglob("*.partial"))
    status = command(space, "status", "disk/run")
    assert "disk/run: failed" in status
    assert "is full" in status
    (disk / "filler").write_bytes(b"")
    assert "Resuming from step" in space.fit(*settings)
    space.run = disk / "run"
    space.assert_same_as(alone)


def test_a_folder_of_shared_weights_is_scored_but_never_trained_into(space, clean):
    (shared := space.folder / "shared").mkdir()
    for name in ("config.yaml", "best.safetensors"):
        shutil.copy(clean.run / name, shared)
    before = {file.name: file.read_bytes() for file in shared.iterdir()}
    output = space.launch([*PYTHON, "eval", "shared", "run.devices=1"]).finish()
    assert "from shared/best.safetensors" in output
    space.launch([*PYTHON, "fit", "shared/config.yaml", "run.devices=1"]).finish()
    assert space.weights()
    assert {file.name: file.read_bytes() for file in shared.iterdir()} == before
