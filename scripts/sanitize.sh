#!/usr/bin/env bash
# Runs the kernels' GPU tests under compute-sanitizer: sanitize.sh memcheck|racecheck [PYTEST FLAGS]
set -euo pipefail
cd "$(dirname "$0")/.."

kernels='^(mark_rows|count_slices|rank_slices|write_keys|flag_heads|number_rows|cut_slices|schedule'
kernels+='|mark_cells|number_cells|mark_digits|number_digits|finish_slots|check_batch|count_hits|count_votes|admit_rows|restart_state'
kernels+='|forward|weight_gradient|one_hot|few_bags|gather|gather_rows|restage|backward|count_steps|update_cores)$'
cases='paths or bad_ids or awkward or different_shapes or optimizer or test_forms or test_update or malformed'
cases+=' or test_sequences or test_hot_rows or test_homes'
# racecheck loses track of launches from several threads at once. Other tests run the same graph from one.
if [[ $1 == racecheck ]]; then cases="($cases) and not test_threads_on_their_own_streams"; fi

# Without PyTorch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
# cuda.bindings probes for driver functions, and each one that is missing would count as an API error.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
  --kernel-name "regex=$kernels" \
  python -m pytest -m gpu -k "$cases" tests/ops tests/serving tests/modules/test_{malformed,sequences}.py "${@:2}"
