"""Several validation sets, and a test split."""

import json
import shutil

import pytest
import subjects
import torch
from engine.named_sets import SIZES, TEST, Named, Shifted
from harness import PYTHON, faults, shared_run
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import IterableDataset, TensorDataset, random_split

from robusttrain import ConfigError, DataError
from robusttrain.checkpoint.weights import read_weights
from robusttrain.engine import direction
from robusttrain.report.html import write_report

SHORT = "train.steps=4", "eval.every_steps=2", "log.tensorboard=false"
NAMED = "trainer=engine.named_sets:Named", *SHORT


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return shared_run(
        tmp_path_factory, "named-sets", "trainer=engine.named_sets:WithMetrics", *SHORT
    )


def accuracy(weights, size, first):
    net = subjects.new_net().eval()
    net.load_state_dict(load_file(weights))
    images, masks, _ = torch.utils.data.default_collate(
        [Shifted(size, first)[i] for i in range(size)]
    )
    return float((net(images)[0].argmax(1) == masks).sum() / (masks != subjects.IGNORE).sum())


def without_sums(rows):
    return [
        {k: v for k, v in row.items() if not k.endswith(("/early", "/a", "/b"))} for row in rows
    ]


def test_each_set_is_scored_alone_and_each_sample_once(two_ranks, make, space):
    last = two_ranks.rows()[-1]
    for name, (size, first) in SIZES.items():
        expected = accuracy(two_ranks.run / "model.safetensors", size, first)
        assert last[f"val/{name}/accuracy"] == pytest.approx(expected)
        assert (last[f"val/{name}/seen"], last[f"val/{name}/in_order"]) == (size, 1)
    make(*SHORT, kind=Named).fit()
    torch.testing.assert_close(space.rows(), without_sums(two_ranks.rows()), rtol=0, atol=1e-6)


def test_torchmetrics_objects_hold_one_set_at_a_time(two_ranks):
    sums = {f"val/{name}": sum(range(first, first + n)) for name, (n, first) in SIZES.items()}
    for row in two_ranks.rows()[1::2]:
        for key in ("early", "a", "b"):
            assert {label: row[f"{label}/{key}"] for label in sums} == sums
    for rank in (0, 1):
        seen, names = json.loads((two_ranks.folder / f"hook-{rank}.json").read_text())
        assert seen == sums
        assert names == [name for name in two_ranks.rows()[-1] if name.startswith("val/")]
    assert (
        sum("sees only the last set" in one["message"] for one in two_ranks.events("notice")) == 1
    )


def test_a_kill_in_the_second_set_gives_the_same_rows(two_ranks, space):
    space.fit(*NAMED, faults("SIGKILL@top:2:1"))
    assert len(space.events("restart")) == 1
    assert space.rows() == without_sums(two_ranks.rows())
    for file in ("model.safetensors", "best.safetensors"):
        torch.testing.assert_close(*(load_file(one.run / file) for one in (space, two_ranks)))


def test_a_bad_sample_is_left_out_of_its_own_set_only(space):
    specs = "SIGSEGV@val:203:always", "raise@val:101:always", "raise@val:201:always"
    output = space.fit(*NAMED, "run.devices=1", "train.steps=2", faults(*specs))
    row = space.rows()[-1]
    assert [row[f"val/{name}/seen"] for name in SIZES] == [6, 3, 1]
    assert [row.get(f"val/{name}/unreadable") for name in SIZES] == [1, 2, None]
    assert "val/errors sample 1, val/top sample 1, val/top sample 3" in output


class Scripted(Named):
    def summarize(self, totals):
        values = {"val/errors": [0.2, 0.5, 0.4, 0.3], "val/top": [0.9, 0.8, 0.7, 0.75]}
        value = values.get(self.eval_set, [0] * 4)[self.step - 1]
        return {"accuracy": value, "hd95": value}


@pytest.mark.parametrize(
    ("monitor", "best", "end"), [("null", 2, 3), ("accuracy", 2, 3), ("val/top/hd95", 3, 4)]
)
def test_the_monitored_metric_is_taken_by_its_name_and_not_its_sets(make, monitor, best, end):
    settings = "eval.every_steps=1", "eval.patience=1", f"eval.monitor={monitor}"
    trainer = make(*SHORT, *settings, kind=Scripted)
    trainer.fit()
    assert (read_weights(trainer.run_dir / "best.safetensors").step, trainer.step) == (best, end)


def test_a_class_is_not_taken_for_a_set():
    assert direction.known_mode(direction.asked_for("loss/iou", ["val"])) == "min"
    assert direction.known_mode(direction.asked_for("loss/iou", ["val/a", "val/loss"])) == "max"


def test_a_resume_names_the_set_that_changed_and_forgets_another_sets_best(make, space):
    class Listed(Scripted):
        names, size = ["top", "errors"], 5

        def build_dataset(self, split):
            sets = super().build_dataset(split)
            if split == "val":
                sets = {
                    name: (sets | {"top": Shifted(self.size, 200)})[name] for name in self.names
                }
            return sets

    settings = *SHORT, "eval.every_steps=1", "checkpoint.every_steps=1", faults("raise@step:1")
    with pytest.raises(KeyError):
        make(*settings, kind=Listed).fit()
    Listed.names, Listed.size = ["errors", "top"], 4
    make(*settings, kind=Listed).fit()
    assert ["The val/top data" in one["message"] for one in space.events("changed")] == [True]
    assert "now follow val/errors/accuracy" in space.events("warning")[-1]["message"]
    assert read_weights(space.run / "best.safetensors").step == 2


def returning(kind=subjects.Toy, **by_split):
    class Returning(kind):
        def build_dataset(self, split):
            return by_split[split] if split in by_split else super().build_dataset(split)

    return Returning


def test_a_dict_with_integer_keys_is_still_a_dataset(make):
    samples = {index: Shifted(3, 0)[index] for index in range(3)}
    assert make(kind=returning(val=samples)).evaluate()["val/seen"] == 3


@pytest.mark.parametrize(
    ("sets", "setting", "message"),
    [
        ({"val": [Shifted(2, 0)]}, "", "a list of datasets without names. Return a dict"),
        ({"val": {2020: Shifted(2, 0)}}, "", "a dict of datasets without names"),
        ({"val": {"a/b": Shifted(2, 0)}}, "", "named 'a/b'.*without a slash"),
        ({"val": {"a": 3}}, "", "returned int for a. Return a Dataset"),
        ({"train": {"a": Shifted(9, 0)}}, "", "returned dict. Return a Dataset"),
        ({"val": {"a": Shifted(2, 0)}}, "eval.monitor=b/seen", "one of: val/a/accuracy"),
    ],
)
def test_wrong_sets_are_refused_with_the_fix(make, sets, setting, message):
    with pytest.raises(ConfigError, match=message):
        make("train.steps=1", *filter(None, [setting]), kind=returning(**sets)).fit()


def test_a_set_without_a_readable_sample_is_named(make):
    sets = {"a": Shifted(2, 0), "none": None, "b": Shifted(1, 7, ["raise@val:7:always"])}
    with pytest.raises(DataError, match=r"No val/b sample could be scored.*leave b out"):
        make(kind=returning(val=sets)).evaluate()


def test_one_flag_scores_the_test_split_and_changes_nothing_else(two_ranks, space):
    class_name = "engine.named_sets:Named"
    shutil.copytree(two_ranks.run, space.run)
    for file in (space.run / "config.yaml", space.run / "run.json"):
        file.write_text(file.read_text().replace("engine.named_sets:WithMetrics", class_name))
    kept = {f: f.read_bytes() for f in space.run.rglob("*") if f.suffix in (".pt", ".safetensors")}
    output = space.launch([*PYTHON, "eval", "run", "--split", "test"]).finish()
    assert "2 ranks" in output
    *rows, row = space.rows()
    expected = pytest.approx(accuracy(space.run / "model.safetensors", *TEST))
    scores = {"test/accuracy": expected, "test/seen": 6, "test/in_order": 1}
    assert row == {"step": 4, "eval": True, **scores}
    assert rows == two_ranks.rows()
    assert {file: file.read_bytes() for file in kept} == kept
    write_report(space.run)
    validation, _, test = (space.run / "report.html").read_text().partition('id="test-scores"')
    assert "<dt>val/top/accuracy</dt>" in validation
    assert "test/accuracy" in test
    assert "test/accuracy" not in validation


class Stream(IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return (Shifted(4, self.first)[index] for index in range(4))


def generated(size):
    return TensorDataset(
        torch.rand(size, 3, 6, 6).double(), torch.ones(size, 6, 6), torch.ones(size)
    )


def pictures(shade):
    return [(Image.new("L", (2, 2), shade + index), index) for index in range(4)]


class Forgetful(subjects.Toy):
    def build_dataset(self, split):
        return self.make(split)

    def eval_batch(self, model, batch):
        return {"samples": len(batch)}

    def summarize(self, totals):
        return totals

    def on_eval_end(self, metrics):
        assert metrics["val/samples"] == metrics["test/samples"]

    @staticmethod
    def collate(samples, split):
        return {"val": list(range(len(samples)))}[split]


def forgetful(make):
    return type("Forgetful", (Forgetful,), {"make": staticmethod(make)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: Shifted(9, 0) if s == "train" else Shifted(4, 9), "same samples as the val set"),
        (lambda s: subjects.Squares(4 if s == "val" else 9, s == "train"), "as the train set"),
        (lambda s: generated(9 if s == "train" else 4), "same samples as the val set"),
        (lambda s: Stream(0 if s == "train" else 4), "same samples as the val set"),
        (lambda s: pictures(0 if s == "train" else 4), "same samples as the val set"),
        (lambda s: Stream(0) if s == "train" else {"a": Shifted(4, 9)}, "as the val/a set"),
        (lambda s: {"train": Shifted(9, 0), "val": None}[s], r"raised KeyError\('test'\)"),
    ],
)
def test_a_trainer_that_knows_no_test_split_is_refused(make, build, message):
    with pytest.raises(ConfigError, match=f'{message}.*Add a branch for "test"'):
        make("eval.split=test", kind=forgetful(build)).evaluate()


@pytest.mark.parametrize("build", [lambda first: Shifted(4, first), Stream, pictures])
def test_a_test_split_of_the_same_length_raises_no_alarm(make, space, build):
    firsts = {"train": 0, "val": 10, "test": 20}
    kind = forgetful(lambda s: Shifted(9, 0) if s == "train" else build(firsts[s]))
    assert make("eval.split=test", kind=kind).evaluate() == {"test/samples": 4}
    assert not space.events("warning")


def test_a_test_split_that_is_knowingly_the_validation_set_is_pointed_out(make, space):
    class Knowing(subjects.Toy):
        def build_dataset(self, split):
            return Shifted(4, 9) if split in ("val", "test") else Shifted(9, 0)

    assert make("eval.split=test", kind=Knowing).evaluate()["test/seen"] == 4
    assert "not a score on unseen data" in space.events("warning")[0]["message"]
    with pytest.raises(ConfigError, match=r"eval.split is train.*another name"):
        make("eval.split=train", kind=Knowing).evaluate()


def split_at_random(seed=None, firsts=(0, 0, 0)):
    class Splitting(subjects.Toy):
        def build_dataset(self, split):
            place = ["train", "val", "test"].index(split)
            generator = torch.Generator().manual_seed(seed) if seed else torch.default_generator
            whole = Shifted(40, firsts[place])
            whole.files = [f"{firsts[place] + index}.png" for index in range(40)]
            return random_split(whole, [20, 10, 10], generator)[place]

    return Splitting


def test_a_random_split_that_differs_between_the_splits_is_pointed_out(make, space):
    for harmless in (split_at_random(seed=1), split_at_random(firsts=(0, 40, 80))):
        make("eval.split=test", kind=harmless).evaluate()
    assert not space.events("warning")
    make("eval.split=test", kind=split_at_random()).evaluate()
    assert "10 samples of the test set are trained on too" in space.events("warning")[0]["message"]
    make("train.steps=1", kind=split_at_random()).fit()
    assert "samples of the val set are trained on too" in space.events("warning")[1]["message"]
