"""Count a job's backward passes, and record its collectives.

torch's flight recorder is not used for the record: old versions have none, and it is lost when a
mismatch aborts the process. The hooks sit on `ProcessGroup`, below every function of
`torch.distributed`. DDP calls its collectives from C++, so around each of its *sections* they are
counted by the group's sequence number.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import struct
import sys
import weakref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    from robusttrain.watch.command.injected.recorder import JobRecorder

# position, group, site, batch, backward passes, length of the last pass, text, serial number.
# The serial number is written last, so a reader that sees it sees the whole record.
CALL = struct.Struct("qiiqqq72sq")
RING_LENGTH = 8192
GRADIENTS = "DDP's all_reduce of the gradients"
BUFFERS = "DDP's broadcast of weights or buffers"
BUCKETS = "DDP's broadcast of its buckets"
SHAPES = "DDP's comparison of the models"

# Each method's usual name, and the argument that must have one size on all ranks
_COLLECTIVES = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", None),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "allgather": ("all_gather", 1),
    "_allgather_base": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "allgather_coalesced": ("all_gather", None),
    "allgather_into_tensor_coalesced": ("all_gather", None),
    "all_gather_single_coalesced": ("all_gather", None),
    "gather": ("gather", 1),
    "gather_single": ("gather", 1),
    "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", None),
    "_reduce_scatter_base": ("reduce_scatter", 0),
    "reduce_scatter_single": ("reduce_scatter", 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", None),
    "reduce_scatter_single_coalesced": ("reduce_scatter", None),
    "alltoall": ("all_to_all", None),
    "alltoall_base": ("all_to_all", None),
    "all_to_all_single": ("all_to_all", None),
    "barrier": ("barrier", None),
    "monitored_barrier": ("monitored_barrier", None),
}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MOST_SITES = 5000


class _Group:
    def __init__(self, number: int, group: Any, backend: str) -> None:
        self.number, self.reference = number, weakref.ref(group)
        self.has_several_backends = ":" in backend  # as in cpu:gloo,cuda:nccl
        self.position = 0  # collectives so far
        self.is_ddps = False  # other groups may be in use on other threads during a section
        self.sequence: int | None = None  # torch's count at that position, during a section

    def read_sequence(self) -> int | None:
        group: Any = self.reference()
        if not self.is_ddps or group is None:
            return None
        with contextlib.suppress(Exception):
            if not self.has_several_backends:
                return group._get_sequence_number_for_group()
            backends = map(group._get_backend, group._device_types)
            return sum(
                {id(one): one._get_sequence_number_for_group() for one in list(backends)}.values()
            )
        return None

    def unrecorded(self) -> int:
        before, now = self.sequence, self.read_sequence()
        return 0 if before is None or now is None else max(now - before, 0)


class TorchHooks:
    def __init__(self, names: Any, recorder: JobRecorder, torch: Any) -> None:
        self.names, self.recorder, self.torch = names, recorder, torch
        self.forget()

    def forget(self) -> None:
        """At the start, and in each fork."""
        self.groups: dict[int, _Group] = {}
        self.group_numbers, self.serials = itertools.count(1), itertools.count(1)
        self.sites: dict[tuple[Any, ...], int] = {}
        self.codes: list[CodeType] = []  # kept, so that their ids stay theirs
        self.ring: Any = None
        self.joins = self.section = 0

    def tick(self) -> None:
        self.recorder.state[self.names.MOVED_AT] = self.names.now()

    def hook_collective(self, method: Callable[..., Any], name: str, index: int | None) -> Any:
        def collective(process_group: Any, *arguments: Any, **options: Any) -> Any:
            group = None
            try:
                group = self.group_of(process_group)
                if group:
                    if self.section:
                        self.record_unrecorded(group)
                    self.record(group, self.site(""), _describe(name, index, arguments))
            except Exception as error:
                self.give_up(error)
            try:
                return method(process_group, *arguments, **options)
            finally:
                if group and self.section:
                    group.sequence = group.read_sequence()

        return collective

    def hook_section(self, function: Callable[..., Any], label: str) -> Any:
        names = self.names

        def section(*arguments: Any, **options: Any) -> Any:
            if self.section:  # a backward pass inside another
                return function(*arguments, **options)
            state = self.recorder.state
            try:
                state[names.MOVED_AT] = names.now()
                state[names.STEPS] += label == GRADIENTS
                own = self.group_of(arguments[0]) if label in (BUFFERS, SHAPES) else None
                if own:
                    own.is_ddps = True
                    state[names.DDP_GROUP] = own.number
                if state[names.DDP_GROUP]:
                    for group in list(self.groups.values()):
                        group.sequence = group.read_sequence()
                    state[names.SECTION] = self.section = self.site(label)
            except Exception as error:
                self.give_up(error)
            try:
                return function(*arguments, **options)
            finally:
                try:
                    for group in list(self.groups.values()):
                        self.record_unrecorded(group)
                except Exception as error:
                    self.give_up(error)
                state[names.SECTION] = self.section = 0

        return section

    def hook_join(self, init: Callable[..., Any]) -> Any:
        def init_process_group(*arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):
                import inspect

                given = inspect.signature(init).bind(*arguments, **options).arguments
                self.joins += 1
                self.join(given.get("rank", -1), given.get("world_size", -1), given)
            result = init(*arguments, **options)
            with contextlib.suppress(Exception):
                distributed = self.torch.distributed
                self.join(distributed.get_rank(), distributed.get_world_size(), given)
                self.recorder.post("joined", backend=self.backend_of(None))
            return result

        return init_process_group

    def join(self, rank: int, size: int, given: dict[str, Any]) -> None:
        variables = os.environ
        address = given.get("init_method") or "env://"
        if address == "env://":
            address = f"{variables.get('MASTER_ADDR', '')}:{variables.get('MASTER_PORT', '')}"
        self.tick()
        self.recorder.serve()
        self.recorder.post(
            "join",
            rank=int(variables["RANK"] if rank in (-1, None) else rank),
            size=int(variables["WORLD_SIZE"] if size in (-1, None) else size),
            address=address.partition("?")[0],
            attempt=variables.get("TORCHELASTIC_RESTART_COUNT", ""),
            backend=str(given.get("backend") or ""),
            stack=self.names.describe_stack(sys._getframe(1)),
        )

    def hook_point_to_point(self, method: Callable[..., Any]) -> Any:
        """These are not compared, but some backends count them in the sequence number."""

        def send_or_receive(process_group: Any, *arguments: Any, **options: Any) -> Any:
            self.tick()
            group = self.groups.get(id(process_group)) if self.section else None
            if group:
                with contextlib.suppress(Exception):
                    self.record_unrecorded(group)
            try:
                return method(process_group, *arguments, **options)
            finally:
                if group:
                    group.sequence = group.read_sequence()

        return send_or_receive

    def group_of(self, process_group: Any) -> _Group | None:
        """None for a group that `torch.distributed` does not list, whose ranks are unknown."""
        group = self.groups.get(id(process_group))
        if group and group.reference() is process_group:
            return group
        c10d = self.torch.distributed.distributed_c10d
        world = getattr(c10d, "_world", None)
        names = world.pg_names if world else c10d._pg_names
        ranks = world.pg_group_ranks if world else c10d._pg_group_ranks
        if process_group not in names:
            self.tick()
            return None
        self.groups = {key: one for key, one in self.groups.items() if one.reference() is not None}
        backend = self.backend_of(process_group)
        group = _Group(next(self.group_numbers), process_group, backend)
        self.groups[id(process_group)] = group
        self.recorder.post(
            "group",
            number=group.number,
            name=f"{self.joins}/{names[process_group]}",
            shown="" if process_group is c10d.GroupMember.WORLD else names[process_group][:8],
            ranks=sorted(ranks[process_group]),
            backend=backend,
        )
        return group

    def backend_of(self, process_group: Any) -> str:
        distributed = self.torch.distributed
        name = str(distributed.get_backend(process_group))
        return distributed.get_backend_config(process_group) if name == "undefined" else name

    def site(self, label: str) -> int:
        """A number for the stack that has called the hook."""
        error = sys.exc_info()[1]
        key: list[Any] = [label, self.section, self.torch.is_grad_enabled(), type(error)]
        caller = sys._getframe(2)
        frame: FrameType | None = caller
        while frame:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        number = self.sites.get(tuple(key))
        if number is None:
            if len(self.sites) >= _MOST_SITES:
                return -1
            number = self.sites[tuple(key)] = len(self.sites) + 1
            frame = caller
            while frame:
                self.codes.append(frame.f_code)
                frame = frame.f_back
            stack = self.names.describe_stack(caller)
            facts = {"label": label, "section": self.section, "grad": key[2]}
            facts["handling"] = self.names.describe_error(error)
            self.recorder.post("site", number=number, stack=stack, **facts)
        return number

    def record(self, group: _Group, site: int, text: bytes) -> None:
        names, state = self.names, self.recorder.state
        state[names.MOVED_AT] = names.now()
        group.position += 1
        if self.ring is None:
            self.ring = bytearray(CALL.size * RING_LENGTH)  # if the file cannot be made
            self.ring = self.recorder.share("calls", len(self.ring))
        serial = next(self.serials)
        CALL.pack_into(
            self.ring,
            serial % RING_LENGTH * CALL.size,
            *(group.position, group.number, site),
            *(state[names.BATCH], state[names.STEPS], state[names.PASS_LENGTH], text, serial),
        )

    def record_unrecorded(self, group: _Group) -> None:
        count, group.sequence = group.unrecorded(), None
        for _ in range(min(count, RING_LENGTH)):
            self.record(group, self.section, b"")

    def give_up(self, error: Exception) -> None:
        """The counts can no longer be trusted. The job goes on."""
        if self.recorder.is_complete:
            self.recorder.is_complete = False
            self.recorder.post("incomplete", why=f"{type(error).__name__}: {error}")

    def describe(self) -> dict[str, Any]:
        """For a snapshot. It runs on the recorder's thread, and changes nothing."""
        groups = list(self.groups.values())
        return {
            "started": {one.number: one.position + one.unrecorded() for one in groups},
            "gpu_waits": self.gpu_waits() if groups else False,
        }

    def gpu_waits(self) -> bool | None:
        """Whether a collective of NCCL is unfinished. None without the flight recorder."""
        if not self.torch.cuda.is_initialized():
            return False
        with contextlib.suppress(Exception):
            import pickle

            dump = self.torch._C._distributed_c10d._dump_nccl_trace(False, False, True)
            return max(
                int(one["last_completed_collective"]) < int(one["last_enqueued_collective"])
                for one in pickle.loads(dump)["pg_status"].values()
            )
        return None


def _describe(name: str, index: int | None, arguments: tuple[Any, ...]) -> bytes:
    """Such as `broadcast|float32|2,3|0`: the name, the dtype, the shape and the root."""
    tensor = arguments[index] if index is not None and index < len(arguments) else None
    while isinstance(tensor, list):
        tensor = tensor[0] if tensor else None
    if name == "all_gather" and tensor is not None and isinstance(arguments[0], list):
        outputs = arguments[0][0] if isinstance(arguments[0][0], list) else arguments[0]
        if len({output.shape for output in outputs}) > 1:  # NCCL allows that
            tensor = None
    root = getattr(arguments[-1], "rootRank", "") if name in _ROOTED and arguments else ""
    if tensor is None:
        return _text(name, "", (), root)
    return _text(name, tensor.dtype, tuple(tensor.shape), root)


@functools.lru_cache(maxsize=1024)
def _text(name: str, dtype: Any, shape: tuple[int, ...], root: Any) -> bytes:
    sizes = ",".join(map(str, shape))
    return f"{name}|{str(dtype).replace('torch.', '')}|{sizes}|{root}".encode()


def install(names: Any, loader_hooks: Any, recorder: JobRecorder, torch: Any) -> None:
    """`names` (the recorder) and `loader_hooks` are modules that have no fixed name to import."""
    hooks = TorchHooks(names, recorder, torch)
    loaders = loader_hooks.LoaderHooks(names, recorder, torch)
    os.register_at_fork(after_in_child=hooks.forget)
    recorder.describe_torch = hooks.describe
    recorder.post("torch")

    def replace(owner: Any, name: str, hook: Callable[..., Any], *details: Any) -> None:
        original = getattr(owner, name)
        replacement = functools.wraps(original)(hook(original, *details))
        replacement._torchdynamo_disable = True  # type: ignore[attr-defined]
        setattr(owner, name, replacement)

    try:
        data, distributed = torch.utils.data, torch.distributed
        replace(data.dataloader._BaseDataLoaderIter, "__next__", loaders.hook_next)
        replace(data._utils.fetch._MapDatasetFetcher, "fetch", loaders.hook_fetch, False)
        replace(data._utils.fetch._IterableDatasetFetcher, "fetch", loaders.hook_fetch, True)
        replace(torch.autograd, "backward", hooks.hook_section, GRADIENTS)
        if not distributed.is_available():
            return
        replace(distributed.distributed_c10d, "init_process_group", hooks.hook_join)
        distributed.init_process_group = distributed.distributed_c10d.init_process_group
        replace(distributed, "_broadcast_coalesced", hooks.hook_section, BUFFERS)
        replace(distributed, "_verify_params_across_processes", hooks.hook_section, SHAPES)
        replace(distributed.Reducer, "_rebuild_buckets", hooks.hook_section, BUCKETS)
        for method in ("_run_comm_hook", "_run_allreduce_hook"):  # in `model.join()`
            if hasattr(distributed.Reducer, method):
                replace(distributed.Reducer, method, hooks.hook_section, GRADIENTS)
        for method, details in _COLLECTIVES.items():
            if hasattr(distributed.ProcessGroup, method):
                replace(distributed.ProcessGroup, method, hooks.hook_collective, *details)
        for method in ("send", "recv", "recv_anysource"):
            replace(distributed.ProcessGroup, method, hooks.hook_point_to_point)
    except Exception as error:
        hooks.give_up(error)


def hide_from_compiler(eval_frame: Any, loader_hooks: Any) -> None:
    """Or `torch.compile` would compile the hooks, when a compiled function calls them."""

    def hide(code: CodeType) -> None:
        eval_frame.skip_code(code)
        for inner in code.co_consts:
            if hasattr(inner, "co_consts"):
                hide(inner)

    ours = (__name__, loader_hooks.__name__)
    classes = (TorchHooks, _Group, loader_hooks.LoaderHooks)
    for owner in (*classes, sys.modules[__name__], loader_hooks):
        for value in list(vars(owner).values()):
            if getattr(value, "__module__", "") in ours and hasattr(value, "__code__"):
                hide(value.__code__)
