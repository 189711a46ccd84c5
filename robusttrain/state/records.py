"""Every rank's copies of its state, exchanged so that any one rank can write a checkpoint."""

import dataclasses
import hashlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from robusttrain.checkpoint.snapshot import on_device_marker
from robusttrain.distributed.communicator import Communicator
from robusttrain.state.probes import checksum, is_dense
from robusttrain.state.tracker import Key
from robusttrain.state.values import arrays_in

# What a record does. Checkpoints store these words.
SET, FILL, DELETE, LEAVE_OUT = "set", "fill", "delete", "leave out"
EXTEND, PATCH = "extend", "patch"  # on top of the records before it
_NAME = "the exchange of the ranks' own state"
_ELSEWHERE: Any = object()


@dataclasses.dataclass(eq=False)
class StateRecord:
    """One write to an attribute. Ranks whose values are equal share one object."""

    action: str
    value: Any  # encoded; _ELSEWHERE for another rank's that was too large to send
    size: int = -1
    is_alias: bool = False  # of the live value, so it is right only when it is made

    def __post_init__(self) -> None:
        if self.size < 0:
            dense = (a for a in arrays_in(self.value) if not isinstance(a, Tensor) or is_dense(a))
            items = len(self.value) if isinstance(self.value, list | tuple) else 1
            self.size = sum(array.nbytes for array in dense) + 8 * items

    @property
    def is_here(self) -> bool:
        return self.value is not _ELSEWHERE


Entry = tuple[StateRecord, ...]  # a whole value, and then the changes to it
Updates = dict[Key, StateRecord | None]  # None forgets the attribute


class RankRecords:
    """`entries[rank]` is that rank's state at the last point that all ranks are known to share."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.entries: list[dict[Key, Entry]] = [{} for _ in range(comm.world_size)]

    @property
    def own(self) -> dict[Key, Entry]:
        return self.entries[self._comm.rank]

    def exchange(self, own: Updates, budget: int, note: Any) -> tuple[list[Updates], list[Any]]:
        """All ranks' updates and notes. Past `budget` bytes, only a digest of a value is sent."""
        if self._comm.world_size == 1:
            return [own], [note]
        packed: dict[Key, Any] = dict.fromkeys(own)
        large = {}
        for key, record in sorted(own.items(), key=lambda item: item[1].size if item[1] else 0):
            if (
                record
                and not record.is_alias
                and record.size <= budget
                and len(data := _pickled(record)) <= budget
            ):
                packed[key], budget = (record.action, record.size, False, data), budget - len(data)
            elif record:
                large[key] = record
        packed |= {
            k: (large[k].action, large[k].size, large[k].is_alias, d)
            for k, d in _digests(large).items()
        }
        messages = self._comm.all_gather_object((packed, note), _NAME)

        def unpacked(key: Key, theirs: Any) -> StateRecord | None:
            if theirs is None or theirs == packed.get(key):
                return theirs and own[key]
            action, size, is_alias, data = theirs
            value = _ELSEWHERE if isinstance(data, str) else pickle.loads(data)
            return StateRecord(action, value, size, is_alias)

        updates = [{k: unpacked(k, v) for k, v in sent.items()} for sent, _ in messages]
        return updates, [note for _, note in messages]

    def accept(self, updates: list[Updates]) -> None:
        for entries, changed in zip(self.entries, updates, strict=True):
            for key, record in changed.items():
                if record is None:
                    entries.pop(key, None)
                else:
                    earlier = entries[key] if record.action in (EXTEND, PATCH) else ()
                    entries[key] = (*earlier, record)

    def refresh(self, own: Updates) -> None:
        """With no exchange: also for each rank whose value was equal when it was last compared."""
        before = dict(self.own)
        sharing = (
            {k: r for k, r in own.items() if e.get(k) == before.get(k)} for e in self.entries
        )
        self.accept(list(sharing))

    def differing(self) -> list[Key]:
        keys = dict.fromkeys(key for entries in self.entries for key in entries)
        return [k for k in keys if any(other.get(k) != self.own.get(k) for other in self.entries)]

    def incomplete(self) -> list[Key]:
        """The attributes of which another rank has the only copy."""
        others = [entries for entries in self.entries if entries is not self.own]
        return [
            key
            for key in self.differing()
            if any(r.is_alias or not r.is_here for one in others for r in one.get(key, ()))
        ]

    def gather(self) -> None:
        """On all ranks: give rank 0 the values that were too large to exchange."""
        wanted = [
            [
                (key, n)
                for key, entry in entries.items()
                for n, r in enumerate(entry)
                if not r.is_here
            ]
            for entries in self.entries
        ]
        wanted = self._comm.broadcast_object(wanted, _NAME)
        if any(wanted):
            own = [_pickled(self.own[key][n]) for key, n in wanted[self._comm.rank]]
            parts = self._comm.gather_object(own, _NAME)
            for entries, places, values in zip(self.entries, wanted, parts, strict=False):
                for (key, n), data in zip(places, values, strict=True):
                    entries[key][n].value = pickle.loads(data)

    def stored(self) -> list[dict[Key, Any]]:
        """For a checkpoint: rank 0's entries, then what differs on each other rank."""
        first = self.entries[0]
        return [
            {
                key: [(record.action, record.value) for record in entries.get(key, ())]
                for key in {**first, **entries}
                if entries is first or entries.get(key) != first.get(key)
            }
            for entries in self.entries
        ]


def stored_for(stored: list[dict[Key, Any]], rank: int) -> dict[Key, Entry]:
    merged = {**stored[0], **stored[rank]}
    return {
        key: tuple(StateRecord(*pair) for pair in pairs) for key, pairs in merged.items() if pairs
    }


class _Pickler(pickle.Pickler):
    """Equal values give equal bytes, which torch's own pickling does not promise."""

    def __init__(self, stream: io.BytesIO, found: list[Tensor] | None = None) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.fast, self.found = True, found

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_dense(value):
            return NotImplemented
        if self.found is not None:
            self.found.append(value)
            return str, (f"{value.dtype}{value.shape}",)
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.reshape(-1))
        raw = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return _tensor, (raw, value.dtype, tuple(value.shape), value.is_cpu)


def _tensor(raw: bytes, dtype: torch.dtype, shape: tuple[int, ...], is_cpu: bool) -> Any:
    flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    return flat.view(shape) if is_cpu else on_device_marker(flat.view(shape))


def _pickled(record: StateRecord, found: list[Tensor] | None = None) -> bytes:
    _Pickler(stream := io.BytesIO(), found).dump(record.value)
    return stream.getvalue()


def _digests(records: dict[Key, StateRecord]) -> dict[Key, str]:
    """With one read of the device, however many tensors there are."""
    found: dict[Key, list[Tensor]] = {key: [] for key in records}
    outlines = {key: _pickled(record, found[key]) for key, record in records.items()}
    sums = {key: list(map(checksum, tensors)) for key, tensors in found.items()}
    on_device = [one for each in sums.values() for one in each if isinstance(one, Tensor)]
    read = iter(torch.stack(on_device).tolist() if on_device else ())
    numbers = {k: [next(read) if isinstance(s, Tensor) else s for s in sums[k]] for k in sums}
    return {k: hashlib.sha1(outlines[k] + str(numbers[k]).encode()).hexdigest() for k in records}
