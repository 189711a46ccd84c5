"""Compile the simulator's library, and give the environment that loads it.

Run as a script, it replaces itself with the command in its arguments, in that environment.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "libsimulator.so"
# torch opens these by name, so LD_PRELOAD alone does not replace them.
DRIVER_LIBRARIES = ["libcuda.so.1", "libnvidia-ml.so.1"]


class Unavailable(Exception):
    """This machine cannot simulate GPUs. The message says why."""


def environment():
    """The variables that put a process, and all its descendants, on simulated GPUs."""
    folder = build()
    return {
        "SIM_LIBRARY": str(folder / LIBRARY),
        "LD_PRELOAD": _prepend(folder / LIBRARY, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _prepend(folder, "LD_LIBRARY_PATH"),
        "PYTHONPATH": _prepend(HERE / "startup", "PYTHONPATH"),
    }


def build():
    """The folder with the compiled library. It is compiled again only if a source has changed."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("simulated GPUs need Linux on x86-64")
    if not shutil.which("gcc"):
        raise Unavailable("simulated GPUs need gcc")
    headers = _cuda_headers()
    sources = sorted((HERE / "native").glob("*.[ch]"))
    inputs = [*sources, headers[0] / "driver_types.h", Path(__file__)]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()
    folder = HERE / "__pycache__" / f"native-{digest[:16]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        _compile([file for file in sources if file.suffix == ".c"], headers, folder)
    return folder


def _compile(sources, headers, folder):
    # Several test workers may compile at once. The first to rename its folder wins.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        flags = ["-O2", "-Wall", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE"]
        flags += [f"-isystem{path}" for path in headers]
        flags += [f"-DRUNTIME_VERSION={_runtime_version(headers[0])}", "-o", draft / LIBRARY]
        subprocess.run(["gcc", *flags, *sources, "-lm", "-ldl"], check=True)
        for name in DRIVER_LIBRARIES:
            (draft / name).symlink_to(LIBRARY)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _cuda_headers():
    """The include folders that pip installs with a CUDA build of torch."""
    torch = importlib.util.find_spec("torch")
    if torch is None or not (Path(torch.origin).parent / "lib" / "libtorch_cuda.so").exists():
        raise Unavailable("simulated GPUs need a CUDA build of torch")
    site = Path(torch.origin).parents[1]
    runtime = sorted(site.glob("nvidia/*/include/driver_types.h"))
    if not runtime:
        raise Unavailable("simulated GPUs need the CUDA headers that come with torch from pip")
    # The runtime's headers include the compiler's `crt` folder, and triton has a copy of it.
    return [runtime[0].parent, site / "triton/backends/nvidia/include"]


def _runtime_version(headers):
    text = (headers / "cuda_runtime_api.h").read_text(errors="replace")
    return re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)[1]


def _prepend(path, variable):
    others = os.environ.get(variable, "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys([str(path), *filter(None, others)]))


if __name__ == "__main__":
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
    except (Unavailable, FileNotFoundError) as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error}.")
