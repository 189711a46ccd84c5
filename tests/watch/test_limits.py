"""Container limits, read from files laid out as the kernel's are."""

import os

import pytest

from robusttrain.watch import resources
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.memory import MemoryGuard

MIB = 2**20
VERSIONS = {
    1: ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("0::/job/step", "", "memory.max", "memory.current", ""),
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    return tmp_path


@pytest.mark.parametrize("version", VERSIONS)
def test_a_parents_memory_limit_warns_and_then_stops_and_cached_files_are_free(cgroups, version):
    line, controller, limit, usage, prefix = VERSIONS[version]
    job = cgroups / controller / "job"
    (job / "step").mkdir(parents=True)
    (cgroups / "own").write_text(line)
    (job / "step" / limit).write_text("max" if version == 2 else str(2**63 - 4096))
    (job / limit).write_text(str(500 * MIB))

    def alarm(cached):
        (job / usage).write_text(str(495 * MIB))
        (job / "memory.stat").write_text(f"rss 1\n{prefix}inactive_file {cached * MIB}\n")
        return MemoryGuard(None).check({0: os.getpid()}, 1.0)

    assert alarm(cached=300) is None
    warning = alarm(cached=35)
    assert "40 MB free of 500 MB (the cgroup limit). Held by: rank 0" in warning.message
    assert (warning.stop, alarm(cached=0).stop) == (False, True)


def test_the_throttling_limit_counts_and_only_reclaimable_slab_is_free(cgroups):
    (cgroups / "own").write_text("0::/")
    (cgroups / "memory.max").write_text(str(900 * MIB))
    (cgroups / "memory.current").write_text(str(495 * MIB))
    stats = f"slab {300 * MIB}\nslab_reclaimable {200 * MIB}\nslab_unreclaimable {100 * MIB}\n"
    (cgroups / "memory.stat").write_text(stats)
    for high, free, source in (("max", 605, "limit"), (500 * MIB, 205, "memory.high")):
        (cgroups / "memory.high").write_text(str(high))
        state = resources.memory_state()
        assert (state.available, state.source.split()[-1]) == (free * MIB, source)


def test_a_limit_that_is_set_during_the_run_is_noticed(cgroups):
    (cgroups / "own").write_text("0::/")
    guard = MemoryGuard(None)
    (cgroups / "memory.max").write_text(str(500 * MIB))
    (cgroups / "memory.current").write_text(str(495 * MIB))
    (cgroups / "memory.stat").write_text("inactive_file 0")
    assert "the cgroup limit" in guard.check({0: os.getpid()}, 10.0).message


def test_a_cpu_quota_limits_the_cores(cgroups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    (cgroups / "own").write_text("0::/")
    for quota, cores in (("max 100000", 64), ("250000 100000", 3)):
        (cgroups / "cpu.max").write_text(quota)
        assert resources.usable_cores() == cores


def test_the_watchers_files_move_to_memory_when_the_temporary_folder_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    control = ControlDir.create()
    control.post("note", {"step": 1})
    assert (str(control.path.parent), control.fetch("note")) == ("/dev/shm", {"step": 1})
    control.remove()
