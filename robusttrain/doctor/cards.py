"""The machine's NVIDIA driver and cards, found without torch. Standard library only.

A broken driver can block any call for ever, so only child processes talk to it. Run as a
program, this file asks NVML and prints what `nvidia-smi` would, for machines without that tool.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# Without persistence mode, waking eight cards can take several seconds.
ANSWER_SECONDS = 20.0
_QUERY = [
    "nvidia-smi",
    "--query-gpu=driver_version,compute_cap,uuid,name",
    "--format=csv,noheader",
]
_NVML = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Card:
    name: str = "NVIDIA GPU"
    capability: tuple[int, int] | None = None
    uuid: str = ""

    def __str__(self) -> str:
        if self.capability is None:
            return self.name
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...] = ()
    driver: str | None = None
    trouble: str = ""
    """Why the driver gave no answer."""

    def visible(self) -> "Machine":
        """Only the cards that CUDA_VISIBLE_DEVICES lets through."""
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting is None or setting.startswith("MIG-"):
            return self
        cards: list[Card] = []
        for word in map(str.strip, setting.split(",")):
            if word.startswith("GPU-"):
                named = [card for card in self.cards if card.uuid.startswith(word) or not card.uuid]
            else:
                named = list(self.cards[int(word) :]) if word.isdecimal() else []
            if not named:
                break  # as CUDA does: a bad entry hides those after it
            cards.append(named[0])
        return Machine(tuple(cards), self.driver, self.trouble)

    def __str__(self) -> str:
        counts = (f"{count} x {kind}" for kind, count in Counter(map(str, self.cards)).items())
        return ", ".join(counts) + (f", driver {self.driver}" if self.driver else "")


def gpus_are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES asks for the CPU: "", -1, or a word such as Slurm's."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and not re.match(r"\s*(\d|GPU-|MIG-)", setting)


def find_machine(seconds: float = ANSWER_SECONDS) -> Machine:
    """Finds no cards if there is only a driver library, or if the job was given no GPU."""
    try:
        machine = _ask(_QUERY, seconds)
    except TimeoutError:
        return Machine(_device_files(), trouble=f"nvidia-smi gave no answer in {seconds:.0f} s")
    if machine.cards or not _has_nvml():
        return machine
    # Old drivers, such as 470, have an nvidia-smi that does not know compute_cap.
    try:
        from_nvml = _ask([sys.executable, "-I", "-S", __file__], seconds)
    except TimeoutError:
        from_nvml = Machine(trouble=f"the driver gave no answer in {seconds:.0f} s")
    if not from_nvml.trouble:
        return from_nvml
    return Machine(_device_files(), trouble=machine.trouble or from_nvml.trouble)


def _ask(command: list[str], seconds: float) -> Machine:
    # A file, not a pipe: a process that is stuck in the driver cannot be killed or waited for.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError:
            return Machine()
        try:
            failed = process.wait(seconds) != 0
        except subprocess.TimeoutExpired:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            raise TimeoutError from None
        output.seek(0)
        lines = output.read().decode(errors="replace").strip().splitlines()
    cards, driver = [], None
    for line in lines:
        fields = [field.strip() for field in line.split(",", 3)]
        if len(fields) == 4 and re.fullmatch(r"[\d.]*|\[.*\]", fields[0]):
            known = re.fullmatch(r"(\d+)\.(\d)", fields[1])
            capability = (int(known[1]), int(known[2])) if known else None
            uuid = fields[2] if fields[2].startswith("GPU-") else ""
            cards.append(Card(fields[3] or Card.name, capability, uuid))
            driver = fields[0] if re.match(r"\d+", fields[0]) else driver
    trouble = (lines[0] if lines else "the driver's tool failed") if failed and not cards else ""
    return Machine(tuple(cards), driver, trouble.rstrip("."))


def _has_nvml() -> bool:
    try:
        ctypes.CDLL(_NVML)
    except OSError:
        return False
    return True


def _device_files() -> tuple[Card, ...]:
    """Slurm leaves the files of other jobs' GPUs in place, but denies access to them."""
    files = _DEVICE_FILES.glob("nvidia[0-9]*")
    return tuple(Card() for file in files if os.access(file, os.R_OK | os.W_OK))


def _print_from_nvml() -> None:
    library = ctypes.CDLL(_NVML)

    def call(name: str, *arguments: object) -> bool:
        return hasattr(library, name) and getattr(library, name)(*arguments) == 0

    def text(name: str, *arguments: object) -> str:
        buffer = ctypes.create_string_buffer(96)
        return buffer.value.decode() if call(name, *arguments, buffer, len(buffer)) else ""

    count = ctypes.c_uint()
    if not (call("nvmlInit_v2") and call("nvmlDeviceGetCount_v2", ctypes.byref(count))):
        sys.exit("NVML, the driver's management library, does not start")
    driver = text("nvmlSystemGetDriverVersion")
    for index in range(count.value):
        card, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        if call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(card)):
            parts = ctypes.byref(major), ctypes.byref(minor)
            known = call("nvmlDeviceGetCudaComputeCapability", card, *parts)
            capability = f"{major.value}.{minor.value}" if known else ""
            names = text("nvmlDeviceGetUUID", card), text("nvmlDeviceGetName", card)
            print(driver, capability, *names, sep=",")
        elif not hasattr(library, "nvmlDeviceGetHandleByIndex_v2"):
            print(f"{driver},,,")


if __name__ == "__main__":
    _print_from_nvml()
