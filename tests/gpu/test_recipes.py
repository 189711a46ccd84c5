"""Every recipe on simulated GPUs: it learns, predicts, and keeps its launch and sync counts.

Each test has one job that trains several recipes, so that transformers is imported once.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detection import box_sets
from detection.tiny_detectors import save_tiny_checkpoint
from harness import torchrun
from PIL import Image
from safetensors.torch import load_file
from segmentation import mask_sets

SCRIPT = Path(__file__).with_name("recipe_runs.py")
RECIPES = ["deeplab", "fcos", "yolo", "rtdetr"]

# Device operations in a step, on one GPU and on each of two, with torch 2.14 and transformers 5.27.
LAUNCHES = {
    "deeplab": (386, 635),
    "fcos": (653, 849),
    "yolo": (920, 1527),
    "rtdetr": (1956, 2497),
    "detr": (918,),
    "deformable_detr": (1392,),
}
ROOM_FOR_OTHER_VERSIONS = 1.04
# The trainer waits once in a step, for the loss and the gradient norm. A matcher waits once more.
OUR_SYNCS = {"deeplab": 1, "fcos": 1, "yolo": 1, "rtdetr": 2, "detr": 2, "deformable_detr": 2}
# These are inside transformers' networks.
THEIR_SYNCS = {"rtdetr": 8, "detr": 3, "deformable_detr": 2}

# From the list in `torch.use_deterministic_algorithms`: no deterministic CUDA kernel exists.
INEXACT = {
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "grid_sampler_2d_backward",
    "histc",
    "median",
    "nll_loss2d_forward",
    "put_",
    "reflection_pad2d_backward",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
}


@pytest.fixture
def space(gpus):
    """With enough images that no epoch ends, and the same number of boxes in each."""
    pytest.importorskip("transformers")
    for model in THEIR_SYNCS:
        folder = gpus.folder / "checkpoints" / model
        network = save_tiny_checkpoint(folder, model.replace("rtdetr", "rt_detr"))
        # With biases of zero, RT-DETR's first gradients are so large that fp16 skips nine steps.
        for name, weight in network.named_parameters():
            if name.endswith("proj.bias"):
                torch.nn.init.normal_(weight)
        network.save_pretrained(folder)
    for split, seeds in {"train": range(32), "val": range(32, 34)}.items():
        scenes = [box_sets.Scene(str(seed), box_sets.SCENES[0].boxes) for seed in seeds]
        box_sets.write_set(gpus.folder / "boxes", "coco", scenes, split=split)
        mask_sets.write_set(gpus.folder / "masks" / split, seeds=seeds)
    return gpus


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_trained_and_scored(run):
    logged = rows(run / "metrics.jsonl")
    losses = [row["train/loss"] for row in logged if "train/loss" in row]
    scores = [row[key] for row in logged for key in ("val/miou", "val/map") if key in row]
    assert len(losses) >= 2 and all(map(math.isfinite, losses)), run.name
    assert len(scores) == 1 and 0 <= scores[0] <= 1, run.name
    assert not {"skip", "restart"} & {event["kind"] for event in rows(run / "events.jsonl")}
    before, after = (load_file(run / f"{name}.safetensors") for name in ("initial", "model"))
    assert all(tensor.isfinite().all() for tensor in after.values()), run.name
    changed = [not torch.equal(before[name], after[name]) for name in before]
    assert np.mean(changed) > 0.8, run.name


def assert_within_its_counts(run, gpus):
    model = run.name.split("-")[0]
    for rank in range(gpus):
        # The first steps also build DDP's buckets, and compare the weights and the user's state.
        steps = rows(run / f"counts-{rank}.jsonl")[4:]
        assert steps
        for step in steps:
            launches, syncs = sum(step["launches"].values()), step["syncs"]
            held = LAUNCHES[model][gpus - 1]
            # Far fewer means that the count above is out of date, and would let growth through.
            assert 0.85 * held < launches <= ROOM_FOR_OTHER_VERSIONS * held, (run.name, launches)
            theirs = sum(n for at, n in syncs.items() if "modeling_" in at or "transformers/" in at)
            assert sum(syncs.values()) - theirs == OUR_SYNCS[model], (run.name, syncs)
            assert theirs <= THEIR_SYNCS.get(model, 0), (run.name, syncs)


def inexact_operations(run):
    return INEXACT & {name for step in rows(run / "counts-0.jsonl") for name in step["launches"]}


def assert_same_masks(first, second):
    masks = [sorted(folder.glob("masks/*.png")) for folder in (first, second)]
    assert len(masks[0]) == 2
    for pair in zip(*masks, strict=True):
        ours, expected = (np.asarray(Image.open(file)) for file in pair)
        assert len(np.unique(expected)) > 1
        np.testing.assert_array_equal(ours, expected)


def assert_same_boxes(first, second):
    found = [json.loads((f / "predictions.json").read_text())["images"] for f in (first, second)]
    assert len(found[0]) == 2
    for ours, expected in zip(*found, strict=True):
        assert len(expected["boxes"]) > 5
        assert ours["boxes"] == expected["boxes"]


@pytest.mark.slow
def test_each_recipe_trains_on_two_gpus_in_bf16_and_fp16(space):
    names = [f"{model}-{rest}" for rest in ("bf16", "fp16-deterministic") for model in RECIPES]
    space.launch([*torchrun(2), SCRIPT, *names]).finish()
    for name in names:
        assert_trained_and_scored(space.folder / name)
    for model in RECIPES:
        assert_within_its_counts(space.folder / f"{model}-bf16", gpus=2)

    # Without train.deterministic, DeepLab's upsampling is inexact too.
    assert inexact_operations(space.folder / "deeplab-bf16") == {"upsample_bilinear2d_backward"}
    inexact = [inexact_operations(space.folder / f"{m}-fp16-deterministic") for m in RECIPES]
    assert inexact == [set(), set(), set(), {"grid_sampler_2d_backward"}]


@pytest.mark.slow
def test_each_recipe_trains_on_one_gpu_and_predicts_there_what_a_cpu_does(space):
    names = [f"{model}-bf16" for model in LAUNCHES]
    # After five steps, DeepLab predicts one class everywhere, which would compare nothing.
    predicting = ["deeplab-bf16-short", "fcos-bf16", "yolo-bf16", "rtdetr-bf16"]
    words = [*names, predicting[0], *(f"predict-{name}" for name in predicting)]
    output = space.launch([sys.executable, SCRIPT, *words], {"SIM_GPUS": "1"}).finish()
    for name in names:
        assert_trained_and_scored(space.folder / name)
        assert_within_its_counts(space.folder / name, gpus=1)

    assert output.count("image(s) on cuda") == output.count("image(s) on cpu") == len(RECIPES)
    for name in predicting:
        assert_same = assert_same_masks if name.startswith("deeplab") else assert_same_boxes
        assert_same(*(space.folder / name / choice for choice in ("auto", "cpu")))
