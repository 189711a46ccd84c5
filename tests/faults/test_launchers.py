"""Ranks that Slurm, Kubernetes or a shell script starts, and wrong variables."""

import os
import socket
import sys

import pytest
from harness import assert_close, faults, waits
from safetensors.torch import load_file

from robusttrain.distributed import placement
from robusttrain.errors import ConfigError
from robusttrain.process import launchers

SCRIPT = """
import os
from robusttrain import load_config
from subjects import Faulty

trainer = Faulty(load_config("config.yaml", ["run.devices=auto"]))
print("before", trainer.rank, trainer.world_size, flush=True)
trainer.fit()
print("accuracy", trainer.evaluate()["val/accuracy"], flush=True)
assert "RANK" not in os.environ
"""
JOB = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "n[07-08]"}
SBATCH = JOB | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "ENVIRONMENT": "BATCH"}
SRUN = SBATCH | {"SLURM_PROCID": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "n07"}


@pytest.fixture
def master():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}


def pod(master, rank, size=2):
    return master | {"RANK": str(rank), "WORLD_SIZE": str(size)}


def launch_in(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", environment)
    return launchers.external_launch()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (JOB, None),  # salloc
        (SBATCH, None),
        (SBATCH | {"MASTER_ADDR": "n07", "WORLD_SIZE": "4"}, None),
        (SBATCH | {"SLURM_STEP_ID": "4294967290"}, None),  # salloc's shell on a node
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4001"}, None),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN | {"WORLD_SIZE": "1"}, None),
        (SRUN, (2, 4)),
        (SRUN | TORCHRUN, (5, 8)),
        (TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1)),
        (TORCHRUN | {launchers.RANK_PID: "1"}, None),  # a rank's subprocess
        ({"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
        ({"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "pod"}, None),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, None),
    ],
)
def test_which_variables_make_a_rank(monkeypatch, environment, expected):
    launch = launch_in(monkeypatch, environment)
    assert (launch and (launch.rank, launch.world_size)) == expected


def test_a_batch_script_without_srun_is_told_of_its_other_nodes(monkeypatch):
    for environment, nodes, is_told in (
        (SBATCH, "2", True),
        (SBATCH, "1", False),
        (SRUN, "2", False),
    ):
        monkeypatch.setattr(os, "environ", environment | {"SLURM_JOB_NUM_NODES": nodes})
        assert ("srun" in launchers.unused_nodes_notice()) == is_told


def test_slurms_tasks_meet_on_the_first_node_and_a_port_of_their_step(monkeypatch):
    step = SRUN | {"SLURM_STEP_NODELIST": "rack[2-3]-gpu[07,09],login"}
    assert launch_in(monkeypatch, step).address == "rack2-gpu07"
    assert launch_in(monkeypatch, step | {"SLURM_STEP_NUM_NODES": "1"}).address == "127.0.0.1"
    others = [{}, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "42"}]
    own, same, *rest = (launch_in(monkeypatch, step | other).port for other in others)
    assert own == same and len({own, *rest}) == 3
    told = str(launch_in(monkeypatch, {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "pod"}))
    assert told == "RANK=1 WORLD_SIZE=2 MASTER_ADDR=pod MASTER_PORT=29500 (by default)"


@pytest.mark.parametrize("rank", ["2", "one"])
def test_an_impossible_rank_is_refused(monkeypatch, rank):
    with pytest.raises(ConfigError, match=f"RANK is '{rank}', but must be a number from 0 to 1"):
        launch_in(monkeypatch, {"RANK": rank, "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("visible", "chosen"),
    [(["ab", "ab"], "ab"), (["a", "b"], "ab"), (["ab", "cd"] * 2, "acbd"), (["a", "a"], "aa")],
)
def test_ranks_share_a_gpu_only_if_they_must(visible, chosen):
    assert placement.assign_gpus([list(gpus) for gpus in visible]) == list(chosen)


@pytest.mark.parametrize(
    ("setting", "wrong"),
    [("lo", ""), ("nosuch0", "gloo nccl"), ("l", "gloo"), ("=l", "gloo nccl"), ("^docker", "gloo")],
)
def test_each_backend_reads_its_interface_in_its_own_way(monkeypatch, setting, wrong):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, setting)
    assert list(placement.interface_problems()) == wrong.split()


def test_pods_are_one_job_which_a_new_start_resumes(space, clean, master):
    def start_both():
        environments = [pod(master, rank) | {"GLOO_SOCKET_IFNAME": "nosuch0"} for rank in (1, 0)]
        return [space.start(faults("SIGKILL@step:4:1"), env=own) for own in environments]

    second, first = start_both()
    second.finish(-9)
    output = first.finish(1)
    assert "rank 1 was killed" in output
    assert "Step 4 is saved; a new start resumes it" in output
    assert "GLOO_SOCKET_IFNAME=nosuch0 names no network interface" in output
    assert "2 ranks over gloo" in "".join(job.finish() for job in start_both())
    space.assert_same_as(clean)


def test_sruns_tasks_are_one_job_in_a_script(space, clean, master):
    space.write("train.py", SCRIPT)
    step = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    step["MASTER_PORT"] = master["MASTER_PORT"]
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    jobs = [space.launch([sys.executable, "train.py"], env=task) for task in tasks]
    for rank, job in enumerate(jobs):
        assert f"before {rank} 2" in job.finish()
        assert f"accuracy {clean.rows()[-1]['val/accuracy']}" in job.output
    assert_close(space.weights(), clean.weights(), 0)


def test_pods_that_each_see_one_gpu_use_nccl(gpus, clean, master):
    environments = [pod(master, rank) | {"CUDA_VISIBLE_DEVICES": str(rank)} for rank in (0, 1)]
    jobs = [gpus.start(env=environment) for environment in environments]
    assert "over nccl" in "".join(job.finish() for job in jobs)
    gpus.assert_same_as(clean, tolerance=1e-9)


def test_slurm_tasks_that_each_have_a_run_folder_stay_separate_runs(space, clean, master):
    task = SRUN | master | {"SLURM_STEP_NUM_TASKS": "2"}
    jobs = [
        space.start(f"run.dir=run{n}", "run.devices=1", env=task | {"SLURM_PROCID": str(n)})
        for n in (0, 1)
    ]
    for n, job in enumerate(jobs):
        assert f"run{n} trains alone" in job.finish()
        assert_close(load_file(space.folder / f"run{n}/model.safetensors"), clean.weights(), 1e-9)


def test_ranks_with_different_run_folders_are_refused(space, master):
    jobs = [space.start(f"run.dir=run{rank}", env=pod(master, rank)) for rank in (0, 1)]
    assert all("different run folders" in job.finish(2) for job in jobs)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_its_peer_names_the_variables(space, master, rank):
    environment = pod(master, rank) | {"LOCAL_RANK": str(rank)} | waits(explain=1)
    early, last = space.start("guards.startup_timeout=2", env=environment).finish(1).split("failed")
    for text in (early, last):
        assert f"rank {1 - rank} " in text
        assert f"RANK={rank} WORLD_SIZE=2 LOCAL_RANK={rank} MASTER_ADDR=127.0.0.1 MASTER_" in text


def test_a_port_that_is_taken_is_named(space, master):
    with socket.create_server(("127.0.0.1", int(master["MASTER_PORT"]))):
        assert "set MASTER_PORT to a free port" in space.start(env=pod(master, 0)).finish(2)
