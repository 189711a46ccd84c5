"""A detector with a memory of its instances, after the instance bank of Sparse4D.

A dense head proposes objects in the frame. Those of the previous frame move on by their velocity,
and each takes the proposal that fits it. One small network then refines them all, and the best are
kept for the next frame. An object that is hidden has no proposal, and lives on in the memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robusttrain.checkpoint.class_heads import Rows
from robusttrain.engine.losses import Summed
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.detection.batch import BoxBatch
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec, widened
from robusttrain.vision.temporal import bank
from robusttrain.vision.temporal.backbone import STRIDE, SmallBackbone
from robusttrain.vision.temporal.bank import Instances
from robusttrain.vision.temporal.losses import Truth, instance_losses, proposal_losses

Memory = Sequence[Tensor | None]
"""For each image, what its previous frame left, or None where a clip begins."""

_PRIOR_LOGIT = -2.2  # a score of 0.1
_FADING = 0.75
_VELOCITY_FRAMES = 4
_CUES = 17


class _Pass(NamedTuple):
    cells: Tensor
    cell_logits: Tensor
    cell_boxes: Tensor
    logits: Tensor
    in_use: Tensor
    instances: Instances


class MemoryDetector(DetectionModel):
    """`model(batch, memory)` gives the losses, and `model.follow(batch, memory)` the boxes.

    Both also return the memory for the next frame, as [images, instances, columns].
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, classes = spec.architecture["width"], len(spec.classes)
        self.backbone = _backbone(spec.architecture["backbone"], width)
        self.proposal_classes, self.proposal_boxes = nn.Linear(width, classes), nn.Linear(width, 4)
        self.refiner = nn.Sequential(
            nn.Linear(2 * width + _CUES, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width),
            nn.LayerNorm(width),
        )
        self.class_head, self.box_head = nn.Linear(width, classes), nn.Linear(width, 8)
        for layer in (self.proposal_classes, self.proposal_boxes, self.class_head, self.box_head):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.constant_(self.proposal_classes.bias, _PRIOR_LOGIT)
        self.adopt(spec)

    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        return {"objects": len(batch.labels)}

    def forward(self, batch: BoxBatch, memory: Memory) -> tuple[dict[str, Summed], Tensor]:
        found = self._run(batch.images, memory)
        with torch.autocast(batch.images.device.type, enabled=False):
            truth = self._truth(batch)
            cells = proposal_losses(found.cell_logits, found.cell_boxes, found.cells, truth)
            own = instance_losses(found.logits, found.instances.boxes, found.in_use, truth)
            kept = self._settle(found.instances)[1]
        sums = {"proposal_class": cells[0], "class": own[0]}
        if len(batch.labels):  # so ranks whose frames are all empty return fewer keys
            sums |= {"proposal_box": cells[1], "box": own[1]}
        return {name: Summed(value, per="objects") for name, value in sums.items()}, kept

    def follow(self, batch: BoxBatch, memory: Memory) -> tuple[list[Boxes], Tensor]:
        """Each frame's detections, in the pixels of the original image."""
        groups = defaultdict(list)  # padding changes the output, so each is padded as if alone
        for place, size in enumerate(batch.sizes.tolist()):
            groups[self.spec.sizing.padded(*size)].append(place)
        results = {}
        for (height, width), places in groups.items():
            images = batch.images[places, :, :height, :width]
            with torch.autocast(images.device.type, enabled=False):  # in fp32, as when deployed
                result = self._run(images, [memory[place] for place in places])
                instances, kept = self._settle(result.instances)
            scores, labels = instances.scores.cpu().max(-1)
            for row, (place, boxes) in enumerate(zip(places, instances.boxes.cpu(), strict=True)):
                size, original = batch.sizes[place], batch.original_sizes[place]
                found = Boxes(_corners(boxes), labels[row], scores[row])
                limits, scales = np.tile(size[::-1], 2), np.tile((original / size)[::-1], 2)
                found.xyxy = found.xyxy.clip(0, limits) * scales
                results[place] = _best(found, self.spec.max_detections), kept[row]
        detections, states = zip(*(results[place] for place in sorted(results)), strict=True)
        return list(detections), torch.stack(states)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"task": "temporal"}

    def _class_layers(self) -> dict[str, Rows]:
        return {"proposal_classes": Rows(), "class_head": Rows()}

    def _run(self, images: Tensor, memory: Memory) -> _Pass:
        grid = widened(self.backbone(self.normalise(images))["0"])
        with torch.autocast(images.device.type, enabled=False):  # boxes need fp32
            rows, columns = (torch.arange(n, device=grid.device) + 0.5 for n in grid.shape[2:])
            cells = torch.cartesian_prod(rows, columns).flip(1).to(grid.dtype)
            features = grid.flatten(2).transpose(1, 2)
            logits = self.proposal_classes(features)
            shifts, sizes = self.proposal_boxes(features).chunk(2, -1)
            boxes = torch.cat([cells + shifts, 2 * sizes.clamp(-5, 5).exp()], -1)
            proposals = self._propose(logits.detach().sigmoid(), boxes.detach(), grid.shape[2:])
            return _Pass(
                cells, logits, boxes, *self._refine(grid, self._recall(memory), *proposals)
            )

    def _propose(self, scores: Tensor, boxes: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The scores and boxes of the cells that score highest among their neighbours."""
        heat = scores.amax(-1).unflatten(1, shape)
        peaks = (heat * (heat == functional.max_pool2d(heat, 3, 1, 1))).flatten(1)
        best, order = peaks[..., None].sort(dim=1, descending=True, stable=True)
        best, order = (each[:, : self.spec.max_detections] for each in (best, order))
        return scores.take_along_dim(order, 1) * (best > 0), boxes.take_along_dim(order, 1)

    def _recall(self, memory: Memory) -> Instances:
        settings, classes = self.spec.architecture, len(self.spec.classes)
        blank = self.pixel_mean.new_zeros(settings["instances"], settings["width"] + classes + 8)
        return bank.recall(memory if settings["memory"] else [None] * len(memory), blank, classes)

    def _refine(
        self, grid: Tensor, carried: Instances, scores: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor, Instances]:
        """The class logits of old and new instances, which are in use, and the instances."""
        pairs = bank.associate(carried, scores, boxes)
        is_new = (pairs.sum(1) == 0)[..., None] & (scores.amax(-1, keepdim=True) > 0)
        in_use = torch.cat([carried.age > 0, is_new], 1)
        # A proposal enters as an instance with no past. A carried instance that took no proposal
        # is measured where it was expected, with a score of 0.
        past = Instances(*(functional.pad(each, (0, 0, 0, boxes.shape[1])) for each in carried))
        expected = torch.cat([carried.boxes, boxes], 1)
        taken = pairs @ boxes + (1 - pairs.sum(2, keepdim=True)) * carried.boxes
        measured, scores = torch.cat([taken, boxes], 1), torch.cat([pairs @ scores, scores], 1)

        cues = _cues(past, expected, measured, scores, grid.shape[2:])
        features = self.refiner(torch.cat([_pool(grid, expected), past.features, cues], -1))
        trust, shifts, growth = self.box_head(features).split([4, 2, 2], -1)
        # As in a Kalman filter, the box lies between the expected and the measured one.
        middle, extent = torch.lerp(expected, measured, trust.sigmoid()).chunk(2, -1)
        middle, extent = middle + shifts, extent * (growth / 2).clamp(-2, 2).exp()
        gain = (past.age > 0) / past.age.clamp(1, _VELOCITY_FRAMES)
        # The network only corrects the evidence, so the memory works from the first steps.
        evidence = torch.maximum(scores, _FADING * past.scores)
        logits = evidence.logit(eps=0.01) + self.class_head(features)
        instances = Instances(
            features,
            logits.sigmoid() * in_use,
            torch.cat([middle, extent.clamp(0.05, 4 * max(grid.shape[2:]))], -1),
            past.velocity + gain * (middle - expected[..., :2]),
            past.age + 1,
            torch.maximum(_FADING * past.seen, scores.amax(-1, keepdim=True)),
        )
        return logits, in_use, instances

    @torch.no_grad()
    def _settle(self, instances: Instances) -> tuple[Instances, Tensor]:
        """The frame's result, and the memory for the next."""
        instances = bank.without_duplicates(instances)
        return instances, bank.strongest(instances, self.spec.architecture["instances"])

    def _truth(self, batch: BoxBatch) -> Truth:
        counts = batch.box_counts
        is_object = np.arange(max(1, counts.max())) < counts[:, None]
        boxes = np.ones((*is_object.shape, 4))
        classes = np.zeros((*is_object.shape, len(self.spec.classes)))
        low, high = batch.boxes[:, :2] / STRIDE, batch.boxes[:, 2:] / STRIDE
        boxes[is_object] = np.hstack([(low + high) / 2, high - low])
        classes[(*is_object.nonzero(), batch.labels)] = 1
        return Truth(self.to_device(boxes), self.to_device(classes))


def _backbone(name: str | None, width: int) -> nn.Module:
    if name is None:
        return SmallBackbone(width)
    from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

    from robusttrain.vision.detection.models.pyramid import TimmPyramid  # timm is slow to import

    return TimmPyramid(name, width, LastLevelMaxPool())


def _cues(
    past: Instances, expected: Tensor, measured: Tensor, scores: Tensor, shape: torch.Size
) -> Tensor:
    """What tells a hidden object from one that is gone. The same for all classes and scales."""
    centers, sizes = expected.chunk(2, -1)
    to_far_edges = torch.stack([shape[1] - centers[..., 0], shape[0] - centers[..., 1]], -1)
    cues = [
        *(each.amax(-1, keepdim=True) for each in (past.scores, scores, past.scores * scores)),
        ((measured - expected) / sizes.repeat(1, 1, 2)).clamp(-2, 2),
        *((distance / sizes).clamp(-1, 1) for distance in (centers, to_far_edges, past.velocity)),
        past.age.clamp(max=8) / 8,
        past.seen,
        sizes.log(),
    ]
    return 4 * torch.cat(cues, -1)  # or they would be lost among the many features


def _pool(grid: Tensor, boxes: Tensor) -> Tensor:
    """Features around each box's centre. Unlike `grid_sample`, this is deterministic on a GPU."""
    weights = []
    for axis, length in ((1, grid.shape[2]), (0, grid.shape[3])):
        lines = torch.arange(length, device=grid.device) + 0.5
        reach = (boxes[..., axis + 2, None] / 2).clamp(min=1)
        weights.append((1 - (lines - boxes[..., axis, None]).abs() / reach).clamp(min=0) / reach)
    spread = weights[0][..., :, None] * weights[1][..., None, :]
    return spread.flatten(2) @ grid.flatten(2).transpose(1, 2)


def _corners(boxes: Tensor) -> Tensor:
    centers, sizes = boxes.chunk(2, -1)
    return STRIDE * torch.cat([centers - sizes / 2, centers + sizes / 2], -1)


def _best(found: Boxes, count: int) -> Boxes:
    scores = np.asarray(found.scores) * (found.xyxy[:, 2:] > found.xyxy[:, :2]).all(1)
    order = np.argsort(-scores, kind="stable")[:count]
    return found[order[scores[order] > 0]]
