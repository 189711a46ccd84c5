"""Which build of torch fits which driver and cards. Standard library only.

scripts/setup.sh reads this table before anything is installed, and the messages of `fit`,
`predict` and `doctor` take their pip command from it.
"""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from robusttrain.doctor.cards import Machine

# By CUDA's major version, from NVIDIA's "CUDA Compatibility" guide.
LOWEST_DRIVER = {11: 450, 12: 525, 13: 580}
OLDEST_TORCH = (2, 6)
# These chips do not run the kernels of the cards with the same major version.
_JETSON = {(5, 3), (6, 2), (7, 2), (8, 7)}


@dataclass(frozen=True)
class Build:
    cuda: tuple[int, int]
    torch: str
    torchvision: str
    kernels: str
    newest_python: tuple[int, int]

    @property
    def name(self) -> str:
        return f"cu{self.cuda[0]}{self.cuda[1]}"

    @property
    def requirements(self) -> list[str]:
        # With the suffix, pip replaces another build of the same version.
        return [f"torch=={self.torch}+{self.name}", f"torchvision=={self.torchvision}+{self.name}"]

    @property
    def index(self) -> str:
        return f"https://download.pytorch.org/whl/{self.name}"

    @property
    def command(self) -> str:
        words = [sys.executable, "-m", "pip", "install", *self.requirements]
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        return join([*words, "--index-url", self.index])

    def misfit(self, machine: Machine) -> str | None:
        """Why this build cannot use the machine. An unknown driver or card is assumed to fit."""
        lowest = LOWEST_DRIVER[self.cuda[0]]
        if machine.driver and int(machine.driver.split(".")[0]) < lowest:
            return f"needs driver {lowest}"
        for card in machine.cards:
            if card.capability and not has_kernels(card.capability, self.kernels.split()):
                return f"has no kernels for {card}"
        return None


# The first that fits is chosen. The kernels are those of PyTorch's x86-64 wheels (its RELEASE.md).
# Each row names a release, because PyTorch drops old CUDA versions: 11.8 ends with torch 2.7, 12.8
# with 2.11, and 12.6 is planned to end with 2.14.
BUILDS = (
    Build((13, 0), "2.14.1", "0.29.1", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120", (3, 15)),
    Build((12, 6), "2.14.1", "0.29.1", "sm_50 sm_60 sm_70 sm_80 sm_90", (3, 15)),
    Build((12, 8), "2.11.0", "0.26.0", "sm_75 sm_80 sm_90 sm_100 sm_120", (3, 14)),
    Build((11, 8), "2.7.1", "0.22.1", "sm_50 sm_60 sm_70 sm_80 sm_90", (3, 13)),
)
DEFAULT = BUILDS[0]
"""What `pip install torch` gives on Linux."""


class NoBuildFits(Exception):
    """The message says why, and what to do."""


def choose_build(machine: Machine) -> Build:
    if any(card.capability in _JETSON for card in machine.cards):
        raise NoBuildFits("This is a Jetson: install NVIDIA's torch for your JetPack.")
    for build in BUILDS:
        if build.misfit(machine):
            continue
        if sys.version_info[:2] > build.newest_python:
            python = ".".join(map(str, build.newest_python))
            raise NoBuildFits(
                f"The build that fits, torch {build.torch}+{build.name}, needs Python {python} or "
                f"older. Use that Python, or update the driver to {max(LOWEST_DRIVER.values())}."
            )
        return build
    fitting = [build for build in BUILDS if not build.misfit(Machine(machine.cards))]
    if fitting:
        lowest = min(LOWEST_DRIVER[build.cuda[0]] for build in fitting)
        fix = f"Update the driver to {lowest} or newer."
    elif len({card.capability for card in machine.cards}) > 1:
        fix = "Choose cards of one kind with CUDA_VISIBLE_DEVICES."
    else:
        fix = "See https://pytorch.org/get-started/locally/ for other builds."
    raise NoBuildFits(f"No build of torch that robusttrain knows fits {machine}. {fix}")


def has_kernels(capability: tuple[int, int], built_for: Sequence[str]) -> bool:
    """Whether one of the targets, such as sm_86 or compute_90, runs on this compute capability.

    A binary (sm) runs on later minor versions of its major one, and PTX (compute) on anything
    later. The suffix "f" limits PTX to its major version, and "a" limits both kinds to their exact
    version. A list with no such target, such as ROCm's, is assumed to fit.
    """
    targets = [re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in built_for]
    for match in filter(None, targets):
        kind, major, minor, suffix = match.groups()
        target = int(major), int(minor)
        portable = kind == "compute" and not suffix
        later = capability > target and (portable or capability[0] == target[0])
        if capability == target or (later and suffix != "a"):
            return True
    return not any(targets)
