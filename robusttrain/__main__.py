"""`python -m robusttrain`, and so `torchrun -m robusttrain`."""

import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first on the import path. A run folder must not be.
    if any(map(os.path.isfile, ("run.json", "model.safetensors", "best.safetensors"))):
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        sys.path[:] = [one for one in sys.path if one == package or one not in ("", os.getcwd())]

    from robusttrain.cli.main import main

    sys.exit(main())
