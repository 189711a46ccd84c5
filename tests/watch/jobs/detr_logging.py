"""RT-DETR in a plain DDP loop, whose logging hangs when a rank's images have no boxes."""

import parts
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig


def build_model():
    backbone = RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic",
        out_indices=[2, 3, 4],
    )  # fmt: skip
    config = RTDetrConfig(
        backbone_config=backbone, num_labels=2, num_queries=10, num_denoising=4, d_model=16,
        encoder_in_channels=[8] * 3, encoder_hidden_dim=16, encoder_ffn_dim=16,
        encoder_attention_heads=2, decoder_in_channels=[16] * 3, decoder_ffn_dim=16,
        decoder_attention_heads=2, decoder_layers=3,
    )  # fmt: skip
    return RTDetrForObjectDetection(config).to(parts.DEVICE)


def labels(boxes):
    classes = torch.zeros(boxes, dtype=torch.long, device=parts.DEVICE)
    return [
        {"class_labels": classes, "boxes": torch.full((boxes, 4), 0.4, device=parts.DEVICE)}
    ] * 2


def mean_over_ranks(losses):
    values = torch.stack([losses[key].detach() for key in sorted(losses)])
    dist.all_reduce(values)  # LOGS
    return dict(zip(sorted(losses), (values / dist.get_world_size()).tolist()))


def trains(rank):
    model = DistributedDataParallel(build_model(), find_unused_parameters=True)
    for step in range(4):
        boxes = 0 if rank == 1 and step == 2 else 1
        output = model(torch.rand(2, 3, 128, 128, device=parts.DEVICE), labels=labels(boxes))
        output.loss.backward()
        mean_over_ranks(output.loss_dict)  # ASKS FOR THE LOG
