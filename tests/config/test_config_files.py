"""Configs as people type them: what is accepted, what is refused, and what is stored."""

import random
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Literal

import pytest

from robusttrain import ConfigError, load_config
from robusttrain.config.loading import plain, to_yaml, with_options
from robusttrain.config.locate import outline_options
from robusttrain.rundir.folder import RunFolder

PLAIN = "trainer: my:Mine\noptions:\n  name: 细胞\ntrain:\n  steps: 5\noptim:\n  lr: 1e-3\n"
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from robusttrain.cli.main import main
sys.exit(main())
"""


@dataclass
class Options:
    name: str = ""
    names: list[str] = field(default_factory=list)
    size: int | Literal["auto"] = field(default="auto", metadata={"min": 1})
    rate: float = 0.0
    switch: bool = False


def loaded(tmp_path, content, *overrides):
    file = tmp_path / "my.yaml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return with_options(load_config(file, overrides), Options)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("gbk"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", " \t\n\n"),
        PLAIN.replace("  ", "\u00a0\u00a0"),
    ],
    ids=["BOM", "UTF-16", "GBK", "CRLF", "blanks", "pasted"],
)
def test_how_the_file_was_saved_changes_nothing(tmp_path, content):
    config = loaded(tmp_path, content)
    assert (config.options.name, config.train.steps, config.optim.lr) == ("细胞", 5, 0.001)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("optim:\n  lrr: 1", r"line 2: optim.lrr is not a known key. Did you mean optim.lr\?"),
        ("lr: 1", r"line 1: lr is not a known key. Did you mean optim.lr\?"),
        ("optim:\n  lr: fast", "line 2: optim.lr must be a number, but is 'fast'"),
        ("optim:\n  lr: .nan", "optim.lr must be a number"),
        ("train:\n  steps: 0", "train.steps must be at least 1"),
        ("train:\n  steps: 1.5", "train.steps must be a whole number"),
        ("train:\n  steps: true", "train.steps must be a whole number"),
        ("train: {steps: 1, epochs: 1}", "both set. Keep one"),
        ("train:\n  precision: fp8", "one of auto, fp32, bf16, fp16"),
        ("train: 5", "train is a section"),
        ("train:\n  steps: 1\n  steps: 2", "line 3: train.steps is given twice"),
        ("train:\n\tsteps: 1", "Indent with spaces"),
        ("train: {steps: 1", "is not valid YAML"),
        ("train.steps: 1", "write the section on one line"),
        ("options:\n  size: 0", "options.size must be at least 1"),
        ("options:\n  sise: 1", r"Did you mean options.size\?"),
        ('options:\n  name: "C:\\new"', "single quotes"),
        ("options:\n  name: ${options.name}", "refers to itself"),
        ("options:\n  name: !!python/name:os.system", "YAML tag"),
        ("options: &a {name: *a}", "alias"),
        ("trainer: Mine", "Write module:Class"),
        ("version: 2", "this robusttrain reads 1"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_its_fix(tmp_path, content, said):
    with pytest.raises(ConfigError, match=said) as refusal:
        loaded(tmp_path, content)
    assert "my.yaml" in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["deeplab", "optim.lrr=1"], "Did you mean optim.lr?"),
        (["deeplab", "options.output_stride=4"], "options.output_stride must be one of 8, 16"),
        (["deeplab", "options.data=nowhere"], "options.data is 'nowhere', which does not exist"),
        (["detector", "options.data=empty"], "options.data is 'empty', which is empty"),
        (["rtdetr", "options.augment.flipp=1"], "Did you mean options.augment.flip?"),
        (["deeplab", "lr"], "Write key=value"),
        (["missing.yaml"], "there is no such config file"),
    ],
)
def test_the_command_refuses_before_it_needs_torch(tmp_path, arguments, said):
    (tmp_path / "empty").mkdir()
    command = [sys.executable, "-c", WITHOUT_TORCH, "fit", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


OWN_TRAINER = """
from dataclasses import dataclass
from robusttrain import Trainer

@dataclass
class Base:
    inherited: int = 0

class Mine(Trainer):
    @dataclass
    class Options:
        size: int = open("executed", "w").write("")

class OddDefault(Trainer):
    @dataclass
    class Options:
        mode: Literal["a", "b"] = "auto"

class Derived(Trainer):
    @dataclass
    class Options(Base):
        size: int = 0
"""


def test_the_early_check_runs_none_of_the_users_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_TRAINER)
    config = load_config({"trainer": "own:Mine", "options": {"sise": 1}})
    with pytest.raises(ConfigError, match=r"Did you mean options.size\?"):
        with_options(config, outline_options(config))
    assert not (tmp_path / "executed").exists()
    assert outline_options(load_config({"trainer": "own:Derived"})) is None


def test_the_early_check_accepts_a_default_that_is_not_among_the_choices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_TRAINER)
    config = load_config({"trainer": "own:OddDefault", "options": {"mode": "auto"}})
    assert with_options(config, outline_options(config)).options.mode == "auto"


def test_another_experiment_is_refused_before_torch_and_before_any_write(tmp_path):
    (tmp_path / "own.py").write_text(OWN_TRAINER)
    (tmp_path / "my.yaml").write_text("trainer: own:Mine\nrun:\n  dir: run\n")
    folder = RunFolder(tmp_path / "run")
    folder.claim()
    folder.adopt(with_options(load_config(tmp_path / "my.yaml"), Options))
    folder.release()
    folder.checkpoint(3).touch()
    before = sorted(folder.path.rglob("*"))
    command = [sys.executable, "-c", WITHOUT_TORCH, "fit", "my.yaml", "optim.lr=0.5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count(": was ") == done.stderr.count("optim.lr: was 0.001, is now 0.5") == 1
    assert sorted(folder.path.rglob("*")) == before


def test_an_option_of_the_wrong_type_is_refused_and_the_corrected_command_runs(space):
    output = space.fit("run.devices=1", "options.size=many", status=2)
    assert "options.size must be a whole number, but is 'many'" in output
    assert "Traceback" not in output
    space.fit("run.devices=1", "train.steps=1")


@pytest.mark.parametrize("word", ["no", "010", "1.10", "1e3", "true", "2024_01", "[a]"])
def test_text_stays_as_it_was_typed(tmp_path, word):
    assert loaded(tmp_path, "", f"options.name={word}").options.name == word


def test_the_command_line_replaces_the_alternative_in_the_file(tmp_path):
    content = "train: {epochs: 3, batch_size: 4}"
    train = loaded(tmp_path, content, "train.steps=7", "train.batch_size_per_device=2").train
    assert (train.steps, train.epochs) == (7, None)
    assert (train.batch_size_per_device, train.batch_size) == (2, None)


def test_a_value_from_the_environment_is_used_and_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    config = loaded(tmp_path, "options:\n  name: ${oc.env:TOKEN}\n  rate: ${optim.lr}")
    assert (config.options.name, config.options.rate) == ("hunter2", 0.001)
    assert "hunter2" not in to_yaml(config)


@pytest.mark.parametrize("seed", range(3))
def test_a_stored_config_reads_back_as_it_was(tmp_path, seed):
    draw = random.Random(seed)
    pieces = ["no", "null", "1", ".", "e3", "-", " ", ": ", "#", "'", '"', "猫", "[", "~", "*"]

    def text():
        return "".join(draw.choices(pieces, k=draw.randrange(4)))

    for _ in range(20):
        options = {"name": text(), "names": [text(), text()], "rate": 10 ** draw.uniform(-20, 20)}
        config = with_options(load_config({"options": options}), Options)
        assert plain(loaded(tmp_path, to_yaml(config))) == plain(config)


@pytest.mark.parametrize("seed", range(3))
def test_a_mangled_file_is_read_or_refused_and_never_crashes(tmp_path, seed):
    draw, refused = random.Random(seed), 0
    for _ in range(150):
        content = bytearray(PLAIN.encode())
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.randrange(3)] = [draw.choice(b"\0\t\n :-[]{}&*!|>'\"%$?\xff")]
        try:
            loaded(tmp_path, bytes(content))
        except ConfigError as error:
            assert "my.yaml" in str(error)
            refused += 1
    assert 0 < refused < 150
