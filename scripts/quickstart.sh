#!/usr/bin/env bash
# Install into .venv, and train the segmentation demo. Arguments are config overrides.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
robusttrain fit configs/deeplab.yaml "$@"
echo "Next: source .venv/bin/activate, then robusttrain fit configs/deeplab.yaml options.data=FOLDER"
