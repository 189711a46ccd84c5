"""Python imports this at start-up, from PYTHONPATH. It must be silent on any version of Python."""

import os
import sys

if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    _recorder = None
    if sys.version_info >= (3, 8):  # noqa: UP036
        try:  # noqa: SIM105
            _recorder = __import__("_robusttrain_watch.recorder", fromlist=["start"])
        except Exception:  # the watcher sees that this process is missing, and says so
            pass

    # Run the sitecustomize that this one hides: first, so that our import hook is in front.
    sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _folder]
    _this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as _error:
        if getattr(_error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _this)
        if _recorder:
            _recorder.start(_folder)
