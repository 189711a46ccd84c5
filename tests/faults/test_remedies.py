"""Remedies survive a restart without the event log, and one that cannot be stored is named."""

import json
import random

import pytest
from harness import faults

from robusttrain import ConfigError
from robusttrain.data.quarantine import samples_to_avoid
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.remedies import PlannedSkip, StalledSample

SUBCLASSES = """
import shutil
from subjects import Faulty

class WithoutEvents(Faulty):
    '''Every write to the event log fails, and so does every read.'''

    def build_model(self):
        if self.rank == 0 and not (self.run_dir / "events.jsonl").is_dir():
            (self.run_dir / "events.jsonl").unlink(missing_ok=True)
            (self.run_dir / "events.jsonl").mkdir()
        return super().build_model()

class WithoutRemedies(Faulty):
    def build_model(self):
        if self.rank == 0:
            shutil.rmtree(self.run_dir / "remedies")
            (self.run_dir / "remedies").touch()
        return super().build_model()
"""
OUT_OF_MEMORY, NAN_RAISES = "oom@step:2+:always", "matcher@step:5:always"


@pytest.fixture(autouse=True)
def subclasses(space):
    space.write("mine.py", SUBCLASSES)


def test_remedies_cross_a_restart_when_the_event_log_cannot_be_written(space):
    output = space.fit("trainer=mine:WithoutEvents", faults(OUT_OF_MEMORY, NAN_RAISES))
    assert output.count("ran out of memory") == output.count("Step 5 is skipped") == 1
    assert [row["step"] for row in space.rows() if row.get("skipped")] == [6]


def test_a_remedy_that_cannot_be_stored_stops_several_ranks_and_loses_nothing(space):
    output = space.fit("trainer=mine:WithoutRemedies", faults(NAN_RAISES), status=1)
    assert "cannot be stored in" in output
    assert (space.events("restart"), space.saved_steps()) == ([], [5])
    (space.run / "remedies").unlink()
    space.write("mine.py", "from subjects import Faulty\nclass WithoutRemedies(Faulty): pass")
    assert "Resuming from step 5" in space.fit("trainer=mine:WithoutRemedies", faults(NAN_RAISES))


def test_one_rank_applies_such_a_remedy_and_says_that_it_is_not_stored(space):
    output = space.fit("trainer=mine:WithoutRemedies", "run.devices=1", faults(NAN_RAISES))
    assert "a restart would forget it" in output
    assert [row["step"] for row in space.rows() if row.get("skipped")] == [6]


def test_another_experiment_in_an_empty_run_forgets_them(space, clean):
    space.fit(faults("raise@step:0:always"), "run.max_restarts=0", status=1)
    assert RunFolder(space.run).remedies().add(PlannedSkip(3, "NaN", "")) == ""
    space.fit()
    space.assert_same_as(clean)


@pytest.mark.parametrize("seed", range(5))
def test_what_several_processes_add_is_read_back_once(tmp_path, seed):
    draw, folder = random.Random(seed), RunFolder(tmp_path)
    stalls = [StalledSample("train", draw.randrange(6), draw.randrange(3)) for _ in range(12)]
    older = draw.randrange(len(stalls))
    for stall in stalls[:older]:  # as the first release stored them
        folder.events().record("sample_stalled", 0, "", **vars(stall))
    folder.events().record("skip", 3, "An ordinary skip is not a remedy.")
    writers = [folder.remedies() for _ in range(3)]
    for stall in stalls[older:]:
        assert draw.choice(writers).add(stall) == ""
        folder.events().record("sample_stalled", 0, "", **vars(stall))
    twice = {(s.sample, s.epoch) for s in stalls if stalls.count(s) > 1}
    expected = {sample: min(e for s, e in twice if s == sample) for sample, _ in twice}
    for remedies in (*writers, folder.remedies()):
        assert (remedies.all(StalledSample), remedies.all(PlannedSkip)) == (stalls, [])
        assert samples_to_avoid(remedies, "train") == expected
        assert samples_to_avoid(remedies, "val") == {}


@pytest.mark.parametrize("content", ["", json.dumps({"version": 2, "kind": "skip"})])
def test_a_damaged_or_newer_remedy_is_refused_by_name(tmp_path, content):
    RunFolder(tmp_path).remedies().prepare()
    (tmp_path / "remedies" / "1.json").write_text(content)
    with pytest.raises(ConfigError, match=r"1\.json is damaged, or was written by a newer"):
        RunFolder(tmp_path).remedies().all(PlannedSkip)


def test_a_remedy_that_cannot_be_read_for_a_moment_is_not_called_damaged(tmp_path):
    remedies, skip = RunFolder(tmp_path).remedies(), PlannedSkip(3, "NaN", "")
    RunFolder(tmp_path).remedies().add(skip)
    (file,) = (tmp_path / "remedies").glob("*.json")
    file.rename(tmp_path / "away")
    file.mkdir()
    with pytest.raises(IsADirectoryError):
        remedies.all(PlannedSkip)
    file.rmdir()
    (tmp_path / "away").rename(file)
    assert remedies.all(PlannedSkip) == [skip]


def test_a_remedy_that_is_only_in_memory_and_in_the_log_counts_once(tmp_path):
    (tmp_path / "remedies").touch()
    folder, stall = RunFolder(tmp_path), StalledSample("train", 4, 0)
    remedies = folder.remedies()
    assert "cannot be stored" in remedies.add(stall)
    folder.events().record(stall.kind, 0, "", **vars(stall))
    assert remedies.all(StalledSample) == [stall]
