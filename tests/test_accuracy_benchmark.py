import json
import sys

from benchmarks.accuracy import __main__ as benchmark
from flowtt_torchrec.dlrm.options import INTERACTION_DEFAULTS
from tests.communities import communities, write_log


def test_every_method_runs_within_the_bytes_of_tt_and_is_not_repeated(tmp_path, monkeypatch, capsys):
    log = write_log(tmp_path / "log.csv", *communities(count=64)[:2])
    monkeypatch.setitem(INTERACTION_DEFAULTS, "min_rows", 1)
    monkeypatch.setattr(sys, "argv", ["", str(log), "--output", str(tmp_path), "--seeds", "1", "--ratios", "10"])
    benchmark.main()
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("test/*.json")]
    sizes = {"-".join(filter(None, [run["method"], run["order"]])): run["bytes"] for run in runs}
    assert sizes.keys() == benchmark.RATES.keys()
    assert 10 * sizes["tt-ordered"] <= sizes.pop("dense") == 4 * 32 * (1024 + 1280)
    assert 10 * sizes.pop("tt") <= 4 * 32 * (1024 + 1280)
    assert all(0.95 < size / sizes["tt-ordered"] <= 1 for size in sizes.values())
    assert (tmp_path / "test" / "accuracy.png").stat().st_size
    assert capsys.readouterr().out.count("after") == len(runs)
    benchmark.main()
    assert "after" not in capsys.readouterr().out
