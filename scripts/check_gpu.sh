#!/usr/bin/env bash
# Runs all that needs a GPU: check_gpu.sh [tests|memcheck|racecheck|ranks]...; all four by default.
# It needs pytest and compute-sanitizer on PATH, and keeps its logs in $LOGS.
set -uo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
logs=${LOGS:-runs/check_gpu}
mkdir -p "$logs"
# Where packages come without bytecode, every process would otherwise compile torch and TorchRec again.
export PYTHONPYCACHEPREFIX=$(realpath "$logs")/bytecode PYTHONDONTWRITEBYTECODE=
gpu_tests=(python -m pytest -m gpu -q --disable-warnings -p no:cacheprovider --tb=short --durations=3)

names=$(cat csrc/*/*.cu* | tr '\n' ' ' | grep -oP '(?<!define )KERNEL\([^)]*\) +\K\w+' | sort -u)
kernels=$(paste -sd '|' <<<"$names")
# racecheck watches shared memory alone, yet takes its time over every launch.
kernels_with_shared_memory=$(grep -vxFf scripts/kernels_without_shared_memory.txt <<<"$names" | paste -sd '|')
cases='paths or bad_ids or awkward or different_shapes or optimizer or test_forms or test_update or malformed'
cases+=' or test_sequences or test_hot_rows or test_packed_rows or test_row_gradients'

# wait_for PROCESS...: fails if any of them does.
wait_for() {
  local process status=0
  for process in "$@"; do
    wait "$process" || status=1
  done
  return $status
}

# in_shards CHECK COUNT COMMAND...: splits a pytest command among COUNT processes, each with a log of its own.
# pytest-xdist would put all its workers under one sanitizer, which takes minutes to start them.
in_shards() {
  local check=$1 count=$2 processes=()
  shift 2
  rm -rf "$logs/$check"-*.log "$logs/$check-claims"
  mkdir "$logs/$check-claims"
  for shard in $(seq "$count"); do
    "$@" --shard "$shard/$count" --claims="$logs/$check-claims" >"$logs/$check-$shard.log" 2>&1 &
    processes+=($!)
  done
  wait_for "${processes[@]}"
}

# sanitize TOOL COUNT KERNELS CASES
# The imports can outlast the sanitizer's default wait for a program's first CUDA call.
# cuda.bindings probes for driver functions, and each one that is missing would count as an API error.
# The host's backtraces would keep Python's frames alive, and with them every tensor.
sanitize() {
  in_shards "$1" "$2" compute-sanitizer --tool "$1" --error-exitcode 1 --target-processes application-only \
    --launch-timeout 0 --report-api-errors no --show-backtrace device --kernel-name "regex=^($3)$" \
    "${gpu_tests[@]}" -k "$4" tests/ops tests/serving tests/modules/test_{malformed,sequences}.py
}

# The plain tests need the least GPU time, so `nice` gives the other checks the CPU first.
tests() { in_shards tests 5 nice "${gpu_tests[@]}" --ignore tests/distributed; }
# Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
memcheck() { PYTORCH_NO_CUDA_MEMORY_CACHING=1 sanitize memcheck 6 "$kernels" "$cases"; }
# racecheck loses track of launches from several threads at once. Other tests run the same graph from one.
racecheck() {
  sanitize racecheck 4 "$kernels_with_shared_memory" "($cases) and not test_threads_on_their_own_streams"
}
ranks() { in_shards ranks 6 "${gpu_tests[@]}" tests/distributed; }

checks=("$@")
if [[ $# == 0 ]]; then checks=(tests memcheck racecheck ranks); fi
for check in "${checks[@]}"; do
  case $check in
    tests | memcheck | racecheck | ranks) ;;
    *) echo "there is no check '$check'" >&2 && exit 2 ;;
  esac
done

# Writes the largest packages' bytecode once. Otherwise all shards would compile the same modules at the same moment.
# Meanwhile, an import brings PyTorch's libraries from the disk.
python -c 'import torch' &
python - <<'END' | xargs python -m compileall -qq -j 0 -x '/(tests|testing)/' flowtt_torchrec
from importlib.util import find_spec
for package in "torch", "torchrec", "fbgemm_gpu", "sympy", "triton", "hypothesis":
    print(*find_spec(package).submodule_search_locations)
END

running=()
for check in "${checks[@]}"; do
  "$check" &
  running+=($!)
done
wait_for "${running[@]}"
status=$?

for check in "${checks[@]}"; do
  echo "$check:"
  grep -hE '^FAILED|^ERROR|SUMMARY|( passed| failed).* in ' "$logs/$check"-*.log
done
exit $status
