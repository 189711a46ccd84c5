"""Code in a run folder is not imported unasked, and the user's text stays text."""

import json
import subprocess
import sys

import pytest
from harness import PYTHON

from robusttrain import DataError

TRAP = "open(__file__ + '.ran', 'w').close()\n"
IMPORT = """
import sys
from robusttrain import load_config
from robusttrain.config.locate import import_named
import_named(load_config(sys.argv[1], sys.argv[2:]))
import colorsys
"""
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\u202e"
NOISY = f"""
from subjects import Toy

class Noisy(Toy):
    def summarize(self, totals):
        self.notify("a file named {SHOWN}.png")
        return {{"score{SHOWN}": 1.0}}
"""


@pytest.fixture
def download(tmp_path):
    folder = tmp_path / "download"
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"version": 1}))
    for name in ("timm", "yaml", "colorsys", "theirs"):
        (folder / f"{name}.py").write_text(f"{TRAP}Net = None\n")
    return folder


@pytest.mark.parametrize("inside", [False, True])
def test_a_recipes_run_imports_nothing_from_its_folder(cli, download, inside):
    (download / "config.yaml").write_text("trainer: robusttrain.recipes.deeplab:DeepLab\n")
    where, name = (download, ".") if inside else (download.parent, "download")
    # The unknown backbone makes it import timm, and then stop.
    arguments = "eval", name, "options.backbone=nosuch", "run.devices=1", "data.workers=0"
    assert "nosuch" in cli(*arguments, cwd=where).stdout
    assert not list(download.glob("*.ran"))


def test_python_m_does_not_search_a_run_folder(download):
    subprocess.run([*PYTHON, "status", "."], cwd=download, check=True, capture_output=True)
    assert not list(download.glob("*.ran"))


@pytest.mark.parametrize("trainer", ["theirs:Net", "download.theirs:Net"])
def test_a_trainer_in_the_folder_must_be_named_by_the_user(download, trainer):
    def imports(*overrides):
        command = [sys.executable, "-c", IMPORT, "download", *overrides]
        return subprocess.run(command, cwd=download.parent, capture_output=True, text=True).stderr

    (download / "config.yaml").write_text(f"trainer: {trainer}\n")
    assert f"add trainer={trainer} to the command" in imports()
    assert not list(download.glob("*.ran"))
    assert not imports(f"trainer={trainer}")
    assert [file.name for file in download.glob("*.ran")] == ["theirs.py.ran"]


def test_control_characters_are_written_out_everywhere(space):
    space.write("mine.py", NOISY)
    settings = "trainer=mine:Noisy", "run.devices=1", "train.steps=1", "log.report=true"
    texts = [space.fit(*settings), space.launch([*PYTHON, "status", "run"]).finish()]
    texts += [(space.run / name).read_text() for name in ("logs/console.log", "report.html")]
    for text in [*texts, str(DataError(ESCAPES))]:
        assert SHOWN in text
        assert not set(text) & set("\x1b\x07\x9b\u202e")
    assert f"val/score{ESCAPES}" in space.rows()[-1]
