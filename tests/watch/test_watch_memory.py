"""`robusttrain watch` warns of low memory, and says who holds it."""

import re
import subprocess

import pytest
from watching import watch, worlds


def mounted(script):
    """A prefix that runs a command in a mount namespace of its own, after `script`."""
    if subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    return ["unshare", "-m", "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_full_shared_memory_is_traced_to_the_workers_unlinked_files(space):
    small = mounted("mount -t tmpfs -o size=32m tmpfs /dev/shm")
    job = watch(space, *worlds("cpu", "hoards", ["fills_shared_memory"]), before=small)
    job.wait_for_text("--shm-size")
    (space.folder / "enough").touch()
    said = (
        r"/dev/shm is nearly full: \d MB free of 32 MB. Held by: rank 1's loader workers (29|30) MB"
    )
    assert len(re.findall(said, job.finish())) == 1


def test_host_memory_near_a_cgroup_limit_is_traced_to_its_holder(space):
    """The cgroup's files are the test's own, so that no real limit is needed."""
    files = space.folder / "cgroup"
    files.mkdir()
    (files / "memory.max").write_text(str(2**31))
    (files / "memory.stat").write_text("inactive_file 0")
    (files / "memory.current").write_text(str(2**29))
    if "0::" not in open("/proc/self/cgroup").read():  # noqa: SIM115
        pytest.skip("needs cgroup v2")
    inside = mounted(f"mount --bind {files} /sys/fs/cgroup")
    job = watch(space, *worlds("cpu", "hoards", ["fills_memory"]), before=inside)
    job.wait_for((space.folder / "full").exists, "the hoard")
    assert "memory" not in job.output
    (files / "memory.current").write_text(str(2**31 - 2**25))
    job.wait_for_text("The kernel is about to kill a process.")
    (space.folder / "enough").touch()
    said = (
        r"32 MB free of 2.0 GB \(the cgroup limit\). Held by: rank 1's loader workers [23]\d\d MB"
    )
    assert re.search(said, job.finish())
