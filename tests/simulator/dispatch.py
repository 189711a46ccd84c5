"""Runs every CUDA kernel on the CPU, over the same memory, and refuses mixed devices as CUDA does."""

import ctypes
import os
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from .device import launches, syncs
from .sync_bn import KERNELS

lib = ctypes.CDLL(os.environ["SIM_LIBRARY"])
CPU = torch.device("cpu")
NATIVE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "set_",
    "resize_",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "_unsafe_view",
    "is_same_size",
    "_has_compatible_shallow_copy_type",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "t_",
    "transpose_",
    "detach_",
    "unsafe_split",
    "_reshape_alias",
}
INDEX = {
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
    "_unsafe_index",
    "_unsafe_index_put",
}
SYNC = {
    "_local_scalar_dense",
    "nonzero",
    "bincount",
    "_unique2",
    "unique_dim",
    "masked_select",
    "equal",
    "nms",
}
WIDEN = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
HALF = (torch.float16, torch.bfloat16)


def host(t):
    s = t.untyped_storage()
    if not s.nbytes():
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)
    s = torch._C._construct_storage_from_data_pointer(s.data_ptr(), CPU, s.nbytes())
    return torch.empty(0, dtype=t.dtype).set_(s, t.storage_offset(), t.shape, t.stride())


def where():
    f = sys._getframe(2)
    while f and ("/torch/" in f.f_code.co_filename or f.f_code.co_filename == __file__):
        f = f.f_back
    return f"{'/'.join(f.f_code.co_filename.split('/')[-2:])}:{f.f_lineno}" if f else "autograd"


def sync(name):
    syncs[f"{where()} {name}"] += 1
    if lib.sim_sync():
        torch.cuda.synchronize()  # raises the sticky error


class OnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func._schema.name.split("::")[1]
        if func.is_view or name in NATIVE or func.namespace not in ("aten", "torchvision"):
            return func(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        gpu = next((t.device for t in tensors if t.is_cuda), None)
        target = kwargs.get("device") or gpu
        if gpu is None and (target is None or target.type != "cuda"):
            return func(*args, **kwargs)
        if name in ("copy_", "_to_copy"):
            source = args[name == "copy_"]
            to_gpu = args[0].is_cuda if name == "copy_" else target.type == "cuda"
            lazy = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            if source.is_cuda != to_gpu and not lazy and source.numel():
                sync("H2D" if to_gpu else "D2H")
        elif name in INDEX:
            if not args[0].is_cuda:
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
                )
            if any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in args[1]):
                sync(name)
        elif gpu is not None and not name.endswith("_like") and not name.startswith("new_"):
            strict = name in ("cat", "stack") or name.startswith("_fused")
            on_host = [
                t
                for t in tensors
                if t.is_cpu and (t.dim() or strict or (func._schema.is_mutable and t is args[0]))
            ]
            if on_host and name != "_foreach_copy_":
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found {gpu} and cpu! ({func})"
                )
            if name in SYNC:
                sync(name)
        if name.startswith("_fused_"):
            for row in zip(*[a for a in args[:4] if isinstance(a, list) and a], strict=False):
                if (
                    len(
                        {
                            (
                                t.dtype,
                                tuple(
                                    s for s, n in zip(t.stride(), t.shape, strict=False) if n != 1
                                ),
                            )
                            for t in row
                        }
                    )
                    > 1
                ):
                    raise RuntimeError(
                        "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
                    )
        launches[name] += 1
        lib.sim_launch()
        back = {}

        def down(v):
            if isinstance(v, torch.Tensor) and v.is_cuda:
                h = host(v)
                back[id(h)] = v, h
                return h.float() if name in WIDEN and h.dtype in HALF else h
            return CPU if isinstance(v, torch.device) else v

        a, k = tree_map(down, (args, kwargs))
        if name in ("_softmax", "_log_softmax") and a[2]:
            a = (a[0].float(), a[1], False)
        if name.endswith("softmax_backward_data") and a[3] != a[0].dtype:
            result = func(*a[:3], a[0].dtype).to(a[3])
        else:
            result = KERNELS.get(name, func)(*a, **k)

        def up(v):
            if not isinstance(v, torch.Tensor):
                return v
            if id(v) in back:
                return back[id(v)][0]
            if target.type != "cuda" or any(v is t for t in tensors):
                return v
            if name in WIDEN:
                v = v.to(tensors[0].dtype)
            out = torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device=target)
            host(out).copy_(v)
            return out

        return tree_map(up, result)


def start():
    torch.backends.cudnn.enabled = False
    torch.utils.deterministic.fill_uninitialized_memory = False
    for off in (
        torch.backends.cuda.enable_flash_sdp,
        torch.backends.cuda.enable_mem_efficient_sdp,
        torch.backends.cuda.enable_cudnn_sdp,
    ):
        off(False)
    OnTheCpu().__enter__()
