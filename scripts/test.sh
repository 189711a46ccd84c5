#!/usr/bin/env bash
# Install into .venv, and run the tests. Arguments go to pytest.
# With --cold, every job starts as a new interpreter, not as a fork of the warm server (tests/warm).
set -euo pipefail
EXTRAS="[dev]"
source "$(dirname "$0")/setup.sh"
# Many tests mostly wait for a time limit, so there are more workers than cores.
workers=$(python -c 'import os; print(min(2 * os.cpu_count() + 1, 8))')
# Tests are handed out one by one, so that the slow ones, which come first, go to different workers.
exec python -m pytest --numprocesses "$workers" --dist load --maxschedchunk 1 "$@"
