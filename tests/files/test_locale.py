"""Under an ASCII locale, files with Chinese names are not called damaged."""

import pytest
from harness import PYTHON
from PIL import Image

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TRAINER = """
from subjects import Squares, Toy

class Listed(Squares):
    def __getitem__(self, index):
        if index == 3:
            open("\\u732b.png", "rb").close()
        return super().__getitem__(index)

class Mine(Toy):
    def build_dataset(self, split):
        return Listed(8, False)
"""


def assert_locale_is_named(output):
    assert "locale's encoding is ascii (LC_ALL=C" in output
    assert "PYTHONUTF8=1" in output
    assert "Traceback" not in output


@pytest.mark.cold
def test_a_users_dataset_stops_with_the_locale_and_drops_nothing(space):
    space.write("mine.py", TRAINER)
    space.write("猫.png", "")
    job = space.start("trainer=mine:Mine", "run.devices=1", env=ASCII)
    assert_locale_is_named(job.finish(2))
    assert not space.events("bad_sample")


@pytest.mark.cold
def test_a_recipes_scan_names_the_locale(space):
    for folder in ("images", "masks"):
        (space.folder / "data" / folder).mkdir(parents=True)
        for name in ("猫", "dog"):
            Image.new("L", (8, 8)).save(space.folder / "data" / folder / f"{name}.png")
    scan = "from robusttrain.vision.datasets import cache, walk; "
    scan += "cache.cached_scan('masks', walk.list_files('data'), None, lambda: cache.Scan({}))"
    output = space.launch([PYTHON[0], "-c", scan], env=ASCII).finish(1)
    assert_locale_is_named(output.splitlines()[-1])
    space.launch([PYTHON[0], "-c", scan], env=ASCII | {"PYTHONUTF8": "1"}).finish()
