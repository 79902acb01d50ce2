#!/usr/bin/env bash
# Everything that only hardware can show, the most valuable first, in steps that are each cut off before ten minutes.
#
#   benchmarks/on_hardware.sh SUITES_FOLDER [STEP...]
#
# With no STEP, all of them run. Logs and databases go to $OUT (default: build/hardware), records to $OUT/results.
# A step that was cut off resumes when it is repeated. With no GPU, the same steps rehearse on the CPU.
# TRIALS and MODEL_TIME set the search budgets. docs/cuda-testing.md says what each step shows.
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
other_suites=$(cd "$suites" && basename -s .txt "$prefix"-*.txt | grep -vxE "$prefix-(matmul|low-precision)")
scripts=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
suite=("$python" benchmarks/suites.py "$suites" --trials "${TRIALS:-60}" --time 8m)
models=("$python" benchmarks/models.py --work "$out/models" --db "$out/models.db" --time "${MODEL_TIME:-40s}" --models)

# A fault spoils its process's CUDA context and a hang never ends, so each file has a process and a limit of its own.
gpu_tests() {
  set -o pipefail
  "$python" -m pytest -q -m gpu --collect-only | sed -n 's/::.*//p' | uniq |
    xargs -P "$(($(nproc) / 2 + 1))" -I FILE timeout -v 400 \
      "$python" -m pytest -q --maxfail=3 --tb=short -o faulthandler_timeout=150 -m gpu -k 'not sanitizer' FILE
}
export -f gpu_tests
export python

step() {
  local command
  case $1 in
    self-test) command=("$python" -m tuner doctor --self-test) ;;
    demo) command=(make -o .venv/installed demo "BIN=$scripts" "DEMO_DB=$out/demo.db") ;;
    tests) command=(bash -c gpu_tests) ;;
    sanitizer) command=("$python" -m pytest -q -m gpu -k sanitizer tests/operators/test_cuda_on_hardware.py) ;;
    "$prefix"-*) command=("${suite[@]}" --only "$1" --db "$out/suites.db" --output "$out/results") ;;
    plain-launch)
      command=(env TUNER_DEPENDENT_LAUNCH=0 "${suite[@]}" --only "$prefix-matmul" --db "$out/plain.db" --output "$out/plain") ;;
    profile) command=("$python" benchmarks/profile_worst.py "$out/suites.db" --output "$out/profiles") ;;
    tuning-speed) command=("$python" benchmarks/tuning_speed.py --trials "${TRIALS:-40}") ;;
    bert | gpt2 | gpt2-decode | resnet | llama | llama-decode) command=("${models[@]}" "$1") ;;
    *-no-graphs) command=("${models[@]}" "${1%-no-graphs}" --no-graphs) ;;
    *) echo "unknown step $1" >&2; return 2 ;;
  esac
  echo "== $1"
  timeout -k 10 560 "${command[@]}" 2>&1 | tee "$out/$1.log"
}

failed=()
every_step="self-test demo tests $prefix-matmul $prefix-low-precision $other_suites sanitizer bert llama-decode profile
  tuning-speed plain-launch gpt2 gpt2-decode resnet llama $(echo {bert,gpt2,resnet,llama}-no-graphs)"
# shellcheck disable=SC2086
for name in ${@:-$every_step}; do
  step "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed or cut off: ${failed[*]}" >&2; exit 1; }
