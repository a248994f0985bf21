"""The sources compile with NVRTC for every supported GPU, within its shared memory."""

import re
from pathlib import Path
from unittest import mock

import pytest

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.cuda import compiler, hot_kernels, optimizer, tiling
from flowtt_torchrec.ops.cuda.kernels import Kernels, Variant

ARCHITECTURES = 80, 86, 89, 90, 100
# Of sm_86 and sm_89, which have the least, less what the kernels declare statically.
MAX_SHARED_BYTES = (99 - 2) * 1024
OPTIMIZER = compiler.SOURCES / "backward/optimizer.cu"
# The sources that belong to no family.
OTHERS = {
    "backward/optimizer.cu": optimizer.CONSTANTS,
    "backward/upkeep.cu": hot.CONSTANTS | {"THREADS": 256},
    "hot/upkeep.cu": hot_kernels.upkeep_constants(hashed=True),
    "hot/entries.cu": hot_kernels.entry_constants(64, hashed=True, sequences=False),
    "forward/gather.cu": {"THREADS": 256, "VECTOR": 4},
    "forward/restage.cu": {"THREADS": 256},
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWTT_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def sources_of(q, ranks, scaled=False, **variant):
    sources = Kernels(None, tiling.Tiling(q, ranks), Variant(**variant), scaled).sources.values()
    assert max(source.shared_bytes for source in sources) <= MAX_SHARED_BYTES
    return {source.path: source.constants for source in sources}


def every_source():
    return sources_of((4, 4, 8), (32, 32), hot_vector=4, packed_width=64) | OTHERS


def sources_for_sequences():
    return sources_of((8, 8, 8), (32, 32), sequences=True, hashed=True, cached=True, hot_vector=1)


def assert_compile(sources, architecture):
    for path, constants in sources.items():
        assert compiler.compile_cubin(compiler.SOURCES / path, constants, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_source_compiles(architecture):
    sources = every_source()
    assert set(sources) == {path.relative_to(compiler.SOURCES).as_posix() for path in compiler.SOURCES.rglob("*.cu")}
    assert_compile(sources, architecture)


@pytest.mark.gpu
@pytest.mark.long
def test_racecheck_passes_over_only_the_kernels_without_shared_memory(monkeypatch):
    """It guards scripts/check_gpu.sh, and so runs with it."""
    monkeypatch.setattr(compiler, "nearest_target", lambda _: "compute_90a")
    kernels = set()
    sharing = set()
    for path, constants in [*every_source().items(), *sources_for_sequences().items()]:
        ptx = compiler.compile_cubin(compiler.SOURCES / path, constants, 90).decode()
        for entry in ptx.split(".entry ")[1:]:
            name = entry.partition("(")[0]
            kernels.add(name)
            if re.search(r"\w\.shared", entry):
                sharing.add(name)
    listed = (compiler.SOURCES.parent / "scripts/kernels_without_shared_memory.txt").read_text().split()
    assert set(listed) == kernels - sharing


def test_the_forward_sources_compile_with_a_cache_and_16_bit_cores():
    sources = sources_of((2, 4, 4), (32, 32), cached=True, core_format=1)
    assert_compile({path: own for path, own in sources.items() if not path.startswith("backward")}, 80)


def test_the_sources_compile_for_sequences_hashed_ids_and_hot_rows():
    assert_compile(sources_for_sequences(), 80)


@pytest.mark.parametrize(("q", "ranks"), [((16, 16, 16), (128, 128)), ((1, 3, 3), (5, 3))])
def test_the_largest_shape_and_an_awkward_one_compile_for_the_smallest_gpu(q, ranks):
    sources = sources_of(q, ranks, scaled=True, vector=1, partial=True)
    assert_compile({path: own for path, own in sources.items() if "group" not in path and "one_hot" not in path}, 86)


def test_only_hopper_gets_its_own_instructions():
    assert list(map(compiler.nearest_target, ARCHITECTURES)) == ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100"]


def test_cache_is_keyed_on_constants_and_architecture_and_spares_the_compiler(cache, monkeypatch):
    source, wider = OPTIMIZER, optimizer.CONSTANTS | {"BLOCK_FLOATS": 8192}
    calls = [(optimizer.CONSTANTS, 90), (wider, 90), (optimizer.CONSTANTS, 80)]
    cubins = [compiler.compile_cubin(source, *call) for call in calls]
    assert len(set(cubins)) == len(list(cache.iterdir())) == 3
    monkeypatch.delattr(compiler, "_run_nvrtc")
    assert [compiler.compile_cubin(source, *call) for call in calls] == cubins


@pytest.mark.parametrize("damage", [lambda entry: entry[:500], lambda entry: b"", lambda entry: b"\0" + entry[1:]])
def test_a_damaged_cache_entry_is_compiled_again_and_all_may_read_it(cache, damage):
    call = OPTIMIZER, optimizer.CONSTANTS, 90
    cubin = compiler.compile_cubin(*call)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    entry.chmod(0o600)
    assert compiler.compile_cubin(*call) == cubin
    assert (entry.read_bytes(), entry.stat().st_mode & 0o777) == (whole, 0o644)


def test_another_users_private_cache_entry_is_compiled_again(cache):
    call = OPTIMIZER, optimizer.CONSTANTS, 90
    cubin, read = compiler.compile_cubin(*call), Path.read_bytes

    def refuse(path):
        if path.parent == cache:
            raise PermissionError(path)
        return read(path)

    with mock.patch.object(Path, "read_bytes", refuse):
        assert compiler.compile_cubin(*call) == cubin


def test_a_gpu_newer_than_nvrtc_gets_the_nearest_code_that_runs_on_it(cache, monkeypatch):
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, [80, 86, 90, 100, 120]))
    assert list(map(compiler.nearest_target, (90, 103, 121, 110))) == ["sm_90a", "sm_100", "sm_120", "compute_100"]
    assert b".target sm_100" in compiler.compile_cubin(OPTIMIZER, optimizer.CONSTANTS, 110)


def test_cache_that_cannot_be_written_is_a_warning(cache):
    cache.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="set FLOWTT_CACHE_DIR"):
        assert compiler.compile_cubin(OPTIMIZER, optimizer.CONSTANTS, 90)


def test_compiler_error_carries_the_log(cache):
    with pytest.raises(RuntimeError, match='"BLOCK_FLOATS" is undefined'):
        compiler.compile_cubin(OPTIMIZER, {"THREADS": 256}, 90)
