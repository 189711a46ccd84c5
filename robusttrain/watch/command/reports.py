"""Decide who is at fault in a watched job that has stopped, and write the message."""

from dataclasses import dataclass, replace

from robusttrain.watch import messages, stacks
from robusttrain.watch.command import partings
from robusttrain.watch.command.calls import Site
from robusttrain.watch.command.job import World
from robusttrain.watch.command.standing import JOINING, Standing
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.stalls import Limit, RankView, Stall, StallKind, TimeLimits, find_stall

_FLAG = "--explain-after"
_FIRST_CALLS = 8  # DDP's constructor makes a few
_POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv")


@dataclass
class _Overdue(TimeLimits):
    """The monitor keeps one clock for all ranks, and asks only when it has run out."""

    def limit(self, view: RankView) -> Limit:
        return Limit(_FLAG, 0, 0)

    def is_worth_explaining(self, view: RankView) -> bool:
        return True


def judge(standings: list[Standing]) -> Stall | None:
    stall = find_stall([standing.view for standing in standings], _Overdue(supervised=False))
    if stall is None or stall.kind is not StallKind.LINK:
        return stall
    # All that still run are waiting.
    if ended := [standing.view for standing in standings if standing.view.ending]:
        return replace(stall, kind=StallKind.STUCK, culprits=ended, others=stall.culprits)
    return stall


def report(stall: Stall, standings: list[Standing], world: World | None) -> str:
    live = [one for one in standings if not one.view.ending]
    absent = _absent_ranks(standings, world)
    is_leaving = any(one.is_exiting or one.view.ending for one in standings)
    if stall.kind is StallKind.LINK:
        waits = {one.waits_for for one in live}
        if len(waits) > 1 or waits & set(_POINT_TO_POINT) or partings.find_partings(world, False):
            stall = replace(stall, kind=StallKind.MISMATCH)
        elif absent:
            return _about_absent_ranks(stall, live, absent, world)
    is_blocked = any(one.view.waiting for one in live)
    have_parted = stall.kind is StallKind.MISMATCH or (is_leaving and is_blocked)
    found = partings.find_partings(world) if have_parted else []
    lines = [_headline(stall, live), _table(stall, standings)]
    if found:
        lines.append(partings.explain(found, [one.call for one in live if one.call]))
    if cleaning_up := stall.kind is StallKind.MISMATCH and _cleaning_up(live):
        lines.append(cleaning_up)
    elif have_parted and (found or not any(one.process.has_failed for one in standings)):
        now = [one.call or one.process.call_now(0, _site_of(one)) for one in standings]
        lines.append(partings.advice([*(parting.calls.values() for parting in found), now]))
    else:
        lines.append(_advice(stall, live))
    return "\n".join(filter(None, lines))


def slow_notice(standings: list[Standing], seconds: float) -> str:
    live = [one for one in standings if not one.view.ending]
    for standing in live:
        standing.view.doing = standing.view.doing.replace("stuck", "busy", 1)
    rows = _rows([(one, messages.activity(one.view)) for one in live])
    return (
        f"The job has been busy for {seconds:.0f} s without a batch or a collective. That may be "
        f"as it should, so it is left alone.\n{messages.table(rows)}"
    )


def _headline(stall: Stall, live: list[Standing]) -> str:
    if all(one.is_exiting or one.waits_for == "destroy_process_group" for one in live):
        return f"The job has ended its work, but has not exited for {stall.seconds:.0f} s."
    if stall.kind is StallKind.LINK and _is_connecting(live):
        backend = "NCCL" if live[0].process.uses_nccl else "gloo"
        return (
            f"Start-up has made no progress for {stall.seconds:.0f} s: the ranks cannot reach "
            f"each other while {backend} connects."
        )
    return messages.headline(stall, "The job")


def _table(stall: Stall, standings: list[Standing]) -> str:
    culprits = [one for one in standings if any(one.view is view for view in stall.culprits)]
    failed = [one for one in standings if one not in culprits and one.process.has_failed]
    rows = [(one, messages.activity(one.view)) for one in culprits + failed]
    awaited = messages.name_ranks(one.view.rank for one in culprits)
    for one in standings:
        if one not in culprits and one.view.waiting:
            text = messages.activity(one.view).replace("waiting in", f"waiting for {awaited} in", 1)
            rows.append((one, text))
    return messages.table(_rows(rows))


def _rows(texts: list[tuple[Standing, str]]) -> list[tuple[str, str]]:
    alone = [(one.process.name, text) for one, text in texts if one.view.rank < 0]
    return alone + partings.merged(
        (one.view.rank, text) for one, text in texts if one.view.rank >= 0
    )


def _advice(stall: Stall, live: list[Standing]) -> str:
    first = stall.culprits[0]
    if first.ending:
        return "The others cannot go on without it. End the job, and start it again."
    if first.phase == Phase.EXITING:
        return "Stop that thread or process before the script ends, or make it a daemon."
    if stall.kind is not StallKind.LINK:
        return messages.advice(stall)
    if all(one.waits_for == "destroy_process_group" for one in live):
        return "Finish or wait for every collective before destroy_process_group."
    variable = "NCCL_SOCKET_IFNAME" if live[0].process.uses_nccl else "GLOO_SOCKET_IFNAME"
    network = f"Check MASTER_ADDR and any firewall, and name the network interface in {variable}."
    if live[0].process.uses_nccl:
        network = f"{messages.PEER_TO_PEER_FIX} {network}"
    return f"{network} If this is only slow, raise {_FLAG}."


def _is_connecting(live: list[Standing]) -> bool:
    calls = [one.call for one in live if one.waits_for != JOINING]
    return all(call and call.position <= _FIRST_CALLS and not call.moment for call in calls)


def _absent_ranks(standings: list[Standing], world: World | None) -> list[int]:
    present = {one.view.rank for one in standings}
    return [rank for rank in range(world.membership.size if world else 0) if rank not in present]


def _about_absent_ranks(
    stall: Stall, live: list[Standing], absent: list[int], world: World | None
) -> str:
    """They were never started, or they run on other machines."""
    assert world
    names, membership = messages.name_ranks(absent), world.membership
    rows = _rows([(one, messages.activity(one.view)) for one in live])
    if all(one.waits_for == JOINING for one in live):
        rows.insert(0, (names, f"never joined {membership.address} from this machine"))
        advice = (
            f"The job expects {membership.size} ranks. Check the number of processes, and that all "
            "have the same MASTER_ADDR and MASTER_PORT. If there are other machines, see their "
            "reports."
        )
    else:
        rows.append((names, "not on this machine"))
        advice = (
            "The ranks on this machine only wait, which is normal while another one validates or "
            "saves. See the reports of the other machines, and compare the numbers of the calls."
        )
    if _is_connecting(live) and live[0].process.uses_nccl and live[0].process.has_joined:
        advice += f" If all wait here, NCCL cannot connect. {messages.PEER_TO_PEER_FIX}"
    headline = messages.headline(replace(stall, kind=StallKind.STUCK), "The job")
    return f"{headline}\n{messages.table(rows)}\n{advice}"


def _cleaning_up(live: list[Standing]) -> str:
    for one in live:
        if one.call and (handling := one.call.site.handling):
            error = f"{handling} {stacks.place(handling.stack)}".rstrip()
            return (
                f"Before that, {one.process.name} raised {error}. A collective in "
                "`except` or `finally` turns such an error into a hang: take it out."
            )
    return ""


def _site_of(standing: Standing) -> Site:
    return Site(standing.process.sighting.stack)
