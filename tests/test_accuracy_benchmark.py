import json
import sys

import pytest

from benchmarks.accuracy import __main__ as benchmark
from flowtt_torchrec.dlrm.options import INTERACTION_DEFAULTS
from tests.communities import communities, write_log


@pytest.mark.parametrize("flags", [[], ["--total"]])
def test_every_method_runs_within_the_bytes_of_tt_and_is_not_repeated(tmp_path, monkeypatch, capsys, flags):
    log = write_log(tmp_path / "log.csv", *communities(count=64)[:2])
    monkeypatch.setitem(INTERACTION_DEFAULTS, "min_rows", 1)
    monkeypatch.setattr(sys, "argv", ["", str(log), "--output", str(tmp_path), "--seeds=1", "--ratios=10", *flags])
    benchmark.main()
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("test/*.json")]
    sizes = {"-".join(filter(None, [run["method"], run["order"]])): run["bytes"] for run in runs}
    assert sizes.keys() == benchmark.PER_TABLE.keys()
    assert 10 * sizes["tt-ordered"] <= sizes.pop("dense") == 4 * 32 * (1024 + 1280)
    assert 10 * sizes.pop("tt") <= 4 * 32 * (1024 + 1280)
    assert all(run["one_user_row"] == bool(run["order"] and flags) for run in runs)
    for name, size in sizes.items():
        rounded = (benchmark.TOTAL if flags else benchmark.PER_TABLE)[name].run_step > 1
        assert size > (0.5 if rounded else 0.95) * sizes["tt-ordered"]
        assert size <= (sizes["tt-ordered"] if name.endswith("ordered") else 4 * 32 * (1024 + 1280) / 10)
    assert (tmp_path / "test" / "accuracy.png").stat().st_size
    assert capsys.readouterr().out.count("after") == len(runs)
    benchmark.main()
    assert "after" not in capsys.readouterr().out
