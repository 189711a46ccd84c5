"""Notice time lost to slow data, a slow rank or collectives. It is reported, never acted on."""

from dataclasses import dataclass

from robusttrain.watch.heartbeat import HeartbeatReading, Phase

_TRAINING = (Phase.FETCHING, Phase.COMPUTING, Phase.COMMITTING, Phase.REPORTING)
_WINDOW_SECONDS = 20.0
_WINDOW_STEPS = 5
_WORTH_A_NOTICE = 0.25
_MOST = 0.5
_LEAST_SECONDS_PER_STEP = 0.01
_MESSAGES = {
    "slow_data": "Training waits for data: rank {rank} spends {share:.0%} of its time fetching. "
    "Raise data.workers, or make samples cheaper to read.",
    "slow_rank": "The other ranks lose {share:.0%} of their time waiting for rank {rank}, which is "
    "slow. Look for another job on its device, throttling, or heavier samples.",
    "slow_collectives": "The ranks spend {share:.0%} of each step in collectives, so fewer devices "
    "may be quicker. Raise train.batch_size, so that each has more to compute, or lower "
    "run.devices.{sync_bn}",
}


@dataclass(frozen=True)
class Slowness:
    kind: str
    rank: int
    message: str


class PaceGuard:
    def __init__(self) -> None:
        self.start: dict[int, HeartbeatReading] = {}
        self.told: set[str] = set()

    def reset(self) -> None:
        """Call it after a stall, which must not count as slowness."""
        self.start = {}

    def check(self, readings: dict[int, HeartbeatReading], last: bool = False) -> list[Slowness]:
        if not readings or not all(reading.warm for reading in readings.values()):
            return []
        if self.start.keys() != readings.keys():
            self.start = readings
        step = min(reading.step for reading in readings.values())
        steps = step - min(reading.step for reading in self.start.values())
        seconds = max(self._spent(rank, readings[rank], *_TRAINING) for rank in readings)
        if steps < _WINDOW_STEPS or seconds < (1.0 if last else _WINDOW_SECONDS):
            return []
        waited = {
            rank: reading.waited - self.start[rank].waited for rank, reading in readings.items()
        }
        fetching = {rank: self._spent(rank, readings[rank], Phase.FETCHING) for rank in readings}
        exchanges = min(p.collectives - self.start[r].collectives for r, p in readings.items())
        self.start = readings
        slowest = min(waited, key=lambda rank: waited[rank])
        most_starved = max(fetching, key=lambda rank: fetching[rank])
        losses = {
            "slow_data": (most_starved, fetching[most_starved], _WORTH_A_NOTICE),
            "slow_rank": (slowest, max(waited.values()) - waited[slowest], _WORTH_A_NOTICE),
            # The slowest rank waits for nobody, so this is the cost of the collectives.
            "slow_collectives": (slowest, waited[slowest] - fetching[most_starved], _MOST),
        }
        found, advice = [], _sync_bn_advice(round(exchanges / steps))
        for kind, (rank, lost, least) in losses.items():
            matters = lost > max(least * seconds, _LEAST_SECONDS_PER_STEP * steps)
            if matters and kind not in self.told:
                self.told.add(kind)
                facts = {"rank": rank, "share": min(lost / seconds, 1), "sync_bn": advice}
                found.append(Slowness(kind, rank, _MESSAGES[kind].format(**facts)))
        return found

    def _spent(self, rank: int, now: HeartbeatReading, *phases: Phase) -> float:
        return sum(now.seconds[phase] - self.start[rank].seconds[phase] for phase in phases)


def _sync_bn_advice(exchanges: int) -> str:
    text = (
        f" SyncBN makes about {exchanges} exchanges a step. train.sync_bn=false saves them, but "
        "then the result depends on the number of devices."
    )
    return text if exchanges else ""
