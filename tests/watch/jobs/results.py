"""Train with all that draws random numbers, and print a digest of the results."""

import hashlib
import random

import parts
import torch
import torch.distributed as dist
from torch import nn


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(4) + random.random() + index


def digests(rank):
    torch.manual_seed(rank)
    random.seed(rank)
    model = parts.wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    optimizer, graphs = torch.optim.Adam(model.parameters()), []

    def count(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    def step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        return loss

    if hasattr(torch, "compile"):
        step = torch.compile(step, backend=count)
    samples, losses = torch.utils.data.Subset(Noisy(), range(4, 36)), []
    for workers in (0, 1):
        for batch in torch.utils.data.DataLoader(samples, 4, shuffle=True, num_workers=workers):
            losses.append(step(batch).item())
            optimizer.step()
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    digest = hashlib.sha256(repr([losses, weights, random.random()]).encode()).hexdigest()
    with open(f"digest-{rank}", "w") as file:
        print(digest, graphs, file=file)
