"""What a test can see and do inside a simulated process."""

import os
import sys
from collections import Counter

# Device operations by name, such as "convolution". Collectives are in the trace, not here.
launches = Counter()
# Times that the host waited for the device, by "folder/file.py:line operation".
syncs = Counter()


def device_assert(condition="false"):
    """Act as a kernel whose assertion does not hold.

    The error is raised at the next host sync, or here if CUDA_LAUNCH_BLOCKING is set.
    """
    # Imported here, so that a process without the simulator can import this module.
    import torch

    from . import library, waiting

    torch.cuda.init()
    print(f"block: [0,0,0], thread: [0,0,0] Assertion `{condition}` failed.", file=sys.stderr)
    library.trip_assert()
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        waiting.raise_device_error()
