"""Catches every CUDA operation, counts it, checks it, and runs it on the CPU."""

import functools
import threading

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import library, pinned, rules, waiting
from .device import launches
from .kernels import kernel_for
from .library import READ, WRITE
from .memory import CPU, HostCall, extent, on_host, on_host_with_storage

# These launch no kernel, so torch's own CUDA code can run them.
_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ONLY_METADATA = {
    *("set_", "resize_", "record_stream", "is_pinned", "is_same_size", "detach_"),
    *("_unsafe_view", "_reshape_alias", "unsafe_split", "_has_compatible_shallow_copy_type"),
    *("squeeze_", "unsqueeze_", "as_strided_", "t_", "transpose_"),
}


def current_stream(device):
    index = torch._C._cuda_getDevice() if device.index is None else device.index
    return torch._C._cuda_getCurrentRawStream(index)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


class Kernel:
    """One operation that computes. Its schema is read once, for speed."""

    def __init__(self, operation, name):
        self.operation, self.name = operation, name
        self.label = name.encode()  # the C library keeps its address
        self.compute = kernel_for(name, operation)
        arguments = operation._schema.arguments
        self.written = [
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.out_names = [argument.name for argument in arguments if argument.is_out]
        self.reads_only_shapes = name.endswith("_like") or name.startswith("new_")
        needs_storage = name.endswith("_scatter") or name.startswith("as_strided")
        self.view_on_host = on_host_with_storage if needs_storage else on_host

    def __call__(self, *args, **kwargs):
        tensors = tensors_in((*args, *kwargs.values()))
        written = self.written and tensors_in(
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self.written
        )
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        target = kwargs.get("device") or (on_gpu[0].device if on_gpu else CPU)
        if not on_gpu and target.type != "cuda":
            return self.run_on_cpu(args, kwargs, tensors, written)
        if target.type == "meta" or (self.reads_only_shapes and target.type == "cpu"):
            return self.operation(*args, **kwargs)

        stream = current_stream(on_gpu[0].device if on_gpu else target)
        if self.name in rules.COPIES:
            return self.copy(args, kwargs, stream, target)
        self.check(args, tensors, on_gpu, written)
        if self.syncs(args, kwargs):
            waiting.wait_for(stream, self.name)
        ranges = []
        if not self.reads_only_shapes:
            changed = set(map(id, written))
            for tensor in on_gpu:
                ranges += (
                    tensor.data_ptr(),
                    extent(tensor),
                    WRITE if id(tensor) in changed else READ,
                )
        return self.launch(args, kwargs, stream, target, ranges)

    def run_on_cpu(self, args, kwargs, tensors, written):
        if not self.reads_only_shapes:
            for tensor in tensors:
                pinned.check_host_use(tensor, self.label, any(tensor is one for one in written))
        result = self.operation(*args, **kwargs)
        if kwargs.get("pin_memory") or self.name == "_pin_memory":
            pinned.forget_last_owner(result)
        return result

    def check(self, args, tensors, on_gpu, written):
        if self.name in rules.INDEXING:
            rules.check_indexing(args)
        elif on_gpu and len(on_gpu) < len(tensors) and not self.reads_only_shapes:
            others = [tensor for tensor in tensors if tensor.is_cpu]
            rules.check_devices(self.name, on_gpu[0].device, others, written)
        if self.name.startswith("_fused_"):
            rules.check_fused_optimizer(args)
        if self.name in rules.NONDETERMINISTIC:
            rules.alert_if_nondeterministic(self.name, args)

    def syncs(self, args, kwargs):
        if self.name in rules.INDEXING:
            return rules.indexing_syncs(args)
        if self.name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return self.name in rules.ALWAYS_SYNC

    def copy(self, args, kwargs, stream, target):
        if self.name == "copy_":
            destination, source = args[:2]
            non_blocking = len(args) > 2 and args[2]
            to_gpu = destination.is_cuda
        else:
            destination, source = None, args[0]
            non_blocking = kwargs.get("non_blocking")
            to_gpu = target.type == "cuda"
        # CUDA copies to pageable memory before it returns, whatever the caller asks for.
        if destination is not None and not to_gpu and not destination.is_pinned():
            non_blocking = False
        blocks = source.is_cuda != to_gpu and not non_blocking and source.numel() > 0
        if blocks:
            waiting.wait_for(stream, "H2D" if to_gpu else "D2H")
        ranges = []
        for tensor, use in (source, READ), (destination, WRITE):
            if tensor is not None and (tensor.is_cuda or tensor.is_pinned()):
                ranges += tensor.data_ptr(), extent(tensor), use
        result = self.launch(args, kwargs, stream, target, ranges)
        if blocks:
            library.synchronize(stream)
        elif destination is None and not to_gpu and result.numel():
            result = result.pin_memory()
            pinned.forget_last_owner(result)
            library.finish(stream, self.label, [result.data_ptr(), extent(result), WRITE])
        return result

    def launch(self, args, kwargs, stream, target, ranges):
        launches[self.name] += 1
        if library.launch(stream, self.label, ranges):
            waiting.raise_device_error()
        call = HostCall(self.view_on_host, target)
        options = {name: call.down(value) for name, value in kwargs.items()}
        if self.out_names:
            # An `out=` tensor may be resized, and only torch's CUDA code can do that safely.
            scratch = {name: options[name].clone() for name in self.out_names}
            self.compute(*map(call.down, args), **options | scratch)
            outs = [call.fill(kwargs[name], values) for name, values in scratch.items()]
            result = tuple(outs) if len(outs) > 1 else outs[0]
        else:
            result = call.up(self.compute(*map(call.down, args), **options))
        if library.finish(stream, self.label, call.made):
            waiting.raise_device_error()
        return result


def _allocate(operation, *args, **kwargs):
    tensor = operation(*args, **kwargs)
    if tensor.is_cuda:
        library.allocated(current_stream(tensor.device), tensor.data_ptr(), extent(tensor))
    elif kwargs.get("pin_memory"):
        pinned.forget_last_owner(tensor)
    return tensor


def _made_from_python_data(operation, tensor):
    """`torch.tensor(..., device="cuda")` has already copied and waited, without a dispatch."""
    if tensor.is_cuda and tensor.numel():
        waiting.count("H2D")
    return operation(tensor)


def _barrier(operation, tensor, *args, **kwargs):
    if tensor.is_cuda:
        waiting.count("barrier")
    # It zeroes the tensor that it reduces, with a real kernel. Nothing reads that value.
    library.ignore_real_kernels(True)
    try:
        return operation(tensor, *args, **kwargs)
    finally:
        library.ignore_real_kernels(False)


def _handler_for(operation):
    namespace, name = operation._schema.name.split("::")
    if (namespace, name) == ("c10d", "barrier"):
        return functools.partial(_barrier, operation)
    if namespace not in ("aten", "torchvision"):
        return operation
    if name == "lift_fresh":
        return functools.partial(_made_from_python_data, operation)
    if name in _ALLOCATE:
        return functools.partial(_allocate, operation)
    if operation.is_view or name in _ONLY_METADATA:
        return operation
    return Kernel(operation, name)


_handlers = {}


class SimulatedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        handler = _handlers.get(id(operation))
        if handler is None:
            handler = _handlers.setdefault(id(operation), _handler_for(operation))
        return handler(*args, **kwargs or {})


def _simulate_in_new_threads():
    """A dispatch mode belongs to one thread. Only the autograd threads inherit it."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_simulated(thread):
        mode = SimulatedDevice()  # torch 2.6 crashes on popping a mode that nothing else holds
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = bootstrap_simulated


def start():
    # cuDNN and fused attention have no CPU counterparts to run.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # `empty` runs torch's own CUDA code, which would fill the tensor with a real kernel.
    torch.utils.deterministic.fill_uninitialized_memory = False
    library.locate_violations_with(functools.partial(waiting.place, otherwise=""))
    waiting.count_explicit_syncs()
    pinned.check_direct_reads()
    _simulate_in_new_threads()
    SimulatedDevice().__enter__()
