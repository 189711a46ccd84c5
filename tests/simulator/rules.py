"""Where an operation on CUDA behaves differently from the same one on the CPU."""

import warnings

import torch

COPIES = {"copy_", "_to_copy"}
INDEXING = {
    *("index", "_unsafe_index"),
    *("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"),
}
# The host needs their result, or its size.
ALWAYS_SYNC = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
# The names are those in torch's own messages. With a condition, only some calls are affected.
NONDETERMINISTIC = {
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "_embedding_bag_backward": "embedding_bag_backward_cuda_max",
    "histc": "_histc_cuda with floating point input",
    "bincount": "_bincount_cuda",
    "median": "median CUDA with indices output",
    "scatter_reduce": "scatter_reduce_cuda_prod_",
    "scatter_reduce_": "scatter_reduce_cuda_prod_",
    "put_": "put_",
}
_ONLY_IF = {
    "nll_loss2d_forward": lambda args: args[3] != 0,  # with a reduction
    "_embedding_bag_backward": lambda args: args[8] == 2,  # mode="max"
    "histc": lambda args: args[0].is_floating_point(),
    "bincount": lambda args: len(args) > 1 and args[1] is not None,  # with weights
    "median": lambda args: len(args) > 1,  # along a dimension
    "scatter_reduce": lambda args: args[4] == "prod",
    "scatter_reduce_": lambda args: args[4] == "prod",
    "put_": lambda args: len(args) > 3 and args[3],  # without `accumulate`, the CPU alerts too
}


def alert_if_nondeterministic(name, args):
    if not torch.are_deterministic_algorithms_enabled():
        return
    if name in _ONLY_IF and not _ONLY_IF[name](args):
        return
    start = f"{NONDETERMINISTIC[name]} does not have a deterministic implementation, but you set"
    end = (
        "file an issue at https://github.com/pytorch/pytorch/issues to help us prioritize adding "
        "deterministic support for this operation."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(
            f"{start} 'torch.use_deterministic_algorithms(True)'. You can turn off determinism "
            "just for this operation, or you can use the 'warn_only=True' option, if that's "
            f"acceptable for your application. You can also {end}"
        )
    setting = "'torch.use_deterministic_algorithms(True, warn_only=True)'"
    warnings.warn(f"{start} {setting}. You can {end}", stacklevel=2)


def check_devices(name, gpu, host_tensors, written):
    """CUDA accepts a tensor on the CPU only if it can pass it to the kernel as a number."""
    if name in COPIES or name == "_foreach_copy_":
        return
    takes_no_numbers = name in ("cat", "stack") or name.startswith("_fused")
    for tensor in host_tensors:
        if tensor.dim() or takes_no_numbers or any(tensor is other for other in written):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{gpu} and cpu! (in {name})"
            )


def check_indexing(args):
    if not args[0].is_cuda:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )


def check_fused_optimizer(args):
    def layout(tensor):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.dtype, tuple(stride for size, stride in steps if size != 1)

    lists = [value for value in args[:4] if isinstance(value, list) and value]
    if any(len(set(map(layout, row))) > 1 for row in zip(*lists, strict=True)):
        raise RuntimeError(
            "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
        )


def indexing_syncs(args):
    """A mask is turned into positions, and an index on the CPU is copied to the device."""
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    sets_a_number = len(args) > 2 and args[2].is_cpu and args[2].numel() == 1
    accumulates = len(args) > 3 and args[3]
    if sets_a_number and not accumulates and len(masks) == len(indices) == 1:
        return masks[0].is_cpu  # torch uses masked_fill_ for this
    return bool(masks) or any(index.is_cpu for index in indices)
