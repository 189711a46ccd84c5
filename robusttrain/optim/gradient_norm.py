"""The gradients' total norm, with the same bits on any number of ranks and threads."""

import torch
from torch import Tensor

from robusttrain.distributed.consistency import in_memory_order

_LARGE, _ROW = 2**16, 2**12


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    parts = [_by_rows(g) if g.is_cpu and g.numel() >= _LARGE else g for g in dense]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))


def _by_rows(gradient: Tensor) -> Tensor:
    """A short vector with the same norm.

    The CPU kernel sums sequentially, so rounding makes the norm of a large tensor too low. One
    thread sums each row, so the result does not depend on the number of threads.
    """
    flat = in_memory_order(gradient)
    whole = len(flat) - len(flat) % _ROW
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1)
    return norms if whole == len(flat) else torch.cat([norms, flat[whole:].abs()])
