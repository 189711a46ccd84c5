"""Train each detector for the same CPU time, and time their predictions side by side.

    python -m scripts.compare_detectors FOLDER

Everything runs on one thread. It prints the table of docs/performance.md, and then the images per
second that one loader worker gives with mosaic.
"""

import argparse
import contextlib
import dataclasses
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from robusttrain import load_config
from robusttrain.engine.losses import terms_of
from robusttrain.launch.job import import_trainer
from robusttrain.vision import Predictor, collate_boxes
from robusttrain.vision.datasets.images import read_image

DETECTORS = {
    "YOLO nano": ["yolo"],
    "YOLO nano, pretrained ResNet-18": ["yolo", "options.backbone=resnet18"],
    "FCOS, pretrained ResNet-18": ["detector"],
    "RetinaNet, pretrained ResNet-18": ["detector", "options.model=retinanet"],
    "Faster R-CNN, pretrained ResNet-18": ["detector", "options.model=faster_rcnn"],
    "RT-DETR, ResNet-18": ["rtdetr", "options.pretrained=false", "optim.lr_multipliers.backbone=1"],
}
REFERENCE = "FCOS, pretrained ResNet-18"
BATCH, TIMED_SIZE, TIMED_IMAGES, LOADED_BATCHES = 4, 320, 20, 50
COMMON = [f"train.batch_size={BATCH}", "run.devices=1", "data.workers=0", "log.report=false"]


def trainer_for(name: str, *settings: str) -> Any:
    config, *own = DETECTORS[name]
    loaded = load_config(f"configs/{config}.yaml", [*COMMON, *own, *settings])
    return import_trainer(loaded)(loaded)


def cpu_seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def seconds_per_step(trainer: Any) -> float:
    dataset = trainer.build_dataset("train")
    model = trainer.build_model().to(memory_format=torch.channels_last)
    optimizer = trainer.build_optimizer(model)

    def step() -> None:
        batch = collate_boxes([dataset[index] for index in range(BATCH)])
        terms = terms_of(model(batch), BATCH)
        torch.stack([term.value for term in terms if term.has_gradient]).sum().backward()
        optimizer.step()

    return statistics.median(cpu_seconds(step) for _ in range(5))


def train(name: str, settings: list[str], seconds: float, run: Path) -> tuple[str, Any]:
    """The end of its row in the table, and its predictor."""
    steps = max(round(seconds / seconds_per_step(trainer_for(name, *settings))), 1)
    length = f"train.steps={steps}", f"eval.every_steps={steps}", f"run.dir={run}"
    trainer, started = trainer_for(name, *settings, *length), time.process_time()
    score = trainer.fit()["val/map"]
    cells = f"{score:.3f} | {steps} in {time.process_time() - started:.0f} s"
    predictor: Any = Predictor.load(run / "model.safetensors", device="cpu")
    spec = predictor.model.spec
    spec.sizing = dataclasses.replace(spec.sizing, longer_side=TIMED_SIZE, shorter_side=None)
    size = sum(weight.numel() for weight in trainer.model.parameters())
    return f"{size / 1e6:.1f} M | {{time}} | {cells}", predictor


def images_per_second(name: str, data: str) -> float:
    dataset = trainer_for(name, data, "options.image_size=640").build_dataset("train")

    def load(first: int) -> None:
        collate_boxes([dataset[index % len(dataset)] for index in range(first, first + 8)])

    return 8 * LOADED_BATCHES / sum(cpu_seconds(load, 8 * n) for n in range(LOADED_BATCHES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="images with boxes")
    parser.add_argument("--seconds", type=float, default=120, help="of training, for each")
    parser.add_argument("--image-size", type=int, default=160, help="for training and scoring")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = [f"options.data={arguments.folder}", f"options.image_size={arguments.image_size}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trained = {
            name: train(name, settings, arguments.seconds, Path(folder, str(number)))
            for number, name in enumerate(DETECTORS)
        }
        files = list(trainer_for(REFERENCE, *settings).data.val.files)[:TIMED_IMAGES]
        loaded = [images_per_second(name, settings[0]) for name in ("YOLO nano", REFERENCE)]
    rounds = [
        {name: cpu_seconds(predictor, image) for name, (_, predictor) in trained.items()}
        for image in map(read_image, files)
    ]
    print(f"| Detector | Parameters | A prediction at {TIMED_SIZE} px | mAP | Steps |")
    print("|---" * 5 + "|")
    for name, (cells, _) in trained.items():
        own = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times[REFERENCE] for times in rounds)
        print(f"| {name} | {cells.format(time=f'{1000 * own:.0f} ms, {ratio:.2f}x')} |")
    print("Images per second of one loader worker at 640 px")
    print(f"  with mosaic: {loaded[0]:.0f}; with FCOS's augmentation of one image: {loaded[1]:.0f}")


if __name__ == "__main__":
    main()
