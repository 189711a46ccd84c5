"""Agree, before a backward pass with SyncBN, on every collective in it and on their order.

The ranks' graphs may differ: one has a loss term that another lacks, and leaves parameters unused.
Their gradient buckets then become ready at different times. So the ranks choose, for each bucket,
a SyncBN layer by whose backward it is ready on all of them, and send it after that layer.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from robusttrain.distributed.sync_bn_calls import CallLog

_NAME = "the comparison of the forward passes"
_AT_THE_END = -1


def plan_backward(
    loss: Tensor, log: CallLog, buckets: Sequence[Sequence[Tensor]]
) -> tuple[Tensor, dict[Any, int]]:
    """Returns the loss to run backward from, and how many buckets to send after which node."""
    digest, graph = log.end(), Graph()
    handles = [call.handle for call in log.calls if call.has_backward and call.handle is not None]
    nodes = [handle.grad_fn for handle in handles]
    while True:
        graph.add(loss)
        reached = {number: node for number, node in enumerate(nodes) if node in graph.children}
        own = digest, sum(1 << number for number in reached), _earliest(graph, reached, buckets)
        digests, masks, proposals = zip(*log.comm.all_gather_object(own, _NAME), strict=True)
        if len(set(digests)) > 1:
            log.report_mismatch()
        if len(set(masks)) == 1:
            break
        # This rank has no loss on some branch, but its samples are in the statistics that another
        # rank's loss uses. A branch that no rank uses stays out, and gets no gradient.
        wanted = functools.reduce(operator.or_, masks)
        for number, handle in enumerate(handles):
            if wanted >> number & 1 and number not in reached:
                loss = loss + handle.sum()
    points = map(min, zip(*proposals, strict=True))
    return loss, {nodes[at]: due for due, at in enumerate(points, 1) if at != _AT_THE_END}


def _earliest(
    graph: "Graph", nodes: dict[int, Any], buckets: Sequence[Sequence[Tensor]]
) -> list[int]:
    """For each bucket, the first of `nodes` to run by which this rank is sure to have it ready."""
    if not buckets:
        return []
    ready = graph.gradients_ready_above()
    # DDP counts unused parameters as ready once it has the first gradient, and keeps bucket order.
    first = max(ready.values(), default=0)
    bounds = (min(ready.get(id(parameter), first) for parameter in bucket) for bucket in buckets)
    numbers = {number: node._sequence_nr() for number, node in nodes.items()}
    return [
        max((number for number in nodes if numbers[number] < bound), default=_AT_THE_END)
        for bound in itertools.accumulate(bounds, min)
    ]


class Graph:
    """The autograd nodes that a backward pass will run."""

    def __init__(self) -> None:
        self.children: dict[Any, list[Any]] = {}

    def add(self, root: Tensor) -> None:
        children, stack = self.children, [root.grad_fn] if root.grad_fn else []
        while stack:
            if (node := stack.pop()) not in children:
                children[node] = below = [child for child, _ in node.next_functions if child]
                stack += below

    def gradients_ready_above(self) -> dict[int, int]:
        """Maps each parameter's id to N: its gradient is complete before any node below N runs.

        On one thread, autograd always runs the ready node with the highest sequence number. So a
        node runs before all those whose number is below its own and every ancestor's.
        """
        unvisited, ready = dict(self.children), {}
        for number, start in sorted(((n._sequence_nr(), n) for n in unvisited), key=_FIRST):
            stack = [start]
            while stack:
                if (below := unvisited.pop(node := stack.pop(), None)) is not None:
                    stack += below
                    if not below and hasattr(node, "variable"):
                        ready[id(node.variable)] = number
        return ready


_FIRST = operator.itemgetter(0)
