import os
import subprocess
import sys
from pathlib import Path

CASES = (
    "both_groupings or edge_of_a_round or many_groups or beyond_the_ids or one_hot or awkward_shapes or may_be_a_view"
    " or several_windows or several_lookups_make or very_many_lookups or in_any_order"
)


def test_emulated_kernels_stay_inside_their_buffers():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Recording the stack of every allocation is slow, and would only add to a report who allocated its buffer.
    options = "detect_leaks=0:malloc_context_size=0"
    environment = {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
    files = [
        str(Path(__file__).with_name(name))
        for name in ("test_kernel_paths.py", "test_accuracy.py", "test_row_gradients.py", "test_packed_rows.py")
    ]
    selection = f"emulated and ({CASES}) and not (512 or 4096 or 192)"
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "no:warnings", "-p", "no:cacheprovider", "-k", selection]
    result = subprocess.run([*command, *files], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
