"""`train.continue_from`: a new run that goes on from another's checkpoint."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from harness import PYTHON, assert_close, faults, shared_run
from ordered import Sampled, seen_by_step
from safetensors.torch import load_file
from subjects import Faulty, Squares, Toy, new_net
from timm import scheduler as timm
from torch.optim import lr_scheduler as lr
from torch.utils.data import IterableDataset

from robusttrain import ConfigError, DataError
from robusttrain.optim import handover
from robusttrain.optim.schedule import Schedule

CONSTANT = ("optim.schedule=constant", "optim.warmup_steps=0", "log.tensorboard=false")
GO_ON = ("train.continue_from=run", "run.dir=next", "train.steps=20")
STORED = Path(__file__).parents[1] / "project"


def weights(run):
    return load_file(Path(run, "model.safetensors"))


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def training(run, after):
    """The rows without the scores, since the evaluations' cadence follows the length."""
    kept = (row for row in rows(run) if row["step"] > after)
    return [{key: row[key] for key in row if not key.startswith("val/")} for row in kept]


def checkpoint(run, which=max):
    return torch.load(which(Path(run).glob("checkpoints/*.pt")))


def contents(run):
    return {file: file.read_bytes() for file in Path(run).rglob("*") if file.is_file()}


def printed(output):
    return shlex.split(output.rpartition("run:\n")[2].splitlines()[0])


@pytest.fixture
def first(tmp_path_factory, space):
    """Ten steps on two ranks, in the workspace's `run`."""
    shutil.copytree(shared_run(tmp_path_factory, "constant", *CONSTANT).run, space.run)
    return space.run


def test_the_printed_command_goes_on_through_kills_and_equals_one_long_run(space, first):
    space.fit(*CONSTANT, "train.steps=20", "run.dir=whole")
    (space.folder / "run-2").mkdir()
    # The first kill is before the new run has a checkpoint of its own.
    strikes = faults("SIGKILL@build:0:1", "gate@step:12:0")
    command = printed(space.fit(*CONSTANT, "train.steps=20", strikes, status=2))
    before = contents(first)
    assert command[-3:] == [strikes, "train.continue_from=run", "run.dir=run-3"]
    job = space.launch([*PYTHON, *command[command.index("fit") :]])
    job.wait_at_gate()
    job.wait_for_text("train.steps: was 10, is now 20")
    job.kill()
    assert "restarting" in job.output
    assert contents(first) == before
    shutil.rmtree(first)
    job = space.launch([*PYTHON, *command[command.index("fit") :]])
    assert "Resuming from step 1" in job.finish()
    new, whole = space.folder / "run-3", space.folder / "whole"
    assert_close(weights(new), weights(whole), 0)
    assert training(new, 0) == training(whole, 10)


def test_the_printed_command_has_the_launcher_and_a_length_that_is_not_reached(space, first):
    launcher = ["sh", "-c", '"$@"; exit $?', "torchrun", *PYTHON, "fit", "run", "optim.lr=0.1"]
    space.write("mine.py", "class Faulty:\n  @dataclass\n  class Options:\n    pass")
    (first / "config.yaml").write_text("trainer: mine:Faulty\ntrain: {epochs: 4}")
    output = space.launch(launcher, env={"TORCHELASTIC_RUN_ID": "1"}).finish(2)
    wanted = ["train.epochs=8", "train.continue_from=run", "run.dir=run-2"]
    assert printed(output) == [*launcher, *wanted]


class Counting(Toy):
    """Its own state and a hook's lower rate shape the later steps."""

    seen = 0

    def build_scheduler(self, optimizer, total_steps):
        return None

    def on_step_end(self):
        self.seen += 1
        if self.seen == 4:
            self.optimizer.param_groups[0]["lr"] /= 2

    def compute_losses(self, model, batch):
        losses = super().compute_losses(model, batch)
        return {**losses, "size": losses["size"] * self.seen}


def test_a_chain_on_one_rank_equals_one_run_and_a_new_rate_replaces_a_hooks(make, capsys):
    make("train.epochs=4", "run.dir=whole", kind=Counting).fit()
    for _ in range(2):
        make("train.steps=5", kind=Counting).fit()
    assert "steps = 10\n  config.train.continue_from = 'run'" in capsys.readouterr().out
    make("train.epochs=3", *GO_ON[:2], kind=Counting).fit()
    file = "train.continue_from=next/checkpoints/step-00000009.pt"
    make("train.epochs=4", file, "run.dir=last", kind=Counting).fit()
    assert_close(weights("last"), weights("whole"), 0)
    assert rows("last")[-1]["lr"] == 0.005
    make("train.epochs=4", file, "run.dir=other", "optim.lr=0.02", kind=Counting).fit()
    assert rows("other")[-1]["lr"] == 0.02


def test_new_settings_act_as_in_a_plain_loop_and_the_epoch_is_finished(make, first, capsys):
    Path("seen").mkdir()
    new = ["optim.lr=0.003", "optim.betas=[0.8,0.9]", "optim.weight_decay=0.5"]
    new += ["optim.lr_multipliers={head: 2}", "optim.ema_decay=null", "train.batch_size=6"]
    trainer = make(*CONSTANT, *GO_ON, *new, "train.steps=14", "options.record=seen")
    trainer.fit()
    output = capsys.readouterr().out
    assert "optim.lr: was 0.01, is now 0.003" in output
    assert "had reached 0.01. It is 0.003 at step 11, and 0.003 at step 14, the last" in output

    batches = [torch.load(file) for file in sorted(Path("seen").iterdir())]
    assert [row["epoch"] for row in rows("next")] == [3, 3, 3, 4]
    seen = {int(index) for batch in batches[:3] for index in batch[2]}
    Path("seen-before").mkdir()
    make("run.dir=again", "options.record=seen-before").fit()
    assert seen == set(range(26)) - set(torch.load("seen-before/0009.pt")[2].tolist())

    model, stored = new_net(), checkpoint(first)
    model.load_state_dict(stored["model"])
    named = dict(model.named_parameters())
    groups = [
        {"params": [p], "lr": 0.006 if "head" in n else 0.003, "weight_decay": 0.5 * (p.dim() > 1)}
        for n, p in named.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    in_old_order = sorted(named.values(), key=lambda parameter: parameter.dim() < 2)
    for number, state in stored["optimizer"]["state"].items():
        optimizer.state[in_old_order[number]] = state
    for batch in batches:
        optimizer.zero_grad()
        trainer.options.record, counts = None, trainer.count_items(batch)
        losses = Toy.compute_losses(trainer, model, batch)
        summed = [losses[k].value / counts[losses[k].per] for k in ("ce", "rare") if k in losses]
        (losses["size"] + sum(summed)).backward()
        optimizer.step()
    assert_close(weights("next"), model.state_dict(), 1e-9)


def test_changed_data_begins_an_epoch_and_a_new_average_begins_at_the_old_weights(make, capsys):
    class Growing(Toy):
        size = 26

        def build_dataset(self, split):
            return Squares(self.size, True) if split == "train" else None

    make("optim.ema_decay=null", kind=Growing).fit()
    Growing.size = 40
    make(*GO_ON[:2], "train.epochs=5", kind=Growing).fit()
    assert [row["epoch"] for row in rows("next")] == [4] * 5
    assert "from 26 samples to 40" in capsys.readouterr().out
    start = checkpoint("next", min)
    for name, average in start["average"]["averages"].items():
        assert torch.equal(average, checkpoint("run")["model"][name])
    Path("run/model.safetensors").unlink()
    with pytest.raises(DataError, match=r"(?s)steps = 20.*continue_from = 'run'.*dir = 'run-2'"):
        make("optim.ema_decay=null", kind=Growing).fit()


def test_a_sampler_and_a_hook_do_not_bring_back_the_old_indices_or_options(space, make, capsys):
    class Writing(Sampled):
        def on_epoch_start(self, epoch):
            self.options.val_size = self.options.val_size + 1

    make("train.steps=7", kind=Writing).fit()
    new = "options.size=30", "options.val_size=20"
    (trainer := make(*GO_ON[:2], "train.epochs=3", *new, kind=Writing)).fit()
    assert {index for step in seen_by_step(space)[7:] for index in step} == set(range(30))
    assert seen_by_step(space)[7] == [3]  # its count of epochs goes on
    assert trainer.options.val_size == 21
    assert "sampler.indices" in capsys.readouterr().out


def test_a_constant_rate_does_not_warm_up_again_after_an_early_stop(make):
    class Worse(Toy):
        def summarize(self, totals):
            return {"accuracy": 1 / self.step}

    settings = "optim.schedule=constant", "eval.patience=2"
    make(*settings, "train.steps=20", kind=Worse).fit()
    make(*settings, *GO_ON, "train.steps=1000", kind=Worse).fit()
    assert [(row["step"], row["lr"]) for row in rows("next")] == [(n, 0.01) for n in range(10, 16)]
    assert Path("next/best.safetensors").read_bytes() == Path("run/best.safetensors").read_bytes()


def test_a_stream_goes_on_at_its_place(make):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Squares(26, True).__getitem__, range(26))

    class Streaming(Toy):
        def build_dataset(self, split):
            return Stream() if split == "train" else None

    make(*CONSTANT, "train.steps=8", "run.dir=whole", kind=Streaming).fit()
    make(*CONSTANT, "train.steps=4", kind=Streaming).fit()
    make(*CONSTANT, *GO_ON, "train.steps=8", kind=Streaming).fit()
    assert_close(weights("next"), weights("whole"), 0)


def test_a_batch_for_each_device_keeps_its_size_and_rate_on_other_ranks(space, make):
    settings = *CONSTANT, "train.batch_size_per_device=4"
    space.fit(*settings, "train.steps=2")
    make(*settings, *GO_ON, "train.steps=4").fit()
    assert rows("next")[-1]["lr"] == pytest.approx(0.01 * 2**0.5)
    assert [row["epoch"] for row in rows("next")] == [0, 1]


def test_a_stopped_run_of_format_1_goes_on_as_if_it_were_resumed(make, clean):
    shutil.copytree(STORED / "format-1", "run")
    make(*GO_ON[:2]).fit()
    assert_close(weights("next"), clean.weights(), 1e-9)
    make(*GO_ON, "run.dir=longer", "optim.lr=0.1", "optim.weight_decay=0.2", *CONSTANT).fit()
    group = checkpoint("longer")["optimizer"]["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (0.1, 0.2)


def test_a_smaller_micro_batch_is_passed_on_and_an_old_init_from_is_not_used(make, first, capsys):
    settings = "train.init_from=run", faults("oom@step:1"), "train.steps=3"
    make(*settings, "run.dir=small").fit()
    shutil.rmtree(first)
    make(*settings, *GO_ON, "train.continue_from=small", "train.steps=4").fit()
    assert "Keeping train.micro_batch_size=4" in capsys.readouterr().err


class OtherClasses(Faulty):
    def build_model(self):
        model = super().build_model()
        model.head = torch.nn.Conv2d(6, 5, 1)
        return model


class FixedLength(Faulty):
    def build_scheduler(self, optimizer, total_steps):
        return lr.OneCycleLR(optimizer, 0.1, total_steps=12)


@pytest.mark.parametrize(
    ("setting", "kind", "said"),
    [
        ("run.dir=run", Faulty, "(?s)a folder of its own.*run.dir = 'run-2'"),
        ("train.continue_from=nowhere", Faulty, "does not exist"),
        ("train.continue_from=run/logs", Faulty, "holds no checkpoint"),
        ("train.continue_from=run/best.safetensors", Faulty, "set train.init_from instead"),
        ("train.init_from=run", Faulty, "(?s)are both set.*init_from = None"),
        ("train.steps=10", Faulty, "(?s)more than 10.*steps = 20"),
        ("train.epochs=3", Faulty, "(?s)more than 4.*epochs = 8"),
        ("optim.name=sgd", Faulty, "(?s)state of AdamW.*init_from = 'run'"),
        ("run.seed=0", OtherClasses, r"(?s)head.weight \(was \[3, 6.*init_from = 'run'"),
        ("run.seed=0", FixedLength, "at step 13, it raises.*with total_steps"),
    ],
)
def test_a_wrong_use_is_refused_with_the_fix_and_saves_nothing(make, first, setting, kind, said):
    with pytest.raises(ConfigError, match=said):
        make(*GO_ON[: 3 - ("epochs" in setting)], setting, kind=kind).fit()
    assert not [*Path().glob("next/checkpoints/*"), *Path().glob("next/*.safetensors")]


def warmed(o, n):
    parts = [lr.LinearLR(o, 0.1, total_iters=3), lr.CosineAnnealingLR(o, n - 3)]
    return lr.SequentialLR(o, parts, [3])


SCHEDULES = {
    "none": lambda o, n: None,
    "lambda": lambda o, n: lr.LambdaLR(o, lambda t: 1 - t / n),
    "cosine": lambda o, n: lr.CosineAnnealingLR(o, n),
    "poly": lambda o, n: lr.PolynomialLR(o, n, 0.9),
    "step": lambda o, n: lr.StepLR(o, 4),
    "milestones": lambda o, n: lr.MultiStepLR(o, [n * 3 // 4]),
    "one cycle": lambda o, n: lr.OneCycleLR(o, 5 * o.defaults["lr"], total_steps=n),
    "sequential": warmed,
    "timm": lambda o, n: timm.CosineLRScheduler(o, n, warmup_t=2, t_in_epochs=False),
    "plateau": lambda o, n: lr.ReduceLROnPlateau(o, patience=2, factor=0.5),
}


class Scheduled:
    def __init__(self, name, rate, length):
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        self.schedule = Schedule(SCHEDULES[name](self.optimizer, length), None)
        self.as_built = handover.describe(self.optimizer, self.model)["groups"]

    def run(self, steps, halved_at=None, scored=False):
        seen = []
        for step in steps:
            group = self.optimizer.param_groups[0]
            seen.append((group["lr"], group["betas"]))
            self.optimizer.step()
            self.schedule.after_step(step + 1)
            group["lr"] /= 2 if step == halved_at else 1
            if scored:
                self.schedule.after_evaluation(1.0, step + 1, 0)
        return seen

    def go_on(self, old):
        given = handover.Handover(self.optimizer, self.schedule, old.as_built, lambda step: 0)
        self.optimizer.load_state_dict(old.optimizer.state_dict())
        with handover.quietly():
            given.apply(old.schedule.state_dict(), 10, keeps_scores=True)
            return given.preview(range(10, 20), has_begun_epoch=True)


@pytest.mark.parametrize("rate", [0.1, 0.02])
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_schedule_is_that_of_a_run_with_the_new_settings(name, rate):
    wanted = Scheduled(name, rate, 20).run(range(20))[10:]
    for before in {name, "one cycle", "none"}:
        old, new = Scheduled(before, 0.1, 10), Scheduled(name, rate, 20)
        old.run(range(10))
        assert new.go_on(old) == (wanted[0][0], wanted[-1][0]), before
        assert new.run(range(10, 20)) == wanted, before


@pytest.mark.parametrize("halved_at", [5, 9])
@pytest.mark.parametrize("name", SCHEDULES)
def test_what_a_hook_or_a_plateau_did_stays_if_nothing_changes(name, halved_at):
    whole, old, new = (Scheduled(name, 0.1, 20) for _ in range(3))
    old.run(range(10), halved_at, scored=True)
    new.go_on(old)
    assert new.run(range(10, 20), scored=True) == whole.run(range(20), halved_at, True)[10:]


@pytest.mark.parametrize(("rate", "wanted"), [(0.1, 0.01), (0.2, 0.02)])
def test_a_group_that_a_hook_added_follows_a_new_rate(rate, wanted):
    old, new = Scheduled("none", 0.1, 10), Scheduled("none", rate, 20)
    given = handover.Handover(new.optimizer, new.schedule, old.as_built, lambda step: 0)
    for one in (old, new):
        one.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.01})
    new.optimizer.load_state_dict(old.optimizer.state_dict())
    given.apply({}, 10, keeps_scores=True)
    assert [group["lr"] for group in new.optimizer.param_groups] == [rate, wanted]
