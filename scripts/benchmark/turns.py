"""Let contenders take turns on the machine, and time their steps."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from robusttrain.rundir.files import read_json
from scripts.benchmark.contender import Contender, Entry
from scripts.benchmark.stamps import Stamp


class Player(Contender):
    """A contender that trains only in its turns. Between them, all its processes are suspended."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry, takes_turns=True)
        self.step = 0
        self.pace = 0.0  # seconds for a step, in the latest turn
        self.seconds_played = 0.0

    def play(self, untimed: int, timed: int) -> float:
        """The mean time of the timed steps. The others refill the caches and the GPU's queue."""
        assert self.turn
        first, self.step = self.step + untimed, self.step + untimed + timed
        self.tell_all("resume")
        started = time.monotonic()
        self.turn.begin(first, self.step)
        self.rest()
        times = {stamp.step: stamp.time for stamp in self.stamps()}
        self.seconds_played += times[self.step] - started
        self.pace = (times[self.step] - times[first]) / timed
        return self.pace

    def rest(self) -> None:
        """Suspend it, once every rank has reached the end of the turn."""

        def arrived() -> list[Stamp]:
            return [stamp for stamp in self.stamps_of_all_ranks() if stamp.step == self.step]

        self.wait_for(lambda: len(arrived()) >= self.entry.ranks)
        self.tell_all("suspend")

    def seconds_fetching(self) -> float:
        """The total so far, from status.json, which robusttrain's watcher writes once a second."""
        status = self.run_dir / "status.json"
        watcher = self.roots[0]
        watcher.resume()  # only the watcher: the workers would fill their queue outside a turn
        self.wait_for(lambda: read_json(status).get("step") == self.step)
        watcher.suspend()
        return read_json(status)["seconds"].get("fetching", 0.0)


@contextlib.contextmanager
def warmed_up(entries: Mapping[str, Entry], steps: int) -> Iterator[dict[str, Player]]:
    """All start at once, to save time. Each takes its first steps alone, since cuDNN chooses its
    algorithms by timing them."""
    with contextlib.ExitStack() as stack:
        players = {
            name: stack.enter_context(contextlib.closing(Player(entry)))
            for name, entry in entries.items()
        }
        for player in players.values():
            player.rest()
        for player in players.values():
            player.play(steps - steps // 2, steps // 2)
            player.seconds_played = 0.0
        yield players


def take_turns(
    players: Mapping[str, Player], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each one's mean step time in each round. Short turns spread the machine's drift evenly."""
    times: dict[str, list[float]] = {name: [] for name in players}
    names = list(players)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            steps = max(round(seconds / players[name].pace), 2)
            times[name].append(players[name].play(max(steps // 4, 1), steps))
    return times
