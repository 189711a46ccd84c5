"""Python imports this at start-up, from PYTHONPATH. It must be silent on any version of Python."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 8):  # noqa: UP036
    try:  # noqa: SIM105
        __import__("_robusttrain_watch.recorder", fromlist=["start"]).start(_folder)
    except Exception:  # the watcher sees that this process is missing, and says so
        pass

# Give way to the sitecustomize that this one hides.
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _folder]
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
