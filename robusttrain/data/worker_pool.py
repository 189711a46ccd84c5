"""Start and stop a loader's workers, and give each the latest copy of the dataset."""

import contextlib
import dataclasses
import sys

import torch

from robusttrain.data import worker
from robusttrain.data.inheritance import pack_settings
from robusttrain.data.reading import Reader
from robusttrain.data.transport import Payload
from robusttrain.process.fork_server import Child, ForkServer
from robusttrain.process.rank_info import RankInfo
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import ControlDir


class Unsendable(Exception):
    """The dataset cannot be packed for another process. The message says why."""


class WorkerPool:
    def __init__(self, fork_server: ForkServer, control: ControlDir, rank_info: RankInfo) -> None:
        self.children: dict[int, Child] = {}  # by slot
        self._fork_server, self._control, self._rank_info = fork_server, control, rank_info
        self._payload: Payload | None = None
        self._settings = b""
        self._up_to_date: set[int] = set()  # the slots whose worker has this payload

    @property
    def has_dataset(self) -> bool:
        return self._payload is not None

    def pack(self, reader: Reader) -> bool:
        """Whether it differs from what was packed before."""
        fork_server, earlier = self._fork_server, self._payload
        try:
            copy, knows_main = dataclasses.replace(reader), fork_server.shares_modules
            payload = Payload(copy, knows_main, is_dataset=True, earlier=earlier)
            settings = pack_settings(payload.classes, knows_main)
        except Exception as error:
            raise Unsendable(f"{type(error).__name__}: {error}") from error
        has_changed = payload.has_changed or settings != self._settings
        self._drop_payload()
        self._payload, self._settings = payload, settings
        if has_changed:
            self._up_to_date.clear()
        if not earlier:
            module = type(reader.dataset).__module__
            libraries = [name for name in ("torchvision",) if name in sys.modules]
            fork_server.preload([worker.__name__, *libraries, *[module] * ("main__" not in module)])
        return has_changed

    def prepare(self, slot: int, workers: int) -> Child:
        """The slot's worker, running and with the dataset as it was last packed."""
        if slot not in self.children:
            self._start(slot, workers)
        if slot not in self._up_to_date:
            self._send_dataset(slot)
        return self.children[slot]

    def stop(self, slot: int) -> None:
        child = self.children.pop(slot)
        self._up_to_date.discard(slot)
        control, pid = self._control, child.pid
        child.close()
        for file in (control.worker_heartbeat(pid), control.stack_file(pid)):
            with contextlib.suppress(OSError):
                file.unlink()

    def stop_all(self) -> None:
        for slot in list(self.children):
            self.stop(slot)

    def close(self) -> None:
        self.stop_all()
        self._drop_payload()

    def _start(self, slot: int, workers: int) -> None:
        dtype = torch.get_default_dtype()
        child = self.children[slot] = self._fork_server.start(worker.serve)
        child.channel.send(worker.WorkerSetup(self._control, self._rank_info, slot, workers, dtype))

    def _send_dataset(self, slot: int) -> None:
        assert self._payload
        child, beat = self.children[slot], heartbeat.current()
        beat.await_worker(child.pid or heartbeat.WORKER_UNBORN)
        self._up_to_date.add(slot)
        child.channel.send((worker.LOAD, ()))
        child.channel.send_bytes(self._settings)
        self._payload.send(child.channel)
        beat.await_worker(0)

    def _drop_payload(self) -> None:
        if self._payload:
            self._payload.close()
            self._payload = None
