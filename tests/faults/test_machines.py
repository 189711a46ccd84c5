"""Two machines under torchrun or as pods, each in a network namespace of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import faults

ON_MACHINE = Path(__file__).with_name("on_machine.py")
ADDRESSES = ["10.211.0.1", "10.211.0.2"]
PATIENCE = "last_call_timeout=20,keep_alive_interval=1,read_timeout=20"
GATE = faults("gate@step:4:0")


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Machines:
    def __init__(self, space):
        self.space = space
        self.names = [f"robusttrain-{os.getpid()}-{side}" for side in "ab"]

    def wire(self):
        for name in self.names:
            ip("netns", "add", name)
        first, second = self.names
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def start(self, index, *overrides, nodes="2", restarts=0):
        flags = [
            f"--nnodes={nodes}",
            f"--max-restarts={restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={ADDRESSES[0]}:29400",
            f"--rdzv-conf=is_host={index == 0},{PATIENCE}",
            f"--local-addr={ADDRESSES[index]}",
        ]
        machine = [sys.executable, ON_MACHINE, self.names[index], f"host{index}"]
        fit = ["-m", "robusttrain", "fit", "config.yaml", "run.devices=auto", *overrides]
        return self.space.launch(
            [*machine, "torch.distributed.run", *flags, *fit], env={"GLOO_SOCKET_IFNAME": "wire"}
        )

    def start_pod(self, index, rank, size, interface="wire"):
        machine = [sys.executable, ON_MACHINE, self.names[index], f"host{index}"]
        variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": ADDRESSES[0]}
        return self.space.launch(
            [*machine, "robusttrain", "fit", "config.yaml", "run.devices=auto"],
            env=variables | {"GLOO_SOCKET_IFNAME": interface},
        )

    def cut(self):
        ip("-n", self.names[1], "link", "set", "wire", "down")


@pytest.fixture
def machines(space):
    pair = Machines(space)
    try:
        try:
            pair.wire()
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make network namespaces")
        yield pair
    finally:
        space.close()
        for name in pair.names:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


@pytest.mark.slow
def test_a_killed_machine_is_named_and_the_job_goes_on_without_it(space, clean, machines):
    first, second = (machines.start(i, GATE, nodes="1:2", restarts=2) for i in (0, 1))
    first.wait_at_gate()
    time.sleep(2)  # until each watcher has seen the other
    second.kill()
    first.open_gate()
    output = first.finish()
    assert "2 ranks over gloo" in output
    assert re.search(r"rank 1 on host1 is not heard from", output)
    assert "Resuming from step 4" in output
    space.assert_same_as(clean, tolerance=1e-9)


def test_a_machine_that_is_cut_off_is_named_and_the_run_resumes_on_fewer(space, clean, machines):
    first, second = (machines.start(i, GATE, "guards.hang_timeout=6") for i in (0, 1))
    first.wait_at_gate()
    machines.cut()
    first.open_gate()
    first.wait_for_text("Step 4 is saved")
    assert "cannot reach each other" in first.output
    assert "rank 1 on host1" in first.output
    first.kill()
    second.kill()
    assert "Resuming from step 4" in space.fit(GATE, "run.devices=1")
    space.assert_same_as(clean, tolerance=1e-9)


def test_a_run_folder_that_is_not_shared_is_refused(machines):
    first, _ = (machines.start(i, f"run.dir=disk{i}/run") for i in (0, 1))
    first.wait_for_text("not on a shared disk: rank 1 on host1 cannot see")


def test_pods_find_out_which_of_them_share_a_machine(space, clean, machines):
    for job in [machines.start_pod(rank % 2, rank, 3) for rank in range(3)]:
        job.finish()
    watched = [json.loads(file.read_text()) for file in space.run.glob("logs/live/machine-*.json")]
    assert sorted([view["rank"] for view in each["ranks"]] for each in watched) == [[0, 2], [1]]
    space.assert_same_as(clean, tolerance=1e-9)


def test_an_interface_that_one_machine_lacks_is_named_on_all(machines):
    for job in [machines.start_pod(0, 0, 2), machines.start_pod(1, 1, 2, "nosuch0")]:
        assert "GLOO_SOCKET_IFNAME=nosuch0 names no network interface of host1" in job.finish(2)
