"""What a test can see and do inside a simulated process."""

import ctypes
import os
from collections import Counter

# Device operations by name, such as "convolution".
launches = Counter()
# Times that the host waited for the device, by "folder/file.py:line operation".
syncs = Counter()


def device_assert():
    """Fail as a kernel does when its assertion does not hold."""
    ctypes.CDLL(os.environ["SIM_LIBRARY"]).sim_assert()
