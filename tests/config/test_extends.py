"""A config that extends others. tests/report/test_trackers.py trains one, through kills."""

import json
import random
import sys
from dataclasses import dataclass

import pytest
import yaml
from omegaconf import OmegaConf

from robusttrain import ConfigError, load_config
from robusttrain.config.loading import plain, run_dir_of, to_yaml, with_options
from robusttrain.config.locate import import_named


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    yield write
    sys.modules.pop("beside", None)


def random_options(rng, depth=0):
    """A key's first letter gives its kind, since OmegaConf cannot merge a list with a mapping."""
    tree = {}
    for name in rng.sample(["map1", "map2", "list1", "value1", "value2"], rng.randint(1, 4)):
        if rng.random() < 0.15:
            tree[name] = None
        elif name.startswith("map") and depth < 2:
            tree[name] = random_options(rng, depth + 1)
        elif name.startswith("list"):
            tree[name] = [
                rng.choice([1, "b", {"c": rng.random()}]) for _ in range(rng.randrange(3))
            ]
        else:
            tree[name] = rng.choice([rng.randrange(9), rng.random(), True, "a", "${run.seed}"])
    return tree


def test_merging_agrees_with_omegaconf_and_each_value_keeps_its_line(write):
    rng = random.Random(0)
    for _ in range(15):
        trees, texts = [], {}
        is_chain = rng.random() < 0.5
        for index in range(count := rng.randint(2, 4)):
            freeze = {rng.choice("abc"): rng.choice([None, index])}
            tree = {"options": random_options(rng), "train": {"freeze": freeze}}
            trees.append(
                tree | ({"run": {"seed": index}} if rng.random() < 0.5 or not index else {})
            )
            bases = [f"{n}.yaml" for n in range(index)]
            link = bases[-1:] if is_chain else bases * (index == count - 1)
            texts[f"{index}.yaml"] = yaml.dump({"extends": link, **trees[-1]})
        write(texts)
        config = load_config(f"{count - 1}.yaml")
        expected = OmegaConf.to_container(OmegaConf.merge(*trees), resolve=True)
        assert plain(config.options) == expected["options"]
        assert config.train.freeze == expected["train"]["freeze"]
        for name, value in config.train.freeze.items():
            file, line = config.source.origins[f"train.freeze.{name}"].place.split(", line ")
            assert yaml.safe_load(texts[file].splitlines()[int(line) - 1]) == {name: value}


@pytest.mark.parametrize(
    ("base", "child", "expected"),
    [
        ("train: {epochs: 3}", "train: {steps: 5}", {"train.steps": 5, "train.epochs": None}),
        ("train: {batch_size: 3}", "train: {batch_size_per_device: 5}", {"train.batch_size": None}),
        ("eval: {every_steps: 3}", "eval: {every_epochs: 5}", {"eval.every_steps": None}),
        ("train: {epochs: 3}", "train: {steps: null}", {"train.epochs": 3}),
        ("train: {freeze: {a: 1}}", "train: {freeze: {}}", {"train.freeze": {}}),
        ("optim: {lr: 3}", "optim:\n  # lr: 5", {"optim.lr": 3}),
        ("optim: {lr: 3}", "optim: {}", {"optim.lr": 3}),
        ("optim: {lr: 3}", "optim: null", {"optim.lr": 0.001}),
        ("optim: {clip_norm: 3}", "optim: {clip_norm: null}", {"optim.clip_norm": None}),
        ("optim: {lr: oops}", "optim: {lr: 5}", {"optim.lr": 5}),
        ("eval: {monitor: 1.10}", "eval: {patience: 5}", {"eval.monitor": "1.10"}),
        ("eval: {monitor: 1.10}", "eval: {monitor: 1.1}", {"eval.monitor": "1.1"}),
        ("log: {mlflow: mine}", "log: {mlflow: false}", {"log.mlflow": None}),
    ],
)
def test_what_the_child_replaces(write, base, child, expected):
    write({"base.yaml": base, "child.yaml": f"extends: base.yaml\n{child}"})
    tree = plain(load_config("child.yaml"))
    assert {key: tree[key.split(".")[0]][key.split(".")[1]] for key in expected} == expected


def test_a_shared_base_does_not_undo_an_earlier_file(write):
    write(
        {
            "parts/base.yaml": "optim: {lr: 1}\ntrain: {epochs: 1}\neval: {every_epochs: 1}",
            "parts/fast.yaml": "extends: base\noptim: {lr: 2}",
            "parts/long.yaml": "extends: base.yaml\ntrain: {steps: 3}",
            "mine/child.yaml": "extends: [../parts/fast.yaml, ../parts/long.yaml]",
        }
    )
    config = load_config("mine/child.yaml", ["eval.every_steps=4"])
    assert (config.optim.lr, config.train.steps, config.train.epochs) == (2, 3, None)
    assert (config.eval.every_steps, config.eval.every_epochs) == (4, None)
    assert load_config({"extends": "parts/fast.yaml"}).optim.lr == 2


@pytest.mark.parametrize("name", ["deeplab", "configs/deeplab.yaml"])
def test_a_built_in_config_is_extended_and_stored_whole(write, name):
    write({"mine/deeplab.yaml": f"extends: {name}\ntrain: {{steps: 7}}"})
    stored = to_yaml(load_config("mine/deeplab.yaml"))
    assert stored == to_yaml(load_config("deeplab", ["train.steps=7"]))


@pytest.mark.parametrize(
    ("base", "child", "said"),
    [
        ("optim:\n  lrr: 1", "optim: {lr: 1}", r"^a/base.yaml, line 2: optim.lrr is not a known"),
        ("optim:\n  lr: 1", "\noptim: {lrr: 1}", r"^child.yaml, line 3: optim.lrr is not a known"),
        ("\n\noptim: {lr: -1}", "optim: {momentum: 0}", r"^a/base.yaml, line 3: optim.lr must be"),
        ("optim: {lr: 1}", "optim:\n  lr: fast", r"^child.yaml, line 3: optim.lr must be a number"),
        ("options:\n  size: big", "", r"^a/base.yaml, line 2: options.size must be a whole"),
        ("optim:\n\tlr: 1", "", r"^a/base.yaml, line 2: is not valid YAML"),
        ("\noptim:\n  lr: ${no.key}", "", r"^a/base.yaml, line 3: optim.lr cannot be resolved"),
        ("train:\n  steps: 1\n  epochs: 1", "", r"^a/base.yaml, line 2: train.steps and train.ep"),
        ("version: 2", "", r"^a/base.yaml, line 1: version is 2"),
        ("\ntrainer: nowhere:Net", "", r"^a/base.yaml, line 2: trainer names the module nowhere"),
        ("\nextends: no.yaml", "", r"^a/base.yaml, line 2: .* no config file a/no.yaml. Give its"),
        ("extends:\n- deeplab\n- no.yaml", "", r"^a/base.yaml, line 3: extends.1 names no.yaml"),
        ("extends: child.yaml", "", r"^a/base.yaml, line 1: .* folder: write ../child.yaml"),
        ("extends: ../child.yaml", "", r"line 1: .*: child.yaml -> a/base.yaml -> child.yaml"),
        ("extends: {a: b}", "", r"^a/base.yaml, line 1: extends is .* Write a file's path"),
        ("extends: ${oc.env:HOME}", "", r"^a/base.yaml, line 1: .* without \$\{...\}"),
        ("extend: b.yaml", "", r"^a/base.yaml, line 1: .* Did you mean extends\?"),
        ("optim:\n  extends: b.yaml", "", r"^a/base.yaml, line 2: .* line that is not indented"),
        pytest.param("#" * 2**21, "", r"a/base.yaml: is 2.0 MiB, over the limit", id="large"),
    ],
)
def test_an_error_gives_its_own_file_and_line(write, base, child, said):
    @dataclass
    class Options:
        size: int = 1

    write({"a/base.yaml": base, "child.yaml": f"extends: a/base.yaml\n{child}"})
    with pytest.raises(ConfigError, match=said):
        import_named(with_options(load_config("child.yaml"), Options))


def test_a_chain_has_a_limit(write):
    write({f"{n}.yaml": f"extends: {n + 1}.yaml" for n in range(32)} | {"32.yaml": ""})
    load_config("1.yaml")
    with pytest.raises(ConfigError, match=r"^31.yaml, line 1: extends brings in more than 32"):
        load_config("0.yaml")


@pytest.mark.parametrize(
    ("written", "child", "expected"),
    [
        ("null", "", "runs/child"),
        ("out", "", "runs/child"),
        ("out", "run: {dir: out}", "out"),
        ("out-${run.seed}", "", "runs/child"),
        ("out-${run.seed}", "run: {seed: 0}", "runs/child"),
        ("out-${run.seed}", "run: {seed: 1}", "runs/child"),
        ("out-${run.seed}", "run: {seed: 2}", "out-2"),
        ("${oc.env:OUT}/base", "", "runs/child"),
        ("${oc.env:OUT}", "", "given"),
    ],
)
def test_a_child_stays_out_of_its_bases_folders(
    write, monkeypatch, caplog, written, child, expected
):
    monkeypatch.setenv("OUT", "given")
    files = {"first.yaml": f"run:\n  dir: {written}", "base.yaml": "extends: first\nrun: {seed: 1}"}
    write(files | {"child.yaml": f"extends: base\n{child}"})
    assert run_dir_of(load_config("child.yaml")) == expected
    is_dropped = written != "null" and expected == "runs/child"
    assert ("first.yaml, line 2: run.dir is not inherited" in caplog.text) == is_dropped


@pytest.mark.parametrize(("child", "where"), [("", "a"), ("trainer: beside:where", "b")])
def test_the_trainer_is_found_beside_the_file_that_names_it(write, child, where):
    write({f"{folder}/beside.py": f"where = {folder!r}" for folder in "ab"})
    write({"a/base.yaml": "trainer: beside:where", "b/child.yaml": f"extends: ../a/base\n{child}"})
    assert import_named(load_config("b/child.yaml")) == where


@pytest.mark.parametrize("base", ["download", "download/config.yaml", "download/inner/base.yaml"])
def test_a_downloaded_run_lends_its_settings_and_not_its_code(write, tmp_path, base):
    stored = "trainer: beside:where\nrun: {dir: download}\noptim: {lr: 3}"
    write({"download/run.json": json.dumps({"version": 1}), "child.yaml": f"extends: {base}"})
    write({"download/config.yaml": stored, "download/inner/base.yaml": stored})
    write({"download/beside.py": "where = 1", "download/inner/beside.py": "where = 2"})
    config = load_config("child.yaml")
    assert (config.optim.lr, run_dir_of(config)) == (3, "runs/child")
    with pytest.raises(ConfigError, match="add trainer=beside:where to the command"):
        import_named(config)
    assert "beside" not in sys.modules
    assert import_named(load_config("child.yaml", ["trainer=beside:where"])) == 1
    assert [path for path in sys.path if "download" in path[len(str(tmp_path)) :]] == sys.path[-1:]
    write({"download/config.yaml": "extends: inner/base.yaml"})
    with pytest.raises(ConfigError, match="line 1: extends cannot be used inside a run folder"):
        load_config("download")


def test_an_entry_that_a_child_adds_to_a_mapping_has_its_own_line_and_null_takes_one_out(write):
    write({"base.yaml": "optim:\n  lr_multipliers: {body: 0.1, head: 2}"})
    child = "extends: base.yaml\noptim:\n  lr_multipliers:\n    head: "
    for wrong in ("fast", "-1", ""):
        write({"child.yaml": child + wrong})
        with pytest.raises(ConfigError, match=r"^child.yaml, line 4: optim.lr_multipliers must"):
            load_config("child.yaml")
    write({"child.yaml": child + "null"})
    assert load_config("child.yaml").optim.lr_multipliers == {"body": 0.1}
