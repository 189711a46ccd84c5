"""Trains tiny recipes one after another in one process, on simulated GPUs.

    python recipe_runs.py deeplab-bf16 rtdetr-fp16-deterministic predict-deeplab-bf16

It reads masks/, boxes/ and checkpoints/. Each name becomes a run folder, with what each rank did on
the device in counts-RANK.jsonl. It also works under torchrun.
"""

import json
import sys

from detection.tiny_detectors import SMALL
from safetensors.torch import save_file
from simulator import device

from robusttrain import load_config
from robusttrain.cli.main import main
from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector
from robusttrain.recipes.rtdetr import RTDETR
from robusttrain.recipes.yolo import YOLO

# Without weight decay, only a gradient changes a weight.
COMMON = ["data.workers=0", "optim.weight_decay=0", "log.every_steps=1", "log.report=false"]
COMMON += ["log.tensorboard=false", "train.batch_size=4"]
# No crops, so that each step has as many boxes.
BOXES = ["options.data=boxes", "options.image_size=64", "options.augment.strong_until=0"]


class Counted:
    def build_model(self):
        model = super().build_model()
        if self.rank == 0:
            weights = {k: v.detach().clone() for k, v in model.named_parameters()}
            save_file(weights, self.run_dir / "initial.safetensors")
        return model

    def on_step_end(self):
        with (self.run_dir / f"counts-{self.rank}.jsonl").open("a") as file:
            print(json.dumps({"launches": device.launches, "syncs": device.syncs}), file=file)
        device.launches.clear()
        device.syncs.clear()


class CountedDeepLab(Counted, DeepLab):
    pass


class CountedDetector(Counted, Detector):
    pass


class CountedRTDETR(Counted, RTDETR):
    pass


class CountedYOLO(Counted, YOLO):
    pass


def recipe(model):
    """The trainer class, its shipped config, and the overrides that make it tiny."""
    if model == "deeplab":
        own = ["options.backbone=test_resnet", "options.pretrained=false", "options.image_size=32"]
        return CountedDeepLab, "deeplab", ["options.data=masks", *own]
    if model == "fcos":
        return CountedDetector, "detector", [*BOXES, *(f"options.{k}={SMALL[k]}" for k in SMALL)]
    if model == "yolo":
        return CountedYOLO, "yolo", BOXES[:2]  # with mosaic: its counts do not follow the boxes
    return CountedRTDETR, "rtdetr", [*BOXES, f"options.model=checkpoints/{model}"]


def train(name):
    model, precision, *flags = name.split("-")
    trainer_class, config, own = recipe(model)
    # RT-DETR's gradients overflow until the loss scale has been halved a few times.
    steps = 7 if (model, precision) == ("rtdetr", "fp16") else 5 if name.endswith("bf16") else 3
    own += [f"run.dir={name}", f"train.precision={precision}", f"train.steps={steps}"]
    own += [f"train.deterministic={'deterministic' in flags}"]
    trainer_class(load_config(f"configs/{config}.yaml", [*COMMON, *own])).fit()


def predict(run):
    """As the command line does, on the device that it chooses and on the CPU."""
    pictures = "masks/val/images" if run.startswith("deeplab") else "boxes/images/val"
    for choice in ("auto", "cpu"):
        words = [run, pictures, "--output", f"{run}/{choice}", "--device", choice]
        assert main(["predict", *words, "--threshold", "0"]) == 0


if __name__ == "__main__":
    for word in sys.argv[1:]:
        if word.startswith("predict-"):
            predict(word.removeprefix("predict-"))
        else:
            train(word)
