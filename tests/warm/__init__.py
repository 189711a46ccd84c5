"""Start Python by forking a server that has already imported torch, which saves seconds each time.

The result is an ordinary `subprocess.Popen`: a child of the caller, with the streams, folder,
environment and signal settings that it asked for. The Python processes that it starts in turn,
such as the product's fork server or torchrun's ranks, are forked in the same way.

    launching.py    in the caller: decides between a fork and a new interpreter
    request.py      what the caller sends
    server.py       imports, then forks once for each request
    interpreter.py  in the new process: does what `python` would have done
    namespaces.py   in the new process: follows the caller into a network namespace
"""
