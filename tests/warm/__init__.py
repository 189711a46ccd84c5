"""Start Python by forking a server that has already imported torch, which saves seconds each time.

The result is an ordinary `subprocess.Popen`: a child of the caller, with the streams, folder,
environment and signal settings that it asked for. The Python processes that it starts in turn,
such as the product's fork server or torchrun's ranks, are forked in the same way.

A fork differs from a new interpreter in three ways. The libraries are already imported, its hash
seed and addresses are the server's, and it shares memory with others. Mark a test `cold` if one of
these matters to it.

    plugin.py       turns it on for pytest; `--cold` and the marker `cold` turn it off
    launching.py    in the caller: decides between a fork and a new interpreter
    request.py      what the caller sends
    server.py       imports, then forks once for each request
    interpreter.py  in the new process: does what `python` would have done
    namespaces.py   in the new process: follows the caller into a network namespace
"""
