# Sourced by the other scripts: makes .venv, installs the project into it, and activates it.
# On a machine with NVIDIA GPUs it picks the build of torch that fits the driver and the cards, and
# replaces a torch in .venv that does not fit. If none fits, it says so and goes on.
#
#   EXTRAS  pip extras, such as "[dev]".
#   PINS    Exact versions to install, such as "torch==2.14.1 torchvision==0.29.1".
#   VENV    Another folder than .venv.
#   WHEELS  A folder of wheels from scripts/gather_wheels.sh. No package index is used.
#   PYTHON  The Python that makes a new environment (python3).
#
# When PYTHON or WHEELS is set and that Python already has a working torch and torchvision, a new
# environment borrows all its packages, and never replaces its torch or writes to it. The commands
# of borrowed packages are not linked: write `python -m pytest`, `python -m torch.distributed.run`.
#
#   WHEELS=wheels PYTHON=/opt/conda/bin/python scripts/quickstart.sh
#
# It changes to the project's folder. When it cannot install, it exits with status 1 or 2.

# Relative paths mean the caller's folder, also for the scripts that the caller starts later.
case ${VENV:-/} in /*) ;; *) export VENV=$PWD/$VENV ;; esac
case ${WHEELS:-/} in /*) ;; *) export WHEELS=$PWD/$WHEELS ;; esac
case ${PYTHON:-/} in /*) ;; */*) export PYTHON=$PWD/$PYTHON ;; esac
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${VENV:-$PWD/.venv}
install_settings=(--extras="${EXTRAS:-}" --pins="${PINS:-}" --wheels="${WHEELS:-}")
if [ ! -x "$venv/bin/python" ]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "robusttrain needs Python 3.10 or newer. Name one: PYTHON=python3.12 $0" >&2
    exit 2
  fi
  "$python" scripts/install.py --create "$venv" ${PYTHON:+--borrow} "${install_settings[@]}" || exit
fi
source "$venv/bin/activate"
"$venv/bin/python" scripts/install.py "${install_settings[@]}" || exit
