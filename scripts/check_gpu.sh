#!/usr/bin/env bash
# Runs all that needs a GPU: check_gpu.sh [tests|memcheck|racecheck|ranks]...; all four by default.
# It needs pytest and compute-sanitizer on PATH, and keeps its logs in $LOGS.
set -uo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
logs=${LOGS:-runs/check_gpu}
mkdir -p "$logs"
gpu_tests=(python -m pytest -m gpu -q --disable-warnings -p no:cacheprovider --tb=short --durations=8 --dist worksteal)

kernels=$(cat csrc/*/*.cu* | tr '\n' ' ' | grep -oP '(?<!define )KERNEL\([^)]*\) +\K\w+' | sort -u | paste -sd '|')
cases='paths or bad_ids or awkward or different_shapes or optimizer or test_forms or test_update or malformed'
cases+=' or test_sequences or test_hot_rows or test_packed_rows or test_row_gradients'

# cuda.bindings probes for driver functions, and each one that is missing would count as an API error.
# The host's backtraces would keep Python's frames alive, and with them every tensor.
sanitize() {
  compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no --show-backtrace device \
    --kernel-name "regex=^($kernels)$" "${gpu_tests[@]}" -n 6 -k "$2" \
    tests/ops tests/serving tests/modules/test_{malformed,sequences}.py
}

tests() { "${gpu_tests[@]}" -n 4 --ignore tests/distributed; }
# Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
memcheck() { PYTORCH_NO_CUDA_MEMORY_CACHING=1 sanitize memcheck "$cases"; }
# racecheck loses track of launches from several threads at once. Other tests run the same graph from one.
racecheck() { sanitize racecheck "($cases) and not test_threads_on_their_own_streams"; }
ranks() { "${gpu_tests[@]}" -n 4 tests/distributed; }

checks=("$@")
if [[ $# == 0 ]]; then checks=(tests memcheck racecheck ranks); fi
for check in "${checks[@]}"; do
  case $check in
    tests | memcheck | racecheck | ranks) ;;
    *) echo "there is no check '$check'" >&2 && exit 2 ;;
  esac
done

declare -A running
status=0
start() {
  [[ " ${checks[*]} " == *" $1 "* ]] || return 0
  "$1" >"$logs/$1.log" 2>&1 &
  running[$1]=$!
}
finish() {
  [[ -v running[$1] ]] || return 0
  wait "${running[$1]}" || status=1
}

# Ranks that share a GPU spin through their turns, which a sanitizer would wait for at every launch. So they come last.
start tests
start memcheck
start racecheck
finish memcheck
finish racecheck
start ranks
finish tests
finish ranks

for check in "${checks[@]}"; do
  echo "$check: $(grep -E '^FAILED|^ERROR|SUMMARY|( passed| failed).* in ' "$logs/$check.log")"
done
exit $status
