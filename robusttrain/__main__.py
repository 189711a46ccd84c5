"""`python -m robusttrain`, and so `torchrun -m robusttrain`."""

import sys

from robusttrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
