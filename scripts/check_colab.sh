#!/usr/bin/env bash
# A stand-in for Colab: its Python and package versions, the course installed from a wheel, and the
# notebooks run outside the checkout. Usage: scripts/check_colab.sh PYTHON FOLDER
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
"$1" -c 'import sys; sys.exit(0 if sys.version_info[:2] == (3, 13) else "Colab has Python 3.13.")'
"$1" -m venv "$2"
PATH=$(cd "$2/bin" && pwd):$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

pip install --quiet --requirement "$repository/scripts/colab-versions.txt"
pip uninstall --quiet --yes torchclinic 2>/dev/null
pip freeze >"$work/before"
pip wheel --quiet --no-deps --wheel-dir "$work" "$repository"
pip install --quiet "$(ls "$work"/*.whl)[dev,bohb,site]"
if pip freeze | grep --invert-match --line-regexp --fixed-strings --file - "$work/before"; then
    echo "Installing the course replaced the packages above." >&2
    exit 1
fi

status=0
torchclinic init "$work/workbook" --outputs
(cd "$work/workbook" && pytest -q --nbval-lax --nbval-current-env) || status=1
(cd "$repository" && pytest -q) || status=1
exit $status
