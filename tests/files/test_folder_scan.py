"""The folder walk, the scan cache, packed strings and the seeded split."""

import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from robusttrain import DataError
from robusttrain.vision.datasets.cache import Scan, cached_scan
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.split import hold_out
from robusttrain.vision.datasets.walk import list_files


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    return root


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUSTTRAIN_CACHE", str(tmp_path / "cache"))
    return touch(tmp_path / "data", "a.png", "sub/b.png")


def test_litter_and_runs_are_passed_over(data):
    touch(data, ".DS_Store", "._a.png", "__MACOSX/a.png", ".git/x", "sub/Thumbs.db")
    touch(data, "runs/one/run.json", "runs/one/config.yaml", "runs/one/logs/0.txt")
    assert list_files(data).names == ["a.png", "sub/b.png"]


def test_links_are_followed_but_not_in_circles(data, tmp_path):
    (data / "more").symlink_to(touch(tmp_path / "other", "c.png"))
    (data / "sub/loop").symlink_to(data)
    (data / "up").symlink_to(tmp_path)
    (data / "gone.png").symlink_to(tmp_path / "nowhere")
    os.mkfifo(data / "pipe.png")
    files = list_files(data)
    assert files.names == ["a.png", "more/c.png", "sub/b.png"]
    assert [entry.split()[0] for entry in files.skipped] == ["gone.png"]


def test_nesting_has_a_limit(data):
    assert len(list_files(touch(data, "d/" * 32 + "c.png")).names) == 3
    with pytest.raises(DataError, match="more than 32 folders deep"):
        list_files(touch(data, "d/" * 33 + "c.png"))


def counting_scanner():
    calls = []

    def scan(root, settings=None):
        def make():
            calls.append(1)
            return Scan({"call": len(calls)}, {"sizes": np.arange(3)})

        result = cached_scan("test", list_files(root), settings, make)
        assert result.arrays["sizes"].tolist() == [0, 1, 2]
        return result.facts["call"]

    return scan


def test_a_scan_is_repeated_only_after_a_change(data, tmp_path):
    scan = counting_scanner()
    assert [scan(data), scan(data), scan(data, "other"), scan(data)] == [1, 1, 2, 1]
    os.utime(data / "a.png", ns=(1, 1))
    assert scan(data) == 3
    (data / "a.png").write_text("longer")
    os.utime(data / "a.png", ns=(1, 1))
    assert scan(data) == 4
    (data / "a.png").rename(data / "c.png")
    assert [scan(data), scan(data)] == [5, 5]
    for stored in (tmp_path / "cache").rglob("*.npz"):
        stored.write_bytes(stored.read_bytes()[:200])
    assert [scan(data), scan(data)] == [6, 6]


def test_an_unusable_cache_folder_is_replaced_or_done_without(data, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUSTTRAIN_CACHE", str(data / "a.png" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    scan = counting_scanner()
    assert [scan(data), scan(data)] == [1, 1]
    monkeypatch.setattr(tempfile, "tempdir", str(data / "a.png"))
    assert [scan(data), scan(data)] == [2, 3]


def test_one_process_scans_and_the_others_wait_for_it(data, tmp_path):
    script = """
import os, pathlib, sys, time
from robusttrain.vision.datasets.cache import Scan, cached_scan
from robusttrain.vision.datasets.walk import list_files

def scan():
    while len(list(arrived.iterdir())) < 3:
        time.sleep(0.01)
    time.sleep(0.2)
    return Scan({"by": os.getpid()})

arrived = pathlib.Path(sys.argv[2])
(arrived / str(os.getpid())).touch()
print(cached_scan("test", list_files(sys.argv[1]), None, scan).facts["by"])
"""
    (tmp_path / "arrived").mkdir()
    command = [sys.executable, "-c", script, data, tmp_path / "arrived"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    scanners = {int(rank.communicate(timeout=120)[0]) for rank in ranks}
    assert len(scanners) == 1


def test_threads_keep_the_order():
    assert list(map_with_progress(str, range(1300), "Test")) == [str(n) for n in range(1300)]


def test_packed_strings_give_back_what_went_in():
    strings = ["", "a b", "细胞/1.png", os.fsdecode(b"\xcd\xbc.png")]
    packed = pickle.loads(pickle.dumps(PackedStrings(strings)))
    assert list(PackedStrings.from_arrays(packed.to_arrays("x"), "x")) == strings
    assert packed[-1] == strings[-1]
    with pytest.raises(IndexError):
        packed[4]


def test_the_split_survives_reordering_and_new_files():
    names = np.array([f"{number}.png" for number in range(220)])
    before = set(names[:200][hold_out(names[:200], 0.2)])
    assert len(before) == 40
    assert set(names[199::-1][hold_out(names[199::-1], 0.2)]) == before
    assert len(set(names[hold_out(names, 0.2)]) & before) >= 36


@pytest.mark.parametrize(
    ("count", "fraction", "held"), [(0, 0.2, 0), (1, 0.2, 0), (2, 0.01, 1), (3, 0.99, 2), (9, 0, 0)]
)
def test_both_sides_of_the_split_get_an_image(count, fraction, held):
    assert hold_out([str(number) for number in range(count)], fraction).sum() == held


def test_making_one_demo_set_leaves_the_other_alone():
    from robusttrain.vision.datasets.boxes import demo as boxes
    from robusttrain.vision.datasets.masks import demo as masks

    first, second = masks.demo_folder(), boxes.demo_folder()
    assert (first / "classes.txt").exists()
    assert (second / "train.json").exists()
