#!/usr/bin/env bash
# Download the wheels that scripts/setup.sh needs on a machine that has torch but no package index.
#
#   scripts/gather_wheels.sh DIR [PYTHON_VERSION] [--have FREEZE_FILE] [--arch aarch64]
#
# EXTRAS names pip extras, as for scripts/setup.sh (default: "[dev]").
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/gather_wheels.py" --extras="${EXTRAS-[dev]}" "$@"
