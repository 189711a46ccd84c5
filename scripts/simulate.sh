#!/usr/bin/env bash
# Run a command on simulated GPUs, in the active Python environment. See tests/simulator/README.md.
#   SIM_GPUS=2 scripts/simulate.sh robusttrain fit configs/deeplab.yaml train.steps=2
set -euo pipefail
if (($# == 0)); then
  echo "Usage: [SIM_GPUS=2] $0 COMMAND..." >&2
  exit 2
fi
exec "${PYTHON:-python}" "$(dirname "$0")/../tests/simulator/build.py" "$@"
