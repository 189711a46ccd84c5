"""Linux namespaces for the network and the host name. `os` has these calls from Python 3.12."""

import ctypes
import os

_CLONE_NEWUTS = 0x04000000


def follow(pid):
    """Enter the namespaces of `pid`, as a process that it had started itself would be in them."""
    for kind in ("net", "uts"):
        theirs, ours = (f"/proc/{process}/ns/{kind}" for process in (pid, "self"))
        if os.path.exists(ours) and not os.path.samefile(theirs, ours):
            enter(theirs)


def enter(path):
    with open(path, "rb") as namespace:
        _call("setns", namespace.fileno(), 0)


def unshare_host_name():
    _call("unshare", _CLONE_NEWUTS)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
