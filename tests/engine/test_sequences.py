"""Each slot follows one sequence, and its state follows it through whatever happens."""

import json
import random
from collections import Counter

import pytest
import torch
from harness import assert_close, faults, shared_run
from ordered import LENGTHS, Cell, Frames, Recurrent, seen_by_step

from robusttrain import ConfigError, Sequences, load_config
from robusttrain.data.sequences import SlotCursor, sequence_requests

SKIPPED, UNREADABLE = 4, (3, 2)
BAD = Frames().frames.index(UNREADABLE)
TROUBLE = (f"nan@step:{SKIPPED}:always", f"raise@sample:{BAD}:always", f"raise@val:{BAD}:always")
RUN = ("trainer=ordered:Recurrent", "train.steps=20", "train.batch_size=3", "optim.name=sgd")
RUN += ("optim.schedule=constant", "optim.warmup_steps=0", "optim.weight_decay=0")
RUN += ("optim.ema_decay=null", "eval.batch_size=2", "eval.every_steps=10")


@pytest.fixture
def one_rank(tmp_path_factory):
    return shared_run(tmp_path_factory, "frames", *RUN, faults(*TROUBLE), "run.devices=1")


def test_a_slot_sees_its_own_sequence_in_order_from_its_first_frame(one_rank):
    steps = seen_by_step(one_rank)
    skipped = {tuple(history[-1]) for history in steps[SKIPPED]}
    assert Counter(map(len, steps))[2] > 0  # the unreadable frame is left out
    for history in (history for step in steps for history in step):
        clip, time, chance = history[-1]
        whole = [[clip, t, chance] for t in range(int(time)) if (clip, t) != UNREADABLE]
        assert history[:-1] == [frame for frame in whole if tuple(frame) not in skipped]
    assert len({history[0][2] for step in steps for history in step}) > len(LENGTHS)


def test_a_loss_that_is_low_on_first_frames_has_not_diverged(one_rank):
    first, *later = (row["train/loss"] for row in one_rank.rows() if "train/loss" in row)
    assert 5 * first < min(later)
    assert not one_rank.events("diverged")


def test_the_updates_are_those_of_a_plain_loop(one_rank):
    model, memories = Cell(norm=False), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step, histories in enumerate(seen_by_step(one_rank)):
        frames = torch.tensor([history[-1] for history in histories], dtype=torch.float64)
        visits = frames[:, 2].tolist()  # the random number is the same along a sequence
        before = [memories.get(visit, frames.new_zeros(4)) for visit in visits]
        loss, after = model(frames, torch.stack(before))
        if step != SKIPPED:
            memories |= dict(zip(visits, after.detach(), strict=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_close(one_rank.weights(), dict(model.state_dict()), 1e-12)


def test_evaluation_keeps_each_sequence_whole_and_in_order(one_rank):
    scored = json.loads((one_rank.folder / "scored.json").read_text())
    clips = [[[c, t] for t in range(n) if (c, t) != UNREADABLE] for c, n in enumerate(LENGTHS)]
    assert scored == [frames[: end + 1] for frames in clips for end in range(len(frames))]


def test_state_follows_its_slot_through_accumulation_a_kill_and_other_ranks(space, one_rank):
    trouble = faults(*TROUBLE, "SIGKILL@step:7:0", "SIGTERM@step:12:1")
    space.fit(*RUN, trouble, "train.micro_batch_size=1", "data.workers=1", status=75)
    space.fit(*RUN, trouble, "run.devices=3")
    assert [event["step"] for event in space.events("resume")] == [7, 13]
    space.assert_same_as(one_rank, tolerance=1e-12)
    assert not space.events("fallback")


def test_a_rank_whose_only_frame_is_unreadable_stays_out_of_sync_bn(space, tmp_path_factory):
    run = (*RUN, faults(*TROUBLE), "options.norm=true", "train.batch_size=2")
    alone = shared_run(tmp_path_factory, "frames-norm", *run, "run.devices=1")
    assert 1 in map(len, seen_by_step(alone))
    space.fit(*run)
    space.assert_same_as(alone, tolerance=1e-9)


def test_with_large_states_a_kill_goes_back_to_a_checkpoint_that_has_them(space, one_rank):
    large = ("options.ballast=200000", "checkpoint.every_steps=5")
    output = space.fit(*RUN, faults(*TROUBLE, "SIGKILL@step:8:1"), *large)
    assert "lower checkpoint.every_seconds" in output
    assert [event["step"] for event in space.events("resume")] == [5]
    space.assert_same_as(one_rank, tolerance=1e-12)


def fit_here(tmp_path, monkeypatch, **methods):
    monkeypatch.chdir(tmp_path)
    config = {"run": {"devices": 1}, "train": {"steps": 6, "batch_size": 2}, "data": {"workers": 0}}
    config["log"] = {"tensorboard": False, "report": False}
    type("Own", (Recurrent,), methods)(load_config(config)).fit()


def carrying(make):
    def compute_losses(self, model, frames):
        self.carry(make(frames))

    return {"compute_losses": compute_losses}


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        ({"build_dataset": lambda self, split: Frames()}, "return robusttrain.Sequences"),
        ({"build_dataset": lambda self, split: Sequences(Frames(), [0])}, "1 ids for 28 frames"),
        ({"build_sampler": lambda self, dataset: range(4)}, "Return None"),
        (carrying(lambda frames: (frames, frames)), r"list\(zip"),
        (carrying(lambda frames: frames.T), "length 3.*2 samples"),
        (carrying(lambda frames: [print, print]), "Use tensors"),
    ],
)
def test_a_wrong_use_is_refused_with_the_fix(tmp_path, monkeypatch, methods, said):
    with pytest.raises(ConfigError, match=said):
        fit_here(tmp_path, monkeypatch, **methods)


def test_code_that_carries_nothing_is_questioned(tmp_path, monkeypatch, capfd):
    fit_here(tmp_path, monkeypatch, carry=lambda self, states: None)
    said = " ".join("".join(capfd.readouterr()).split())
    assert "compute_losses never calls self.carry" in said
    assert "eval_batch never calls self.carry" in said


def test_sequences_inside_another_dataset_are_pointed_out(tmp_path, monkeypatch, capfd):
    def build_dataset(self, split):
        return Recurrent.build_dataset(self, split) + Frames()

    with pytest.raises(ConfigError, match="no other dataset around it"):
        fit_here(tmp_path, monkeypatch, build_dataset=build_dataset)
    assert "Sequences outermost" in " ".join("".join(capfd.readouterr()).split())


def test_a_state_that_holds_nan_costs_one_step(tmp_path, monkeypatch):
    def carry(self, states):
        states[0]["memory"] = states[0]["memory"] * (float("nan") if self.step == 0 else 1)
        Recurrent.carry(self, states)

    def build_dataset(self, split):
        return Sequences(Frames(), [0] * 28) if split == "train" else None

    fit_here(tmp_path, monkeypatch, carry=carry, build_dataset=build_dataset)
    events = (tmp_path / "runs/own/events.jsonl").read_text()
    assert events.count("is skipped") == events.count("NaN in 1 carried state") == 1


@pytest.mark.parametrize("seed", range(20))
def test_slots_take_whole_sequences_in_rounds_and_evaluation_takes_each_frame_once(seed):
    draw = random.Random(seed)
    ids = [draw.randrange(draw.randint(1, 9)) for _ in range(draw.randint(1, 40))]
    frames = {one: [i for i, other in enumerate(ids) if other == one] for one in ids}
    sequences, batch = Sequences(ids, torch.tensor(ids)), draw.randint(1, 6)
    cursor, visits = SlotCursor(sequences, seed, shuffle=True), {}
    cursor.place([], 0, batch)
    for _, draws in zip(range(200), cursor.ahead(), strict=False):
        for slot, one in enumerate(draws):
            visits.setdefault(one.visit, (slot, []))[1].append(one.index)
            assert visits[one.visit][0] == slot
    for first in (0, len(frames)):
        one_round = [visits[visit][1] for visit in range(first, first + len(frames))]
        assert sorted(one_round) == sorted(frames.values())

    def scored(ranks):
        by_rank = (sequence_requests(sequences, 0, batch, 2, rank, ranks) for rank in range(ranks))
        return [request.micro_batches for requests in by_rank for request in requests]

    order = [index for step in scored(1) for indices in step for index in indices]
    assert all([i for i in order if ids[i] == one] == frames[one] for one in frames)
    assert scored(draw.randint(2, 8)) == scored(1)
