#!/usr/bin/env bash
# Everything that only hardware can show, the most valuable first. On 16 cores, the steps' limits add up to 25 minutes.
#
#   benchmarks/on_hardware.sh SUITES_FOLDER [STEP...]
#
# With no STEP, all of them run. Logs and databases go to $OUT (default: build/hardware), records to $OUT/results.
# A step that was cut off resumes when it is repeated. With no GPU, the same steps rehearse on the CPU.
# TRIALS and MODEL_TIME set the search budgets, and MODELS picks some models. docs/cuda-testing.md describes each step.
set -uo pipefail
suites=$(realpath "${1:?usage: on_hardware.sh SUITES_FOLDER [STEP...]}")
shift
cd "$(dirname "$0")/.."
out=${OUT:-build/hardware}
python=${PYTHON:-python3}
mkdir -p "$out"

# Operators are found through entry points, so a checkout must be installed. This needs no network.
"$python" -m pip show -q schedule-tuner 2>/dev/null || "$python" -m pip install -q --no-deps --no-build-isolation -e . || exit
prefix=$("$python" -c 'import torch; print("gpu" if torch.cuda.is_available() else "cpu")')
trials=${TRIALS:-40}
gpu_tests=("$python" -m pytest -q -m gpu --tb=short -o faulthandler_timeout=120)

step() {
  local command seconds
  case $1 in
    tests) seconds=180 command=("${gpu_tests[@]}" -n "$((($(nproc) * 3 + 3) / 4))" -k 'not sanitizer') ;;
    models)
      # shellcheck disable=SC2206
      seconds=540 command=("$python" benchmarks/gpu_models.py --work "$out/models" --output "$out" --trials "$trials"
        --time "${MODEL_TIME:-120s}" ${MODELS:+--models $MODELS}) ;;
    suites) seconds=270 command=("$python" benchmarks/suites.py "$suites" --trials "$trials" --time 4m
      --db "$out/suites.db" --output "$out/results") ;;
    sweep) seconds=150 command=("$python" benchmarks/sweep.py suite:self-test --seconds 120 --output "$out/sweep.csv") ;;
    sanitizer) seconds=150 command=("${gpu_tests[@]}" -k sanitizer tests/operators/test_cuda_on_hardware.py) ;;
    self-test) seconds=60 command=("$python" -m tuner doctor --self-test) ;;
    profile) seconds=90 command=("$python" benchmarks/profile_worst.py "$out/suites.db" --count 3 --output "$out/profiles") ;;
    tuning-speed) seconds=60 command=("$python" benchmarks/tuning_speed.py --trials "$trials") ;;
    *) echo "unknown step $1" >&2; return 2 ;;
  esac
  echo "== $1"
  [[ $prefix == gpu ]] || seconds=0  # a rehearsal has fewer cores, and no limit
  timeout -k 5 "$seconds" "${command[@]}" 2>&1 | tee "$out/$1.log"
}

failed=()
# shellcheck disable=SC2068
for name in ${@:-tests models suites sweep sanitizer self-test profile tuning-speed}; do
  step "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed or cut off: ${failed[*]}" >&2; exit 1; }
