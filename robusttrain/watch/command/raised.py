"""An exception of a watched job, as its process has described it."""

import re
import traceback
from typing import NamedTuple

from robusttrain.watch import blame
from robusttrain.watch.stacks import Stack

_TIMEOUT = re.compile(r"Timed out|Socket Timeout|Broken pipe")


class Raised(NamedTuple):
    name: str
    text: str
    stack: Stack

    @property
    def is_lost_peer(self) -> bool:
        in_torch = bool(self.stack) and "/torch/distributed/" in self.stack[0].file
        is_timeout = in_torch and bool(_TIMEOUT.search(self.text))
        is_torchs = self.name in ("RuntimeError", "DistBackendError")
        is_link = is_torchs and bool(blame.LINK_ERROR.search(self.text))
        return self.name in ("DistNetworkError", "DistStoreError") or is_timeout or is_link

    def __str__(self) -> str:
        text = self.text.strip().partition("\n")[0][:200].rstrip(". ")
        return f"{self.name} ({text})" if text else self.name

    def traceback(self) -> str:
        frames = [traceback.FrameSummary(*frame) for frame in self.stack[::-1]]
        body = "".join(traceback.format_list(frames))
        return f"Traceback (most recent call last):\n{body}{self.name}: {self.text}".rstrip()
