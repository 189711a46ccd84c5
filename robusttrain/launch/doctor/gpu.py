"""Whether this torch can use a GPU. Written from CUDA's manual; not yet run on a GPU."""

import re
from collections.abc import Sequence

_INSTALL = "https://pytorch.org/get-started/locally/"


def kernel_problem(index: int) -> str | None:
    """Why GPU `index` cannot train, with the fix, or None. Starts CUDA in this process."""
    import torch

    label = f"GPU {index}"
    mismatch = None
    try:
        label += f" ({torch.cuda.get_device_name(index)})"
        if not torch.version.hip:
            capability = torch.cuda.get_device_capability(index)
            mismatch = missing_kernels(capability, torch.cuda.get_arch_list())
        # The list only explains a failure: a kernel that runs and is right outranks it.
        failure = wrong_result(f"cuda:{index}")
    except Exception as error:
        failure = f"failed to run a kernel: {(str(error).strip() or repr(error)).splitlines()[0]}."
    if failure is None:
        return None
    if mismatch:
        return f"{label} {mismatch}"
    if "out of memory" in failure or "busy or unavailable" in failure:
        return f"{label} {failure} Another program holds it: see nvidia-smi, or pick another GPU."
    return (
        f"{label} {failure} Look for Xid errors in dmesg, and for another CUDA or cuDNN on "
        "LD_LIBRARY_PATH. CUDA_VISIBLE_DEVICES leaves a GPU out."
    )


def missing_kernels(capability: tuple[int, int], built_for: Sequence[str]) -> str | None:
    """Why none of the targets, such as sm_86 or compute_90, runs on this compute capability.

    A binary (sm) runs on later minor versions of its major one, and PTX (compute) on anything
    later. The suffix f keeps PTX to its major version, and a keeps either to its exact one.
    """
    targets = []
    for name in built_for:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name):
            kind, major, minor, suffix = match.groups()
            target = int(major), int(minor)
            portable = kind == "compute" and not suffix
            later = capability > target and (portable or capability[0] == target[0])
            if capability == target or (later and suffix != "a"):
                return None
            targets.append(target)
    if not targets:
        return None
    build = "an older" if capability < min(targets) else "a newer"
    return (
        f"has compute capability {capability[0]}.{capability[1]}, but this torch has kernels only "
        f"for {', '.join(built_for)}. Install a torch built for {build} CUDA: {_INSTALL}"
    )


def wrong_result(device: str) -> str | None:
    """Run a product and a convolution, with its gradient, and compare with sums worked out apart.

    Small whole numbers are exact in every precision that the device might choose.
    """
    import numpy as np
    import torch

    grid = np.arange(64 * 64).reshape(64, 64) % 5
    values = torch.tensor(grid, dtype=torch.float32, device=device)
    if not np.array_equal((values @ values.T).cpu().numpy(), grid @ grid.T):
        return "gave wrong values for a matrix product."
    weight = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    with torch.enable_grad():
        summed = torch.nn.functional.conv2d(values[None, None], weight)
        summed.sum().backward()
    windows = grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]
    assert weight.grad is not None
    if not (
        np.allclose(summed.detach().cpu().numpy()[0, 0], sum(windows), atol=0.05)
        and np.allclose(weight.grad.cpu().numpy().ravel(), [w.sum() for w in windows], rtol=1e-3)
    ):
        return "gave wrong values for a convolution."
    return None
