"""The functions of the C library that Python calls. They release the GIL while they wait."""

import ctypes
import os
from array import array
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p

READ, WRITE, OVERWRITE = range(3)  # `Use` in simulator.h
_library = ctypes.CDLL(os.environ["SIM_LIBRARY"])


def _declare(name, *arguments):
    function = getattr(_library, name)
    function.argtypes = arguments
    return function


_launch = _declare("sim_launch", c_void_p, c_char_p, c_char_p, c_int)
_finish = _declare("sim_finish", c_void_p, c_char_p, c_char_p, c_int)
allocated = _declare("sim_allocated", c_void_p, c_void_p, c_size_t)
allocated_pinned = _declare("sim_allocated_pinned", c_void_p, c_size_t)
touch_on_host = _declare("sim_touch_on_host", c_char_p, c_void_p, c_size_t, c_bool)
synchronize = _declare("cudaStreamSynchronize", c_void_p)
ignore_real_kernels = _declare("sim_ignore_real_kernels", c_bool)
trip_assert = _declare("sim_assert")


def launch(stream, name, ranges):
    """`ranges` is a flat list of address, size and use. Returns CUDA's error code."""
    return _launch(stream, name, array("q", ranges).tobytes(), len(ranges) // 3)


def finish(stream, name, ranges):
    return _finish(stream, name, array("q", ranges).tobytes(), len(ranges) // 3)


def locate_violations_with(find_place):
    """`find_place()` gives the text that says where in the program a violation happened."""
    global _locate  # C keeps only its address

    @ctypes.CFUNCTYPE(None, c_void_p, c_size_t)
    def _locate(buffer, size):
        text = find_place().encode()[: size - 1] + b"\0"
        ctypes.memmove(buffer, text, len(text))

    c_void_p.in_dll(_library, "sim_locate").value = ctypes.cast(_locate, c_void_p).value
