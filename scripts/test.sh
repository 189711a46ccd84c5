#!/usr/bin/env bash
# Install into .venv, and run the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS="[dev]"
source "$(dirname "$0")/setup.sh"
# Many tests only wait for a time limit to run out, so there is one more worker than cores.
workers=$(python -c 'import os; print(min(os.cpu_count() + 1, 8))')
exec python -m pytest --numprocesses "$workers" --dist worksteal "$@"
