"""The work of scripts/setup.sh, whose header describes the settings. Standard library only."""

import argparse
import hashlib
import importlib.util
import json
import re
import site
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # nothing is installed yet

from robusttrain.doctor import builds  # noqa: E402
from robusttrain.doctor.cards import Machine, find_machine, gpus_are_hidden  # noqa: E402

_NAME_A_PYTHON = "Name a Python that has torch 2.6 or newer and torchvision: PYTHON=/path/to/python"
_PROBE_SECONDS = 300
_PROBE = """
import json, torch, torchvision
from robusttrain.doctor.gpu import find_obstacle
found = find_obstacle(every_gpu=True)
facts = found and [found.finding, found.fix, found.build and found.build.name]
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Settings:
    extras: str
    pins: list[str]
    wheels: Path | None

    @property
    def pins_torch(self) -> bool:
        return self.pins != _without_torch(self.pins)


@dataclass(frozen=True)
class Trial:
    """The result of importing torch and starting CUDA."""

    imports: bool = True
    finding: str = ""
    fix: str = ""
    cure: builds.Build | None = None


def create(folder: Path, settings: Settings, may_borrow: bool) -> None:
    """Runs in the Python that the user named."""
    borrows = (may_borrow or bool(settings.wheels)) and _can_lend_torch(settings)
    if settings.wheels and not borrows and not _has_torch_wheel(settings.wheels):
        _fail(
            f"Neither {settings.wheels} nor {sys.executable} has a usable torch. {_NAME_A_PYTHON}"
        )
    command = [sys.executable, "-m", "venv", str(folder)]
    if borrows and importlib.util.find_spec("pip"):
        command.append("--without-pip")  # borrowed too, since images often lack ensurepip
    if subprocess.run(command).returncode:
        (folder / "bin/python").unlink(missing_ok=True)  # so that the next try starts here again
        _fail("Cannot make a virtual environment. On Debian or Ubuntu: apt install python3-venv", 2)
    if borrows:
        # --system-site-packages would reach only the base Python, and not a virtual environment.
        own = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
        lines = (f"import site; site.addsitedir({path!r})\n" for path in own)
        packages = next(folder.glob("lib/python*/site-packages"))
        # Read last, so that the new environment's own packages come first.
        (packages / "zz_borrowed.pth").write_text("".join(lines))
        print(f"Using torch {_version('torch')} and the other packages of {sys.executable}.")


def _can_lend_torch(settings: Settings) -> bool:
    version = _version("torch")
    if version is None or (settings.pins_torch and not settings.wheels):
        return False
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < builds.OLDEST_TORCH:
        reason = "It is older than 2.6."
    else:
        trial = _try_torch()
        is_only_torch = settings.wheels and not _has_torch_wheel(settings.wheels)
        if trial.imports and (trial.cure is None or is_only_torch):
            return True
        reason = trial.finding
    print(f"Not using torch {version} of {sys.executable}. {reason}")
    return False


def install(settings: Settings) -> None:
    """Runs in the environment."""
    machine = Machine() if gpus_are_hidden() else find_machine().visible()
    if _version("torch") is None:
        if settings.wheels and not _has_torch_wheel(settings.wheels):
            _fail(
                f"Neither {settings.wheels} nor {sys.prefix} has torch. Delete {sys.prefix}. "
                + _NAME_A_PYTHON
            )
        if machine.cards and not settings.wheels and not settings.pins_torch:
            _install_fitting_torch(machine)
    stamp = _stamp("installed", settings.extras, *settings.pins, _project_file())
    if not stamp.exists():
        _install_project(settings)
        stamp.touch()
    if machine.cards and not _fit_stamp(machine).exists() and _make_torch_fit(machine, settings):
        _fit_stamp(machine).touch()


def _install_fitting_torch(machine: Machine) -> None:
    print(f"Found {machine}.")
    try:
        build = builds.choose_build(machine)
    except builds.NoBuildFits as error:
        print(f"{error} Installing the default build.")
        return
    if build is builds.DEFAULT:
        print("Picked the default build of torch: it fits.")
        return
    print(
        f"Picked torch {build.torch}+{build.name}, because the default build "
        f"({builds.DEFAULT.name}) {builds.DEFAULT.misfit(machine)}. That takes a few minutes, once."
    )
    if not _pip(*build.requirements, "--index-url", build.index):
        _fail(
            f"Could not install torch from {build.index}. Where that cannot be reached, install "
            "from wheels: see docs/install.md."
        )


def _install_project(settings: Settings) -> None:
    print(f"Installing into {sys.prefix}. With PyTorch, that takes a few minutes, once.")
    pins = settings.pins
    if _torch_is_borrowed():
        # Pinned, so that pip fails instead of shadowing a working torch with another one.
        pins = _without_torch(pins)
        pins += [f"{name}=={_version(name)}" for name in ("torch", "torchvision") if _version(name)]
    offline = ["--no-index", "--find-links", str(settings.wheels)] if settings.wheels else []
    if not _pip(*offline, *pins, "--editable", f".{settings.extras}"):
        python = ".".join(map(str, sys.version_info[:2]))
        gather = f'EXTRAS="{settings.extras}" scripts/gather_wheels.sh DIR {python}'
        hint = f" If a wheel is missing, gather them again: {gather}" if settings.wheels else ""
        _fail(f"pip could not install the project. Its reason is above.{hint}")


def _make_torch_fit(machine: Machine, settings: Settings) -> bool:
    """Whether torch can use the GPUs now. A trial decides, since it knows more than the table."""
    trial = _try_torch()
    if (build := trial.cure) and not settings.wheels and not _torch_is_borrowed():
        print(f"{trial.finding}\nReplacing it with torch {build.torch}+{build.name}.")
        # NVIDIA's packages for CUDA 12 and 13 overwrite each other's files, so none can be kept.
        if _pip("--force-reinstall", *build.requirements, "--index-url", build.index):
            # That also replaced numpy and others, with versions that the project may not accept.
            _install_project(Settings(settings.extras, _without_torch(settings.pins), None))
            trial = _try_torch()
    if trial.finding:
        print(f"{trial.finding}\n{trial.fix}".strip(), file=sys.stderr)
        return False
    print(f"torch {_version('torch')} can use {machine}.")
    return True


def _try_torch() -> Trial:
    command = [sys.executable, "-c", _PROBE]
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        finding = f"torch did not start in {_PROBE_SECONDS} s."
        return Trial(False, finding, "Check that `nvidia-smi` answers.")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        finding = f"torch and torchvision do not start: {last_line}"
        return Trial(False, finding, f"Delete {sys.prefix}, and run this again.")
    if not (found := json.loads(done.stdout.splitlines()[-1])):
        return Trial()
    finding, fix, name = found
    return Trial(True, finding, fix, next((b for b in builds.BUILDS if b.name == name), None))


def _pip(*arguments: str) -> bool:
    sys.stdout.flush()
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    return subprocess.run([*command, *arguments], cwd=ROOT).returncode == 0


def _version(package: str) -> str | None:
    importlib.invalidate_caches()
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _torch_is_borrowed() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and not Path(spec.origin).is_relative_to(sys.prefix))


def _has_torch_wheel(folder: Path) -> bool:
    return any(folder.glob("torch-*.whl"))


def _without_torch(pins: list[str]) -> list[str]:
    return [pin for pin in pins if not re.match(r"torch(vision)?[=<>~!]", pin)]


def _project_file() -> str:
    return (ROOT / "pyproject.toml").read_text("utf-8")


def _fit_stamp(machine: Machine) -> Path:
    """Separate from the install stamp, since a cluster's GPU nodes often reach no package index."""
    return _stamp("fits", str(machine), str(_version("torch")))


def _stamp(kind: str, *facts: str) -> Path:
    return Path(sys.prefix, f"{kind}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--create", type=Path, help="only make this environment")
    parser.add_argument("--borrow", action="store_true", help="let it use this Python's torch")
    for name in ("extras", "pins", "wheels"):
        parser.add_argument(f"--{name}", default="")
    arguments = parser.parse_args()
    wheels = Path(arguments.wheels) if arguments.wheels else None
    if wheels and not any(wheels.glob("*.whl")):
        _fail(f"WHEELS={wheels} holds no wheels. Fill it with scripts/gather_wheels.sh.", 2)
    settings = Settings(arguments.extras, arguments.pins.split(), wheels)
    if arguments.create:
        create(arguments.create, settings, arguments.borrow)
    elif sys.prefix == sys.base_prefix:
        _fail("This is not a virtual environment. Run: source scripts/setup.sh", 2)
    else:
        install(settings)


if __name__ == "__main__":
    main()
