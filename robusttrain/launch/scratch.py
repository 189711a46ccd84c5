"""The folder of a dry run, which is removed however the command ends. No torch."""

import contextlib
import hashlib
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from robusttrain.process.fork_server import run_python
from robusttrain.process.launchers import external_launch
from robusttrain.rundir.folder import DRY_RUN_PREFIX, RunFolder

_JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
_LONGEST_WAIT = 60.0


@contextlib.contextmanager
def scratch_folder(run_dir: str) -> Iterator[Path]:
    """Beside `run_dir`, on the disk that the real run will use and that all machines share."""
    launch, name = external_launch(), secrets.token_hex(6)
    if launch:  # the ranks have not met yet, so each must find the same name
        job = [run_dir, *map(os.environ.get, _JOB_VARIABLES)]
        name = hashlib.sha256(ascii(job).encode()).hexdigest()[:12]
    beside = next(filter(os.path.isdir, Path(os.path.abspath(run_dir)).parents), None)
    parent = beside if beside and os.access(beside, os.W_OK) else tempfile.gettempdir()
    path = Path(parent, DRY_RUN_PREFIX + name)
    if launch and launch.rank:
        yield path
        return
    shutil.rmtree(path, ignore_errors=True)
    # The pipe closes when this process is killed.
    code = f"sys.stdin.read(); from {__name__} import remove; remove({str(path)!a})"
    silent = subprocess.DEVNULL
    cleaner = run_python(
        code, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    )
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        with cleaner:
            cleaner.kill()


def remove(path: str) -> None:
    """Once the ranks, which hold the folder's lock, have left."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while RunFolder(path).is_locked() and time.monotonic() < deadline:
        time.sleep(0.1)
    for _ in range(3):  # under another launcher, a rank may still be writing
        shutil.rmtree(path, ignore_errors=True)
