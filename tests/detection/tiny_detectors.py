"""Detectors small enough to train in a test, and batches for them."""

import numpy as np
import torch

from robusttrain import Logged, Summed
from robusttrain.vision import Boxes, collate_boxes
from robusttrain.vision.detection.batch import BoxSample

SMALL = {"backbone": "test_resnet", "width": 64, "head_depth": 1, "pretrained": False}


def tiny_config(model_type, labels=("cat", "dog")):
    import transformers

    names = {"id2label": dict(enumerate(labels))}
    sizes = {"hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "embedding_size": 8}
    sizes["layer_type"] = "basic"
    shared = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 12}
    shared |= {"encoder_layers": 1, "decoder_layers": 2, "dropout": 0.0, **names}
    shared |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if model_type in ("rt_detr", "rt_detr_v2", "d_fine"):
        backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])
        shared |= {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
        shared |= {"encoder_hidden_dim": 32, "num_denoising": 8}
    else:
        backbone = transformers.ResNetConfig(**sizes, out_indices=[4])
    if model_type == "deformable_detr":
        shared |= {"d_model": 64, "with_box_refine": False}
    return transformers.AutoConfig.for_model(model_type, backbone_config=backbone, **shared)


def save_tiny_checkpoint(folder, model_type="rt_detr", labels=("cat", "dog")):
    import transformers

    torch.manual_seed(0)
    network = transformers.AutoModelForObjectDetection.from_config(tiny_config(model_type, labels))
    network.save_pretrained(folder)
    return network.eval()


def random_samples(box_counts, size=(96, 128), seed=0):
    random = np.random.default_rng(seed)
    samples = []
    for index, count in enumerate(box_counts):
        corners = np.sort(random.uniform(0, 1, (count, 2, 2)) * size[::-1], axis=1)
        objects = Boxes(corners, random.integers(0, 2, count))
        image = torch.from_numpy(random.integers(0, 256, (3, *size), np.uint8))
        samples.append(BoxSample(image, objects, size, size, index))
    return samples


def loss_of_parts(model, parts):
    """The trainer's sum over micro-batches or ranks, written out."""
    batches = [collate_boxes(part) for part in parts]
    counts = [{"samples": len(batch.indices), **model.count_items(batch)} for batch in batches]
    terms = {}
    for batch, count in zip(batches, counts, strict=True):
        for name, term in model(batch).items():
            if isinstance(term, Logged):
                continue
            term = term if isinstance(term, Summed) else Summed(term * count["samples"], "samples")
            share = term.value / max(1, sum(each[term.per] for each in counts))
            terms[name] = terms.get(name, 0) + share
    return terms
