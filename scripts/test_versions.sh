#!/usr/bin/env bash
# Run the tests at both ends of the supported versions, each in an environment of its own:
#   scripts/test_versions.sh [oldest|newest] [ARGUMENTS OF PYTEST]
# `oldest` is the training stack at the lower bounds of pyproject.toml. `newest` is whatever pip
# finds today. For torch's small CPU builds, set PIP_EXTRA_INDEX_URL to PyTorch's index of them.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ends=(oldest newest)
if [[ "${1:-}" == oldest || "${1:-}" == newest ]]; then
  ends=("$1")
  shift
fi

stack='accelerate|datasets|huggingface-hub|peft|safetensors|torch|transformers'
status=0
for end in "${ends[@]}"; do
  environment="$PWD/.venv-$end"
  [[ -x "$environment/bin/python" ]] || "${PYTHON:-python3}" -m venv "$environment"
  if [[ $end == oldest ]]; then
    sed -nE "s/^ +\"($stack)>=([0-9.]+).*/\1==\2/p" pyproject.toml > "$environment/bounds.txt"
    choice=(--constraint "$environment/bounds.txt")
  else
    choice=(--upgrade --upgrade-strategy eager)
  fi
  "$environment/bin/python" -m pip install --quiet "${choice[@]}" --editable ".[dev]"
  echo "== $end"
  "$environment/bin/python" -m pip list --format=freeze | grep -iE "^(${stack/-/.})=="
  RLHF_PYTHON="$environment/bin/python" scripts/test.sh "$@" || status=1
done
exit $status
