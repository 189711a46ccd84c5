"""Detectors small enough to train in a test, and batches for them."""

import numpy as np
import torch
from torchvision.ops import box_convert

from robusttrain import Logged, Summed
from robusttrain.vision import Boxes, collate_boxes
from robusttrain.vision.detection.batch import BoxSample

SMALL = {"backbone": "test_resnet", "width": 64, "head_depth": 1, "pretrained": False}


def tiny_config(model_type, labels=("cat", "dog")):
    """DEIMv2 has three designs: "deimv2", "deimv2/lite" and "deimv2/dinov3"."""
    import transformers

    names = {"id2label": dict(enumerate(labels))}
    model_type, _, design = model_type.partition("/")
    if model_type in ("lw_detr", "rf_detr"):
        return transformers.AutoConfig.for_model(model_type, **_windowed(model_type), **names)
    sizes = {"hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "embedding_size": 8}
    sizes["layer_type"] = "basic"
    shared = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 12}
    shared |= {"encoder_layers": 1, "decoder_layers": 2, "dropout": 0.0, **names}
    shared |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if model_type in ("rt_detr", "rt_detr_v2", "d_fine", "deimv2"):
        backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])
        shared |= {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
        shared |= {"encoder_hidden_dim": 32, "num_denoising": 8}
    else:
        backbone = transformers.ResNetConfig(**sizes, out_indices=[4])
    if model_type == "deformable_detr":
        shared |= {"d_model": 64, "with_box_refine": False}
    shared["backbone_config"] = backbone
    if model_type == "deimv2":
        shared |= _deimv2(design)
    return transformers.AutoConfig.for_model(model_type, **shared)


def _windowed(model_type):
    """The patches and windows are those of RF-DETR base and LW-DETR large: 56 px and 64 px."""
    backbone = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    backbone |= {"mlp_ratio": 1, "out_indices": [1, 2]}
    settings = {"d_model": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "dropout": 0.0}
    settings |= {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    settings |= {"num_queries": 12, "group_detr": 3, "c2f_num_blocks": 1}
    if model_type == "rf_detr":
        backbone |= {"model_type": "rf_detr_dinov2", "image_size": 70, "out_indices": [2]}
    else:
        backbone |= {"model_type": "lw_detr_vit", "window_block_indices": [0]}
        settings["projector_scale_factors"] = [2.0, 0.5]
    return {**settings, "backbone_config": backbone}


def _deimv2(design):
    settings = {"encoder_in_channels": [32] * 3, "depth_mult": 0.34, "max_num_bins": 8}
    if design == "dinov3":
        backbone = {"model_type": "dinov3_vit", "hidden_size": 16, "intermediate_size": 16}
        backbone |= {"num_hidden_layers": 3, "num_attention_heads": 2, "out_indices": [1, 2, 3]}
        backbone |= {"num_register_tokens": 1, "pos_embed_rescale": None}
        return {**settings, "backbone_config": backbone, "encoder_has_trailing_conv": False}
    backbone = {"model_type": "hgnet_v2", "stem_channels": [3, 8, 8], "out_indices": [2, 3, 4]}
    backbone |= {f"stage_{name}_channels": [8] * 4 for name in ("in", "mid", "out")}
    backbone |= {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
    backbone |= {"hidden_sizes": [8] * 4, "use_learnable_affine_block": True}
    if design == "lite":
        backbone["out_indices"] = [3]
        settings |= {"encoder_type": "lite", "encoder_in_channels": [8], "feat_strides": [16]}
        settings |= {"decoder_in_channels": [32] * 2, "num_feature_levels": 2}
        settings |= {"share_bbox_head": True, "use_gateway": False}
    return {**settings, "backbone_config": backbone}


def save_tiny_checkpoint(folder, model_type="rt_detr", labels=("cat", "dog")):
    import transformers

    torch.manual_seed(0)
    network = transformers.AutoModelForObjectDetection.from_config(tiny_config(model_type, labels))
    network.save_pretrained(folder)
    return network.eval()


@torch.no_grad()
def disturb(network):
    """Several heads start at zero, so that all layers and queries would agree."""
    for weight in network.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    return network


def labels_of(samples):
    """As transformers takes them, for square images."""
    return [
        {
            "class_labels": torch.tensor(sample.objects.labels),
            "boxes": box_convert(
                torch.Tensor(sample.objects.xyxy.tolist()).view(-1, 4) / sample.image.shape[-1],
                "xyxy",
                "cxcywh",
            ),
        }
        for sample in samples
    ]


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
