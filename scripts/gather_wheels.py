"""Download the project's dependencies as Linux wheels, without torch, torchvision or NVIDIA's."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The oldest versions that the project accepts, so that the other wheels suit any torch.
_OLDEST = {"torch": "2.6.0", "torchvision": "0.21.0"}
# What pip fetches to install the project as editable.
_BUILD_TOOLS = ("hatchling>=1.27", "editables")
# pip's --python-version picks the wheels, but pip still reads conditions such as
# `tomli; python_version < "3.11"` for the Python that runs it.
_PIP_AS_PYTHON = """
import platform, runpy, sys
version = sys.argv.pop(1)
platform.python_version = lambda: f"{version}.0"
platform.python_version_tuple = lambda: (*version.split("."), "0")
runpy.run_module("pip", run_name="__main__")
"""


def gather(folder: Path, python: str, extras: str, arch: str, present: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch, found = Path(temporary), Path(temporary, "found")
        quiet = ["--quiet", "--disable-pip-version-check"]
        build = [sys.executable, "-m", "pip", "wheel", *quiet, "--no-deps", "--wheel-dir"]
        subprocess.run([*build, scratch, ROOT], check=True)
        project = next(scratch.glob("robusttrain-*.whl"))
        # timm and others require torch. Empty wheels in its name keep pip from fetching it.
        stand_ins = [
            _empty_wheel(scratch, name, present.get(name, v)) for name, v in _OLDEST.items()
        ]
        platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
        download = [sys.executable, "-c", _PIP_AS_PYTHON, python, "download", *quiet]
        download += ["--only-binary=:all:", f"--python-version={python}", f"--dest={found}"]
        download += [f"--platform={name}_{arch}" for name in platforms]
        subprocess.run([*download, *_BUILD_TOOLS], check=True)
        build_tools = set(found.iterdir())  # always needed: pip builds in isolation
        held = scratch / "held.txt"
        pins = (f"{name}=={version}\n" for name, version in present.items() if name not in _OLDEST)
        held.write_text("".join(pins))
        wanted = [*map(str, stand_ins), f"{project}{extras}", f"--constraint={held}"]
        subprocess.run([*download, *wanted], check=True)
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in found.iterdir():
            name = _normal(wheel.name.split("-")[0])
            if wheel in build_tools or name not in (*present, *_OLDEST, "robusttrain"):
                shutil.copy(wheel, folder)


def _empty_wheel(folder: Path, name: str, version: str) -> Path:
    file, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gather_wheels.sh", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "python",
        nargs="?",
        default=".".join(map(str, sys.version_info[:2])),
        metavar="PYTHON_VERSION",
        help="that of the other machine (default: %(default)s)",
    )
    parser.add_argument("--extras", default="", help=argparse.SUPPRESS)
    parser.add_argument("--arch", choices=["x86_64", "aarch64"], default="x86_64")
    parser.add_argument(
        "--have",
        type=Path,
        metavar="FREEZE_FILE",
        help="`pip list --format=freeze` of the other machine: those packages are left out",
    )
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.[1-9]\d", arguments.python):
        parser.error(f"PYTHON_VERSION is {arguments.python}. Write it as 3.12, and at least 3.10.")
    try:
        listed = arguments.have.read_text("utf-8") if arguments.have else ""
    except OSError as error:
        parser.error(f"--have cannot be read: {error}")
    present = {_normal(n): v for n, v in re.findall(r"^([\w.-]+)==(\S+)", listed, re.M)}
    try:
        gather(arguments.folder, arguments.python, arguments.extras, arguments.arch, present)
    except subprocess.CalledProcessError:
        hint = " If it names a package of --have, delete that line." if present else ""
        sys.exit(f"pip could not gather the wheels. Its reason is above.{hint}")
    wheels = list(arguments.folder.glob("*.whl"))
    megabytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(
        f"{arguments.folder} has {len(wheels)} wheels ({megabytes:.0f} MB) for Python "
        f"{arguments.python}. Copy it to the other machine, and set WHEELS to it there."
    )


if __name__ == "__main__":
    main()
