#!/usr/bin/env bash
# Builds the wheel, installs it into a new environment, and uses it from a folder outside the checkout.
# The argument is a constraints file.
set -euo pipefail
pins=$(realpath "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
mkdir "$work/any folder"
cd "$work/any folder"

"${PYTHON:-python3}" -m venv "$work/env"
PATH=$work/env/bin:$PATH
pip install --quiet build
python -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 || { cat "$work/build.log" && exit 1; }
pip install --quiet --constraint "$pins" "$work"/dist/*.whl

installed=$(python -c 'import megarl; print(megarl.__path__[0])')
[[ $installed == "$work"/env/* ]]
diff --recursive --exclude=__pycache__ --exclude=recipes "$root/megarl" "$installed"
diff --recursive --exclude=__pycache__ "$root/yaml" "$installed/recipes"

megarl train quickstart run.steps=1
test -s runs/quickstart/hf/model.safetensors
test -s runs/quickstart/report.html
echo "The wheel works."
