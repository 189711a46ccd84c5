"""Whether this torch can use the machine's GPUs, and the fix if it cannot."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import environ

from robusttrain.doctor.builds import LOWEST_DRIVER, Build, NoBuildFits, choose_build, has_kernels
from robusttrain.doctor.cards import Card, Machine, find_machine, gpus_are_hidden
from robusttrain.errors import TrainingFailed
from robusttrain.process.rank_info import rank_info_from_environment
from robusttrain.wording import first_line

ON_PURPOSE = 'To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'


@dataclass(frozen=True)
class Obstacle:
    """Why the machine's GPUs cannot be used."""

    finding: str
    fix: str
    build: Build | None = None
    """The build of torch that fixes it, if there is one."""
    is_fatal: bool = True
    """False if this setup could never have used CUDA. The work then continues on the CPU."""

    def __str__(self) -> str:
        effect = "" if self.is_fatal else " THIS RUNS ON THE CPU, which is far slower."
        return f"{self.finding}{effect}\n{self.fix}\n{ON_PURPOSE}"


def require_usable_gpus(warn: Callable[[str], None]) -> None:
    """Call it before the first CUDA call, and after any fork: it starts CUDA in this process.

    A CUDA build that cannot use the GPUs raises. A CPU build on a machine with GPUs calls `warn`.
    """
    if obstacle := find_obstacle():
        if obstacle.is_fatal:
            raise TrainingFailed(str(obstacle))
        warn(str(obstacle))


def find_obstacle(index: int | None = None, every_gpu: bool = False) -> Obstacle | None:
    """None if the GPUs work, or there are none. By default, checks those that this job uses."""
    import torch

    if gpus_are_hidden() or torch.version.hip:
        return None
    if torch.version.cuda is None:
        machine = find_machine().visible()
        finding = f"torch {torch.__version__} is built without CUDA, so it cannot use {machine}."
        return replace(_wrong_build(finding, machine), is_fatal=False) if machine.cards else None
    # torch warns about the same problems, and the user should get only one message.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        is_available = torch.cuda.is_available()
        found = None if is_available else find_machine()
        if found and not found.cards:
            return None
        try:
            torch.cuda.init()
        except Exception as error:
            return _failed_start(error, found or find_machine())
        return _missing_kernels(_gpus_to_check(index, every_gpu)) if is_available else None


def _gpus_to_check(index: int | None, every_gpu: bool) -> Sequence[int]:
    """An old card that only drives the screen must not stop a run on the others."""
    import torch

    present, rank_info = range(torch.cuda.device_count()), rank_info_from_environment()
    if every_gpu:
        return present
    if index is not None:
        return present[index : index + 1]
    if rank_info.world_size == 1:
        return [torch.cuda.current_device()]
    return present[: rank_info.local_size]


def _failed_start(error: Exception, whole_machine: Machine) -> Obstacle:
    import torch

    machine, reason = whole_machine.visible(), first_line(error)
    if whole_machine.cards and not machine.cards:
        setting = f"CUDA_VISIBLE_DEVICES={environ['CUDA_VISIBLE_DEVICES']}"
        finding = f"{setting} names none of this machine's GPUs: {whole_machine}."
        return Obstacle(finding, "Unset it, or count the GPUs from 0.", is_fatal=False)
    cuda = str(torch.version.cuda)
    lowest = LOWEST_DRIVER.get(int(cuda.split(".")[0]))
    found = re.search(r"too old \(found version (\d+)\)", reason)
    is_old = bool(lowest and machine.driver and int(machine.driver.split(".")[0]) < lowest)
    if found or is_old:
        has = f"is {machine.driver}"
        if found and not is_old:  # the version is unknown, or a container has an older library
            major, minor = divmod(int(found[1]), 1000)
            has = f"goes up to CUDA {major}.{minor // 10}"
            oldest = min(LOWEST_DRIVER.values()) - 1
            driver = LOWEST_DRIVER.get(min(major, max(LOWEST_DRIVER)), oldest)
            machine = replace(machine, driver=str(driver))
        needs = f"NVIDIA driver {lowest} or newer" if lowest else "a newer NVIDIA driver"
        finding = (
            f"torch {torch.__version__} cannot use the GPUs: it is built for CUDA {cuda}, which "
            f"needs {needs}, and this machine's driver {has}."
        )
        return _wrong_build(finding, machine)
    finding = f"This machine has {str(machine) or 'a GPU'}, but CUDA does not start: {reason}."
    if machine.trouble:
        finding += f" The driver fails too: {machine.trouble}."
    fix = "Check that `nvidia-smi` works. After a driver update, reboot. Then: robusttrain doctor"
    return Obstacle(finding, fix)


def _missing_kernels(indices: Sequence[int]) -> Obstacle | None:
    import torch

    if torch.version.hip:
        return None
    built_for = torch.cuda.get_arch_list()
    cards = {
        index: Card(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        for index in indices
    }
    for index, card in cards.items():
        if card.capability and not has_kernels(card.capability, built_for):
            finding = (
                f"torch {torch.__version__} cannot use GPU {index}, {card}: it has kernels only "
                f"for {', '.join(built_for)}."
            )
            obstacle = _wrong_build(finding, Machine(tuple(cards.values()), find_machine().driver))
            if len({each.capability for each in cards.values()}) > 1 and obstacle.build:
                fix = f"{obstacle.fix}\nOr leave this GPU out with CUDA_VISIBLE_DEVICES."
                return replace(obstacle, fix=fix)
            return obstacle
    return None


def _wrong_build(finding: str, machine: Machine) -> Obstacle:
    try:
        build = choose_build(machine)
    except NoBuildFits as error:
        return Obstacle(finding, str(error))
    return Obstacle(finding, f"Install the build that fits:\n  {build.command}", build)


def kernel_problem(index: int) -> str | None:
    """Why GPU `index` cannot train, with the fix, or None. Starts CUDA in this process."""
    import torch

    label = f"GPU {index}"
    try:
        label += f" ({torch.cuda.get_device_name(index)})"
        if obstacle := _missing_kernels([index]):
            return f"{obstacle.finding}\n{obstacle.fix}"
        failure = wrong_result(f"cuda:{index}")
    except Exception as error:
        failure = f"failed to run a kernel: {first_line(error)}."
    if failure is None:
        return None
    if "out of memory" in failure or "busy or unavailable" in failure:
        return f"{label} {failure} Another program holds it: see nvidia-smi, or pick another GPU."
    return (
        f"{label} {failure} Look for Xid errors in dmesg, and for another CUDA or cuDNN on "
        "LD_LIBRARY_PATH. CUDA_VISIBLE_DEVICES leaves a GPU out."
    )


def wrong_result(device: str) -> str | None:
    """Run a matrix product, a convolution and its gradient, and compare the results with NumPy.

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
