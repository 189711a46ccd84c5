"""Fetch requests in order, through workers that may die, stall or be recycled.

torch's DataLoader cannot replace one worker, and when one dies it raises in unrelated code.
"""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from robusttrain.data import worker
from robusttrain.data.quarantine import samples_to_avoid
from robusttrain.data.reading import BadSample, Reader, StepBatches, UnreadableDataset
from robusttrain.data.sampling import Request
from robusttrain.data.transport import receive
from robusttrain.data.worker_pool import Unsendable, WorkerPool
from robusttrain.errors import ConfigError, PeerLost, Stalled, TrainingFailed
from robusttrain.process.fork_server import Child, ForkServer
from robusttrain.process.rank_info import RankInfo
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.remedies import Remedies, StalledSample
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.control_dir import ControlDir, Flag
from robusttrain.watch.heartbeat import NO_SAMPLE, HeartbeatReading, read_heartbeat
from robusttrain.watch.messages import name_exit, name_sample
from robusttrain.watch.resources import usable_cores
from robusttrain.wording import listed

_AHEAD_PER_WORKER = 2
_MAX_DEATHS_PER_BATCH = 8
_CHECKED_SAMPLES, _CHECKED_REQUESTS = 32, 8  # the first ones, for changes to the dataset's data
_MAX_REPLAYS = 4  # of a stream, in one epoch
_DRAIN_SECONDS = 2.0  # a worker that is busy for longer with outdated requests is replaced
_RECYCLE_WINDOW = 15.0  # seconds; a second recycling within it halves the workers


def fitting_workers(local_ranks: int, on_gpu: bool, is_stream: bool) -> int:
    """The default number of loader workers for each rank.

    Few on a CPU, where the model needs the cores. At most one for a stream, which might not shard
    itself by worker.
    """
    cores = usable_cores() // local_ranks
    workers = max(min(cores - 1, 8), 1) if on_gpu else min(cores // 4, 4)
    return min(workers, 1) if is_stream else workers


@dataclass(frozen=True)
class LoaderContext:
    fork_server: ForkServer
    control: ControlDir
    rank_info: RankInfo
    events: EventLog
    remedies: Remedies
    current_step: Callable[[], int]
    pinned: bool = False


@dataclass
class _Pending:
    request: Request
    slot: int
    check: int  # as for `Reader.read`
    deaths: int = 0  # of workers, while they read this request
    fetched: StepBatches | None = None


class Loader:
    def __init__(self, reader: Reader, workers: int, context: LoaderContext) -> None:
        self.reader = reader
        self.workers = workers
        self.context = context
        self._avoid: dict[int, int] = {}
        self._requests: Iterator[Request] = iter(())
        self._again: deque[Request] = deque()  # come before `_requests`
        self._pending: deque[_Pending] = deque()
        self._pool = WorkerPool(context.fork_server, context.control, context.rank_info)
        self._issued = 0
        self._served_since_change: int | None = None
        self._is_on_demand = False  # while the dataset changes at every step
        self._recycle_requests = context.control.flags[Flag.RECYCLE_WORKERS]
        self._recycled_at = -_RECYCLE_WINDOW
        self._checks = self._checked_samples = self._replays = 0
        self._unreadable: set[int] = set()  # in the rank too
        self._warnings: set[str] = set()

    def refresh_quarantine(self) -> None:
        """Reload the list of samples that have stalled, also on other ranks or before a restart."""
        self._avoid = samples_to_avoid(self.context.remedies, self.reader.split)

    def feed(self, requests: Iterator[Request]) -> None:
        """Drop all pending requests, and start fetching `requests`."""
        if self._pending:
            self._pool.stop_all()
        self._pending.clear()
        self._again.clear()
        self.reader.search_again()
        self._requests, self._issued = requests, 0
        self._ask_ahead()

    def update(self) -> bool:
        """If the dataset has changed, drop what was fetched from the old copy, and return True.

        A stream must then be fed again, since its workers have read past the current step.
        """
        self.reader.search_again()
        if not self.workers or not self._pool.has_dataset or not self._pack_dataset():
            return False
        if self.reader.is_stream:
            self._replays += bool(self._pending)
            self._pool.stop_all()
            self._pending.clear()
            if self._replays == _MAX_REPLAYS and self.workers == 1:
                self._go_on_in_the_rank(
                    "Hooks keep changing it, and each change replays the stream in the worker."
                )
            return True
        self._drain()
        self._again.extendleft(pending.request for pending in reversed(self._pending))
        self._issued -= len(self._pending)
        self._pending.clear()
        self._is_on_demand = self._served_since_change == 1 or self._is_on_demand
        self._served_since_change = 0
        return True

    def next(self) -> StepBatches | None:
        """The next request's batches, or None when there are no more requests."""
        if self._served_since_change is not None:
            self._is_on_demand &= self._served_since_change == 0
            self._served_since_change += 1
        self._ask_ahead()
        if not self._pending:
            request = self._next_request()
            if not request:
                return None
            return self._checked(self._read_here(self.reader, request, self._next_check(request)))
        head = self._pending[0]
        while head.fetched is None:
            self._obey_flags()
            self._receive(head, timeout=0.1)
        heartbeat.current().await_worker(0)
        self._pending.popleft()
        if not self._is_on_demand:
            self._ask_ahead()
        return self._checked(head.fetched)

    def peek(self) -> StepBatches | None:
        """What `next` will return, if a worker has it ready. Does not consume it."""
        if self._pending and self._pending[0].fetched is None:
            self._receive(self._pending[0], timeout=0)
            heartbeat.current().await_worker(0)
        return self._pending[0].fetched if self._pending else None

    def count_rest(self) -> tuple[int, bool]:
        """How many samples of a stream are still unused, and whether that count is complete."""
        self._requests, self._replays, rest = iter(()), 0, 0
        while self._pending and (fetched := self.next()):
            rest += fetched.left_over + len(fetched.all_indices)
        counts = [] if self.workers else [self.reader.count_rest()]
        for child in self._pool.children.values():
            with contextlib.suppress(OSError, EOFError):
                child.channel.send(("count_rest", ()))
                counts.append(receive(child.channel) if child.channel.poll(5) else (0, False))
        complete = all(isinstance(count, tuple) and count[1] for count in counts)
        self._pool.stop_all()
        return rest + sum(count[0] for count in counts if isinstance(count, tuple)), complete

    def close(self) -> None:
        self._pool.close()

    def _next_request(self) -> Request | None:
        return self._again.popleft() if self._again else next(self._requests, None)

    def _next_check(self, request: Request) -> int:
        """A stream cannot be read twice. The workers of each evaluation get a new copy."""
        reader = self.reader
        is_copied = self.workers and reader.split != "train"
        is_done = self._checks >= _CHECKED_REQUESTS or self._checked_samples >= _CHECKED_SAMPLES
        if reader.rank or reader.is_stream or is_copied or is_done:
            return 0
        self._checks += 1
        self._checked_samples += sum(map(len, request.micro_batches))
        return self._checks

    def _checked(self, fetched: StepBatches) -> StepBatches:
        if fetched.changed_data:
            self._checks = _CHECKED_REQUESTS
            self._warn_once(
                "changed data",
                f"Reading the {self.reader.split} set changes its own data, in "
                f"{listed(fetched.changed_data, 4)}: a sample is different each "
                "time it is read with the same seed. The changes add up from epoch to epoch. In "
                "__getitem__, work on a copy: .copy(), .clone() or copy.deepcopy().",
            )
        return fetched

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            self.context.events.announce("warning", self.context.current_step(), message)

    def _second_opinion(self, request: Request, reply: Any) -> Any:
        """Before a sample is given up, the rank tries it: it may have what a worker lacks."""
        if isinstance(reply, UnreadableDataset):
            suspects = [reply.sample]
        else:
            suspects = [bad for bad in getattr(reply, "bad", ()) if not bad.recovered]
        for bad in suspects:
            if bad.index in self._avoid or bad.index in self._unreadable:
                continue
            heartbeat.current().await_worker(0)
            with self._surviving_a_stall():
                is_readable = self.reader.can_read(request, bad.index)
                heartbeat.current().set_sample(NO_SAMPLE)
                if is_readable:
                    self._warn_once("workers lack", _only_in_the_rank(self.reader, bad))
                    with self.reader.borrowed() as reader:
                        return self._read_here(reader, request)
            self._unreadable.add(bad.index)
        return reply

    def _read_here(self, reader: Reader, request: Request, check: int = 0) -> StepBatches:
        while True:
            with self._surviving_a_stall():
                return reader.read(request, self._avoid, check)

    @contextlib.contextmanager
    def _surviving_a_stall(self) -> Iterator[None]:
        try:
            yield
        except Stalled:
            reading = read_heartbeat(self.context.control.rank_heartbeat(self.reader.rank))
            if not reading or reading.sample < 0:
                raise
            heartbeat.current().set_sample(NO_SAMPLE)
            self._lost_sample(reading, f"Rank {self.reader.rank} was interrupted", "stall")

    def _ask_ahead(self) -> None:
        if self.workers and not self._pool.has_dataset:
            self._pack_dataset()
        depth = 1 if self._is_on_demand else _AHEAD_PER_WORKER * self.workers
        while self.workers and len(self._pending) < depth:
            if (request := self._next_request()) is None:
                return
            self._pending.append(
                _Pending(request, self._issued % self.workers, self._next_check(request))
            )
            self._issued += 1
            self._send(self._pending[-1])

    def _pack_dataset(self) -> bool:
        """Whether it differs from what was packed before."""
        try:
            return self._pool.pack(self.reader)
        except Unsendable as reason:
            self._do_without_workers(str(reason))
            return True

    def _drain(self) -> None:
        """Discard the replies on their way. A worker that is sending one cannot receive."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for pending in self._pending:
            if pending.fetched is None and (child := self._pool.children.get(pending.slot)):
                with contextlib.suppress(EOFError, OSError):
                    if child.channel.poll(max(deadline - time.monotonic(), 0)):
                        receive(child.channel)
                        heartbeat.note_progress()
                        continue
                self._pool.stop(pending.slot)

    def _send(self, pending: _Pending) -> None:
        with contextlib.suppress(OSError):  # `_receive` replaces a dead worker later
            child = self._pool.prepare(pending.slot, self.workers)
            child.channel.send(("read", (pending.request, self._avoid, pending.check)))

    def _receive(self, head: _Pending, timeout: float) -> None:
        if not self.workers:
            head.fetched = self._read_here(self.reader, head.request, head.check)
            return
        child = self._pool.children[head.slot]
        heartbeat.current().await_worker(child.pid or heartbeat.WORKER_UNBORN)
        try:
            if not child.channel.poll(timeout) and child.poll() is None:
                return
            if not child.channel.poll():
                raise EOFError
            reply = receive(child.channel, pinned=self.context.pinned)
        except (EOFError, OSError):
            self._replace_worker(head, child)
            return
        reply = self._second_opinion(head.request, reply)
        if isinstance(reply, worker.WorkerError) and reply.at_start:
            self._do_without_workers(reply.summary)
        elif isinstance(reply, Exception):
            heartbeat.current().await_worker(0)
            raise reply
        else:
            head.fetched = reply

    def _replace_worker(self, head: _Pending, child: Child) -> None:
        status, control = child.poll(timeout=1), self.context.control
        reading = read_heartbeat(control.worker_heartbeat(child.pid))
        what = f"A loader worker of rank {self.reader.rank} {name_exit(status)}"
        place = ""
        with contextlib.suppress(OSError):
            dump = control.stack_file(child.pid).read_text(errors="replace")
            place = stacks.place(stacks.working_stack(dump))
        head.deaths += 1
        if head.deaths > _MAX_DEATHS_PER_BATCH * (1 if reading and reading.sample >= 0 else 0.25):
            raise TrainingFailed(
                f"{what} {place or 'again'}: {head.deaths} times on one batch. Run with "
                "data.workers=0 to see the fault in the rank itself."
            )
        self._pool.stop(head.slot)
        if reading and reading.sample >= 0:
            self._lost_sample(reading, what, "worker_restart", place)
        else:
            message = f"{what}{', ' + place if place else ''}. Starting another."
            self.context.events.announce("worker_restart", self.context.current_step(), message)
        self._resend(head.slot)

    def _lost_sample(
        self, reading: HeartbeatReading, what: str, kind: str, place: str = ""
    ) -> None:
        step = self.context.current_step()
        message = f"{what} while loading {name_sample(reading.sample, reading.file)}"
        message += f", {place}." if place else "."
        stalled = StalledSample(self.reader.split, reading.sample, reading.epoch)
        problem = self.context.remedies.add(stalled)
        self.context.events.record(stalled.kind, step, message, **dataclasses.asdict(stalled))
        self.refresh_quarantine()
        plan = "Going on without it" if reading.sample in self._avoid else "Trying it again"
        self.context.events.announce(
            kind, step, f"{message} {plan}. {problem}".rstrip(), sample=reading.sample
        )

    def _obey_flags(self) -> None:
        flags = self.context.control.flags
        if flags[Flag.ABORT]:
            raise PeerLost(f"Rank {self.reader.rank} lost contact with the others.")
        if flags[Flag.RECYCLE_WORKERS] != self._recycle_requests:
            self._recycle_requests, now = flags[Flag.RECYCLE_WORKERS], time.monotonic()
            self._pool.stop_all()
            is_repeated = now - self._recycled_at < _RECYCLE_WINDOW
            if is_repeated and self.workers > 1 and not self.reader.is_stream:
                self.workers //= 2
                for pending in self._pending:
                    pending.slot %= self.workers
                message = f"Rank {self.reader.rank} goes on with {self.workers} loader worker(s)."
                self.context.events.announce("fallback", self.context.current_step(), message)
            self._recycled_at = now
            for slot in range(self.workers):
                self._resend(slot)

    def _resend(self, slot: int) -> None:
        for pending in self._pending:
            if pending.slot == slot and pending.fetched is None:
                self._send(pending)

    def _do_without_workers(self, reason: str) -> None:
        if self.reader.is_stream and self.workers > 1:
            raise ConfigError(
                f"The {self.reader.split} stream cannot be sent to loader workers ({reason}). Open "
                "files and connections inside __iter__, or set data.workers=0."
            )
        self._go_on_in_the_rank(
            f"It cannot be sent to another process ({reason[:200]}); open files and connections on "
            "first use, not in __init__."
        )

    def _go_on_in_the_rank(self, reason: str) -> None:
        self._pool.stop_all()
        self.workers = 0
        heartbeat.current().await_worker(0)
        message = f"Reading the {self.reader.split} set without workers. {reason}"
        self.context.events.announce("fallback", self.context.current_step(), message)


def _only_in_the_rank(reader: Reader, bad: BadSample) -> str:
    return (
        f"Rank {reader.rank} can read {reader.split} {name_sample(bad.index, bad.file)}, but its "
        f"loader worker could not: {bad.error}\nThe rank reads such batches itself, which is slow. "
        "Unless the fault was brief, workers lack something that was set up while the run was "
        "built, such as a decoder or a global. Set it up when the dataset's module is imported, or "
        "in __getitem__."
    )
