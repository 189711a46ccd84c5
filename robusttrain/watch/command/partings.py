"""The message about ranks whose collectives do not match: where they parted, and likely why."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

from robusttrain.watch import messages, stacks
from robusttrain.watch.command.calls import Collective, Parting
from robusttrain.watch.command.injected.torch_hooks import BUFFERS, GRADIENTS
from robusttrain.watch.command.job import World
from robusttrain.wording import counted

_SYNC_BN = re.compile(r"nn/modules/(_functions|batchnorm)\.py$|sync_?b(atch_?)?n", re.IGNORECASE)
_VALIDATING = re.compile(r"(^|_)(val|valid|validate|validation|eval|evaluate|evaluation|test)(_|$)")
_SAVING = re.compile(r"(^|_)(save|checkpoint|state_dict)(_|$)")
_LOGGING = re.compile(r"reduce_dict|parse_loss")

_KEYS = "loss keys that differ between ranks"
_ONE_RANK = "validation or saving on one rank"
_BATCHES = "unequal numbers of batches"
_UNUSED = "unused parameters"
_BRANCH = "a SyncBN layer in a branch"
_USUAL = (_KEYS, _ONE_RANK, _BATCHES, _UNUSED, _BRANCH)
_SKIPPED = "a batch that one rank skipped"
_FIXES = {
    _KEYS: "Give every rank the same keys and shapes, with zeros for the losses that it lacks.",
    _ONE_RANK: "Run it on every rank, or on `model.module` and without any collective.",
    _BATCHES: "Give every rank the same number, or train inside `model.join()`.",
    _UNUSED: "Pass find_unused_parameters=True to DistributedDataParallel.",
    _BRANCH: "Pass through the same layers on every rank, or keep plain BatchNorm in that branch.",
    _SKIPPED: "Let all ranks agree on skipping it, or multiply its loss by zero.",
}


def name_call(call: Collective) -> str:
    """Such as `all_reduce of float32[21] (call 57)`."""
    operation = call.operation
    name = call.site.label or stacks.stray_collective(call.site.stack) or operation.name
    if _is_sync_bn(call):
        name = f"a SyncBN layer's {operation.name}"
    elif operation.dtype and "object" not in name:
        name += f" of {operation.dtype}[{', '.join(map(str, operation.shape))}]"
    if operation.root:
        name += f" with root {operation.root}"
    group = f" of group {call.group}" if call.group else ""
    batch = f", batch {call.batch:,}" if call.batch else ""
    return f"{name} (call {call.position:,}{group}{batch})"


def place_of(call: Collective) -> str:
    return stacks.places(call.site.stack, 2)


def describe(call: Collective) -> str:
    return ", ".join(filter(None, (name_call(call), place_of(call))))


def merged(rows: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
    """One row for the ranks that have the same text."""
    ranks = defaultdict(list)
    for rank, text in rows:
        ranks[text].append(rank)
    return [(messages.name_ranks(numbers), text) for text, numbers in ranks.items()]


def find_partings(world: World | None, with_drift: bool = True) -> list[Parting]:
    """Of the first group that has any, the earliest first."""
    comparisons = list(world.comparisons.values()) if world and world.groups() else []
    for comparison in sorted(comparisons, key=lambda comparison: not comparison.clash):
        if comparison.clash or (with_drift and comparison.drift):
            return [one for one in (comparison.drift, comparison.clash) if one]
    return []


def unnoticed_clash(world: World) -> str:
    """NCCL can finish a collective whose sizes differ. Only a clash beyond doubt is told."""
    for parting in find_partings(world, with_drift=False)[-1:]:
        if len({(call.site.lines, call.moment) for call in parting.calls.values()}) == 1:
            return (
                "The ranks passed different tensors to one collective, so the job's results may "
                f"be wrong.\n{explain([parting])}\n{advice([parting.calls.values()])}"
            )
    return ""


def explain(partings: list[Parting], shown: Iterable[Collective] = ()) -> str:
    """`shown` are the calls that the message already lists."""
    first, lines = partings[0], []
    said = {(call.position, call.site) for call in shown}
    last = max((position for position, _ in said), default=partings[-1].position)
    ago = f", {counted(last - first.position, 'call')} ago" if last > first.position else ""
    strayed = f", where {messages.name_ranks(first.strayed)} left the order of earlier steps"
    for parting in partings:
        if parting is first:
            start = f"They parted at call {first.position:,}{ago}{strayed * bool(first.strayed)}"
        else:
            start = f"Their calls had the same sizes until call {parting.position:,}"
        if not all((call.position, call.site) in said for call in parting.calls.values()):
            rows = merged((rank, describe(call)) for rank, call in parting.calls.items())
            lines += [f"{start}:", messages.table(rows)]
        elif parting is first:
            lines.append(f"{start}.")
    return "\n".join(lines)


def advice(candidates: Iterable[Iterable[Collective]]) -> str:
    """From the first set of calls that points to a cause."""
    cause = next(filter(None, (likely_cause(list(calls)) for calls in candidates)), "")
    others = ", ".join(one for one in _USUAL if one != cause)
    if cause:
        return f"The likely cause is {cause}. {_FIXES[cause]}\nOther usual causes: {others}."
    return f"{messages.SAME_CALLS}\nUsual causes: a call inside an `if`, {others}."


def likely_cause(calls: list[Collective]) -> str:
    pairs = list(itertools.permutations(calls, 2))
    if any(other.batch != one.batch == other.pass_length + 1 > 1 for one, other in pairs):
        return _BATCHES
    if any(_is_aside(one) and not _is_aside(other) for one, other in pairs):
        return _ONE_RANK
    if any(one.batch == other.batch + 1 > 1 and one.steps <= other.steps for one, other in pairs):
        return _SKIPPED
    if any(map(_is_sync_bn, calls)):
        return _BRANCH
    for one, other in pairs:
        if one.site.label == GRADIENTS != other.site.label and one.steps == other.steps:
            return _UNUSED
        is_same_line = one.site.lines == other.site.lines and one.operation != other.operation
        if one.operation.name == "all_reduce" and (is_same_line or _called_from(one, _LOGGING)):
            return _KEYS
    return ""


def _is_sync_bn(call: Collective) -> bool:
    inner = [frame for frame in call.site.stack[:4] if "/torch/distributed/" not in frame.file]
    return bool(inner) and not call.site.label and bool(_SYNC_BN.search(inner[0].file))


def _is_aside(call: Collective) -> bool:
    """Whether it belongs to validation or saving."""
    is_named = _called_from(call, _VALIDATING) or _called_from(call, _SAVING)
    in_forward = any(frame.function == "forward" for frame in call.site.stack)
    return is_named or (call.site.label == BUFFERS and in_forward and not call.site.has_grad)


def _called_from(call: Collective, functions: re.Pattern[str]) -> bool:
    return any(functions.search(frame.function) for frame in call.site.stack)
