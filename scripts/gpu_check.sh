#!/usr/bin/env bash
# Run the GPU tests, the fault drills and the benchmark in under ten minutes, and write one file to
# paste into a report. See docs/gpu-check.md, also for a machine with no package index.
#
#   scripts/gpu_check.sh [--output gpu-check.txt] [--quick] [--only PART...] [--seconds 560]
#
# It installs into .venv first, and takes the settings of scripts/setup.sh, such as WHEELS.
# Exit status: 0 all passed; 1 not all; 2 it could not start; 3 none failed, but some were skipped.
set -euo pipefail

if [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then
  sed -n '2,/^set /s/^# \?//p' "$0"
  exit
fi

has_driver() {
  [[ -n ${SIM_LIBRARY:-} || -e /dev/nvidiactl || -e /dev/dxg ]] || command -v nvidia-smi >/dev/null
}
if ! has_driver; then # known before gigabytes of torch are installed
  echo "No usable GPU, so nothing was checked: this machine shows no NVIDIA driver." >&2
  echo "In Docker, add --gpus all. On a cluster, run this on a GPU node." >&2
  exit 2
fi

started=$SECONDS caller=$PWD
PINS="${PINS:-} pytest>=8 pytest-xdist"
[[ -n ${WHEELS:-} ]] || EXTRAS=${EXTRAS-[detr]}
trap 'exit 2' EXIT # setup.sh exits if it cannot install
source "$(dirname "$0")/setup.sh"
trap - EXIT
# An installation from wheels counts toward the deadline. A download does not: it has no bound.
spent=${WHEELS:+$((SECONDS - started))}

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
cd "$caller"
exec python -m scripts.gpu_check --spent "${spent:-0}" "$@"
