# Sourced by the other scripts: makes .venv, installs the project into it, and activates it.
# EXTRAS names pip extras, such as "[dev]". PINS holds exact versions to install first.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/python ]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "robusttrain needs Python 3.11 or newer. Name one: PYTHON=python3.12 $0" >&2
    exit 2
  fi
  if ! "$python" -m venv .venv; then
    rm -rf .venv
    echo "Cannot make a virtual environment. On Debian or Ubuntu: apt install python3-venv" >&2
    exit 2
  fi
fi
source .venv/bin/activate

stamp=".venv/installed-$(echo "${EXTRAS:-} ${PINS:-}" | cat - pyproject.toml | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing into .venv. With PyTorch, that takes a few minutes, once."
  python -m pip install --quiet --disable-pip-version-check ${PINS:-} --editable ".${EXTRAS:-}"
  touch "$stamp"
fi
