"""The sources compile with NVRTC for every supported GPU, within its shared memory."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.cuda import compiler, optimizer, tiling

# Per multiprocessor. A block may have all but 1 KB of it.
SHARED_KB = {80: 164, 86: 100, 89: 100, 90: 228, 100: 228}
SOURCES = ["forward.cu", "backward.cu", "one_hot.cu", "group_bitmap.cu", "group_sort.cu", "optimizer.cu"]
SOURCES += ["group_sparse.cu", "gather.cu", "restage.cu", "upkeep.cu"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWTT_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.mark.parametrize(("architecture", "source"), list(itertools.product(SHARED_KB, SOURCES)))
def test_source_compiles(architecture, source):
    sizes = tiling.choose((4, 4, 8), (32, 32), 4, 1024 * SHARED_KB[architecture], whole_sums=True)
    cubin = compiler.compile_cubin(
        compiler.SOURCES / source,
        sizes.constants | sizes.schedule_constants | optimizer.CONSTANTS | hot.CONSTANTS,
        architecture,
    )
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("source", ["forward.cu", "one_hot.cu", "group_bitmap.cu", "group_sort.cu"])
def test_source_compiles_with_a_cache_and_16_bit_cores(source):
    sizes = tiling.choose((2, 4, 4), (32, 32), 4, 1024 * SHARED_KB[80])
    constants = sizes.constants | sizes.schedule_constants | {"CACHED": 1, "CORE_FORMAT": 1}
    assert compiler.compile_cubin(compiler.SOURCES / source, constants, 80).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", sorted(set(SOURCES) - {"optimizer.cu"}))
def test_source_compiles_for_sequences_hashed_ids_and_hot_rows(source):
    sizes = tiling.choose((8, 8, 8), (32, 32), 4, 1024 * SHARED_KB[80], sequences=True)
    constants = sizes.constants | sizes.schedule_constants | hot.CONSTANTS | {"HASHED": 1, "CACHED": 1, "HOT": 1}
    assert compiler.compile_cubin(compiler.SOURCES / source, constants, 80).startswith(b"\x7fELF")


def test_no_source_is_left_out():
    assert {path.name for path in compiler.SOURCES.glob("*.cu")} == set(SOURCES)


def test_largest_shape_compiles_for_the_smallest_gpu():
    sizes = tiling.choose((16, 16, 16), (128, 128), 1, 1024 * SHARED_KB[86])
    for source in "forward.cu", "backward.cu":
        assert compiler.compile_cubin(compiler.SOURCES / source, sizes.constants, 86).startswith(b"\x7fELF")


@given(st.tuples(*[st.integers(1, 16)] * 3), st.tuples(*[st.integers(1, 128)] * 2), st.sampled_from([1, 2, 4]))
def test_every_shape_fits_every_gpu(q, ranks, vector):
    for kilobytes, *kind in itertools.product(SHARED_KB.values(), (False, True), (False, True)):
        sizes = tiling.choose(q, ranks, vector, 1024 * kilobytes, *kind)
        for size, blocks in zip(sizes.shared_bytes, (sizes.forward_blocks, sizes.backward_blocks), strict=True):
            assert 0 < blocks * (size + 1024) < 1024 * kilobytes


def test_cache_is_keyed_on_constants_and_architecture_and_spares_the_compiler(cache, monkeypatch):
    source, calls = compiler.SOURCES / "optimizer.cu", [({"BLOCK_FLOATS": 1024}, 90), ({"BLOCK_FLOATS": 2048}, 90)]
    calls.append(({"BLOCK_FLOATS": 1024}, 80))
    cubins = [compiler.compile_cubin(source, *call) for call in calls]
    assert len(set(cubins)) == len(list(cache.iterdir())) == 3
    monkeypatch.delattr(compiler, "_run_nvrtc")
    assert [compiler.compile_cubin(source, *call) for call in calls] == cubins


@pytest.mark.parametrize("damage", [lambda entry: entry[:500], lambda entry: b"", lambda entry: b"\0" + entry[1:]])
def test_a_damaged_cache_entry_is_compiled_again_and_all_may_read_it(cache, damage):
    call = compiler.SOURCES / "optimizer.cu", optimizer.CONSTANTS, 90
    cubin = compiler.compile_cubin(*call)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    entry.chmod(0o600)
    assert compiler.compile_cubin(*call) == cubin
    assert (entry.read_bytes(), entry.stat().st_mode & 0o777) == (whole, 0o644)


def test_another_users_private_cache_entry_is_compiled_again(cache):
    call = compiler.SOURCES / "optimizer.cu", optimizer.CONSTANTS, 90
    cubin, read = compiler.compile_cubin(*call), Path.read_bytes

    def refuse(path):
        if path.parent == cache:
            raise PermissionError(path)
        return read(path)

    with mock.patch.object(Path, "read_bytes", refuse):
        assert compiler.compile_cubin(*call) == cubin


def test_a_gpu_newer_than_nvrtc_gets_the_nearest_code_that_runs_on_it(cache, monkeypatch):
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, [80, 86, 90, 100, 120]))
    assert list(map(compiler.nearest_target, (90, 103, 121, 110))) == ["sm_90", "sm_100", "sm_120", "compute_100"]
    assert b".target sm_100" in compiler.compile_cubin(compiler.SOURCES / "optimizer.cu", optimizer.CONSTANTS, 110)


def test_cache_that_cannot_be_written_is_a_warning(cache):
    cache.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="set FLOWTT_CACHE_DIR"):
        assert compiler.compile_cubin(compiler.SOURCES / "optimizer.cu", optimizer.CONSTANTS, 90)


def test_compiler_error_carries_the_log(cache):
    with pytest.raises(RuntimeError, match='"BLOCK_FLOATS" is undefined'):
        compiler.compile_cubin(compiler.SOURCES / "optimizer.cu", {}, 90)
