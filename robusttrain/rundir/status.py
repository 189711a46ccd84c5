"""status.json: whether the run is going, how it ended, and where its time went."""

import contextlib
import time
from typing import Any

from robusttrain.rundir.files import read_json, write_json
from robusttrain.rundir.folder import RunFolder

FORMAT_VERSION = 1


def update_status(folder: RunFolder, **changes: Any) -> None:
    now = time.time()
    blank = {"state": "running", "message": "", "step": 0, "total_steps": None, "seconds": {}}
    status = {**blank, "started": now, **read_json(folder.status), **changes, "updated": now}
    with contextlib.suppress(OSError):
        write_json(folder.status, {**status, "version": FORMAT_VERSION}, durable=False)
