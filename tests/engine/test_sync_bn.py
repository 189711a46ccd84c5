"""SyncBN against torch's BatchNorm over the whole batch, and the order of its backward pass."""

import random

import pytest
import torch
from harness import STEPS, assert_close, shared_run
from simulator import records

from robusttrain.distributed.backward_plan import Graph

ODD = "trainer=deep_subjects:Odd"
IN_BF16 = """
import torch
from subjects import Toy

class Mine(Toy):
    def build_model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm2d(3, momentum=1.0)).bfloat16()

    def compute_losses(self, model, batch):
        images = batch[0].repeat(1, 1, 31, 31) + batch[2][:, None, None, None]
        return model(images.bfloat16()).float().sin().mean()
"""
ONE_VALUE = """
import torch
from subjects import Toy

class Mine(Toy):
    def build_model(self):
        return torch.nn.BatchNorm1d(3).double()

    def compute_losses(self, model, batch):
        return model(batch[0][: self.rank, :, 0, 0]).sum()
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One rank, where each layer is torch's own and nothing is sent."""
    workspace = shared_run(tmp_path_factory, "alone", ODD, "run.devices=1")
    assert workspace.weights()["for_none.norm.weight"].eq(1).all()
    assert workspace.weights()["for_some.norm.weight"].ne(1).all()
    return workspace


def test_odd_layers_and_unequal_graphs_on_three_cpu_ranks(space, alone):
    space.fit(ODD, "run.devices=3")
    space.assert_same_as(alone, tolerance=1e-9)


def test_odd_layers_on_simulated_gpus_send_gradients_early_and_in_one_order(gpus, alone):
    gpus.environment["SIM_LATENCY_MS"] = "2"
    gpus.fit(ODD)
    gpus.assert_same_as(alone, tolerance=1e-9)
    first, second = records.collectives(gpus.trace).values()
    assert first == second
    # n is a SyncBN layer, S an all-reduce. A step ends with two: the last bucket, and DDP's own.
    # Broadcasts are left out: DDP in torch 2.6 uses them to compare shapes before the first step.
    letters = "".join({"all_gather": "n", "all_reduce": "S"}.get(kind, "") for _, kind, _ in first)
    assert letters.count("nSn") == STEPS - 1  # the first step learns the buckets


def test_a_model_that_is_stored_in_bf16_keeps_exact_counts(space, gpus):
    """A rank has 138,384 values for each channel, which bf16 rounds and fp16 cannot hold."""
    for workspace, ranks in ((space, 1), (gpus, 2)):
        workspace.write("mine.py", IN_BF16)
        settings = ["options.val_size=0", "train.steps=1", "optim.ema_decay=null", "optim.lr=0"]
        workspace.fit("trainer=mine:Mine", *settings, f"run.devices={ranks}")
    torch.testing.assert_close(gpus.weights(), space.weights())
    assert_close(gpus.rows()[0]["train/loss"], space.rows()[0]["train/loss"], 1e-3)


def test_one_value_in_the_whole_batch_leaves_the_statistics_and_skips_no_step(gpus):
    gpus.write("mine.py", ONE_VALUE)
    gpus.fit("trainer=mine:Mine", "options.val_size=0", "train.steps=2")
    assert not gpus.events("skip")
    assert gpus.weights()["running_var"].eq(1).all() and gpus.weights()["bias"].lt(0).all()


@pytest.mark.parametrize("seed", range(50))
def test_no_gradient_comes_later_than_the_graph_promised(seed):
    draw = random.Random(seed)
    parameters = [torch.ones(4, requires_grad=True) for _ in range(8)]
    values = [parameters[0] * 2]
    for _ in range(30):
        one, other = draw.choice(values[-4:]), draw.choice(draw.choice([values, parameters]))
        value = one + other
        if draw.random() < 0.3:  # the view's node is then made after the node that uses it
            view = value[:]
            value.add_(draw.choice(parameters))
            value = view + 1
        values.append(value)
    graph, ran = Graph(), []
    graph.add(loss := (values[-1] + draw.choice(values)).sum())
    for node in graph.children:
        node.register_hook(lambda *_, node=node: ran.append(node))
    promised = graph.gradients_ready_above()
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
    assert set(promised) == {id(p) for p in parameters if p.grad is not None}
    assert len(ran) == len(graph.children)
    for at, node in enumerate(ran):
        if hasattr(node, "variable"):
            bound = promised[id(node.variable)]
            assert min(earlier._sequence_nr() for earlier in ran[:at]) == bound
