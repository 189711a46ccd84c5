"""The messages about a stall: what happened, where, and what to do."""

import signal
from collections.abc import Iterable

from robusttrain.watch.heartbeat import NO_SAMPLE, STREAM_SAMPLE, Phase
from robusttrain.watch.stalls import SYNC_BN, RankView, Stall, StallKind

SYNC_BN_FIX = (
    "Every rank must pass through the same BatchNorm layers in the same order. Run that branch on "
    "every rank, name its layers in train.sync_bn_exclude, or set train.sync_bn=false."
)
PEER_TO_PEER_FIX = (
    "On GPUs, the usual cause is broken peer-to-peer transfer, which NCCL_P2P_DISABLE=1 avoids; "
    "`robusttrain doctor` finds the setting."
)
SAME_CALLS = "Every rank must make the same torch.distributed calls in the same order."
_STRAY_FIX = (
    f"{SAME_CALLS} Move the call out of the branch. For a loss's denominator, use count_items and "
    "Summed, which need no call."
)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {','.join(map(str, numbers))}"


def name_exit(status: int | None) -> str:
    if status is None:
        return "was killed"
    if status >= 0:
        return f"exited by itself with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, 'a signal')} (signal {-status})"


def name_sample(sample: int, file: str) -> str:
    name = "the stream's next sample" if sample == STREAM_SAMPLE else f"sample {sample}"
    return f"{name} ({file})" if file else name


def activity(view: RankView) -> str:
    """What one rank is doing, such as `loading sample 7 (a.jpg), in read at data.py:57`."""
    if view.unreachable:
        return "not heard from: its machine is down or cut off"
    if view.stray:
        doing = f"waiting in its own torch.distributed.{view.stray}"
    elif view.collective:
        doing = f"waiting in {view.collective}"
    elif view.sample != NO_SAMPLE:
        doing = f"loading {name_sample(view.sample, view.file)}"
    elif view.worker_pid:
        doing = "starting a loader worker" if view.worker_starting else "putting a batch together"
    else:
        doing = "compiling" if view.compiling else view.doing or Phase(view.phase).words
    if view.stopped or view.worker_stopped:
        who = "" if view.stopped else "its loader worker is "
        return f"{who}stopped by a signal (SIGSTOP) while {doing}"
    return f"{doing}, {view.place}" if view.place else doing


def explain(stall: Stall) -> str:
    everyone = stall.culprits + stall.others
    several_hosts = len({view.host for view in everyone}) > 1

    def label(view: RankView) -> str:
        return f"rank {view.rank}" + (f" on {view.host}" if several_hosts else "")

    if stall.kind is StallKind.PAUSED:
        state = "in a debugger" if stall.culprits[0].debugged else "suspended"
        who = name_ranks(view.rank for view in stall.culprits)
        return f"The run is paused: {who} {state}. Time limits are off until it goes on."
    rows = [(label(view), _culprit_activity(view, stall)) for view in stall.culprits]
    if waiting := [view.rank for view in stall.others if view.waiting]:
        culprits = name_ranks(view.rank for view in stall.culprits)
        rows.append((name_ranks(waiting), f"waiting for {culprits}"))
    rows += [(label(view), activity(view)) for view in stall.others if not view.waiting]
    return f"{headline(stall, _subject(stall.culprits[0]))}\n{table(rows)}"


def table(rows: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"  {name:<{width}}  {text}" for name, text in rows)


def headline(stall: Stall, subject: str) -> str:
    view = stall.culprits[0]
    is_a_step = view.warm and Phase.RESTORING < view.phase < Phase.EVALUATING
    usual = f" (usually {view.usual_step_seconds:.2g} s)" if is_a_step else ""
    cause = {
        StallKind.MISMATCH: ": the ranks wait in different collectives",
        StallKind.LINK: ": the ranks cannot reach each other",
    }.get(stall.kind, "")
    return f"{subject} has made no progress for {stall.seconds:.0f} s{usual}{cause}."


def all_stacks(dumps: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"--- {name} ---\n{dump or '(no answer)'}\n" for name, dump in dumps)


def advice(stall: Stall) -> str:
    view = stall.culprits[0]
    if stall.kind is StallKind.MISMATCH:
        return _STRAY_FIX if any(view.stray for view in stall.culprits) else SYNC_BN_FIX
    if stall.kind is StallKind.LINK and view.phase == Phase.PROBING:
        return f"{PEER_TO_PEER_FIX} If connecting is only slow, set {stall.key}."
    if stall.kind is StallKind.LINK:
        return "Check the machines and the network between them, and run `robusttrain doctor`."
    if view.stopped or view.worker_stopped:
        return f"`kill -CONT {view.pid if view.stopped else view.worker_pid}` lets it go on."
    subject = "this" if view.sample == NO_SAMPLE else "this sample"
    return f"If {subject} is only slow, raise {stall.key}."


def _subject(view: RankView) -> str:
    if view.phase <= Phase.RESTORING:
        return "Start-up"
    if view.phase >= Phase.EVALUATING:
        return f"{'Saving' if view.phase >= Phase.SAVING else 'Evaluation'} at step {view.step}"
    return f"Step {view.step}"


def _culprit_activity(view: RankView, stall: Stall) -> str:
    elsewhere = not view.stray and (
        any(other.stray for other in stall.culprits) or not view.collective.startswith(SYNC_BN)
    )
    if stall.kind is StallKind.MISMATCH and elsewhere:
        where = view.place or view.entry_place
        return f"never came: it took another path {where}, and is waiting in {view.collective}"
    return activity(view)
