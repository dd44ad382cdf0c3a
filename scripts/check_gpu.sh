#!/usr/bin/env bash
# Check the GPU path: scripts/check_gpu.sh [PART ...] [ARGUMENTS OF THE BENCHMARK]
#
# The parts, most important first. With none named, all run. Each is stopped after 470 seconds.
#   tests      the GPU tests
#   step       a step of gsm8k_ppo's GPU preset with random weights, beside plain transformers
#   benchmark  the benchmark's workloads on random models
#
# Beyond the set-up, nothing is downloaded. RLHF_PYTHON=python uses an existing environment instead.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
cd "$root"
export HF_HUB_OFFLINE=1 WANDB_MODE=disabled

all_parts=(tests step benchmark)
parts=()
while (($#)) && [[ " ${all_parts[*]} " == *" $1 "* ]]; do
  parts+=("$1")
  shift
done
((${#parts[@]})) || parts=("${all_parts[@]}")
(($#)) || set -- grpo ppo sampling

"$python" -c '
import sys, torch, transformers
from rlhf.errors import UserError
from rlhf.utils.devices import require_card
try:
    require_card()
except UserError as error:
    sys.exit(str(error))
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()},", end=" ")
print(f"torch {torch.__version__}, transformers {transformers.__version__}")
'

# Naming the files spares the packages that other tests import, and no pytest plugin is needed.
read -r -d '' -a gpu_tests < <(grep -rl --include='test_*.py' 'mark\.gpu' tests | sort) || true
pytest=(-m pytest -o addopts= -v -m gpu "${gpu_tests[@]}")

failed=()
for part in "${parts[@]}"; do
  case $part in
    tests) arguments=("${pytest[@]}") ;;
    step) arguments=(-m scripts.benchmark.preset) ;;
    benchmark) arguments=(-m scripts.benchmark --random --no-peers "$@") ;;
  esac
  echo "== $part"
  timeout --signal=INT --kill-after=8 470 "$python" "${arguments[@]}" < /dev/null || failed+=("$part")
done
if ((${#failed[@]})); then
  echo "These parts failed or ran out of time: ${failed[*]}" >&2
  exit 1
fi
