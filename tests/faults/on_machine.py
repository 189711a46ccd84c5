"""Run a module as if on another machine: in a network namespace, and under a host name of its own.

    python on_machine.py NAMESPACE HOST_NAME MODULE ARGUMENT...

Unlike `ip netns exec`, this is a Python command, so it can be forked from the warm server.
"""

import runpy
import socket
import sys

from warm import namespaces

if __name__ == "__main__":
    namespace, host_name, module, *arguments = sys.argv[1:]
    namespaces.enter(f"/var/run/netns/{namespace}")
    namespaces.unshare_host_name()
    socket.sethostname(host_name)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
