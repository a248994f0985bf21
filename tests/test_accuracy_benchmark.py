import json
import sys

import numpy as np
import torch

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy.functions import LogPartition, normalize, sums_and_cosines
from benchmarks.accuracy.tasks import Retrieval, Stream
from tests.communities import communities


def test_every_method_is_tuned_alike_keeps_to_its_bytes_and_is_not_repeated(tmp_path, monkeypatch, capsys):
    users, items, _ = communities(count=32, taken=10)
    for name, part in ("train", slice(8)), ("valid", slice(8, 9)), ("test", slice(9, 10)):
        lines = np.column_stack([users[::10], items.reshape(-1, 10)[:, part]])
        np.savetxt(tmp_path / f"{name}.txt", lines, "%d")
    clicks = np.column_stack([users, items, np.random.default_rng(0).permutation(len(users))])
    np.savetxt(tmp_path / "clicks.csv", clicks, "%d", ",", header=",".join(Stream.COLUMNS), comments="")
    for task, name, value in (Retrieval, "EPOCHS", 3), (Retrieval, "NEGATIVES", 64), (Stream, "BATCH", 1024):
        monkeypatch.setattr(task, name, value)
    flags = [f"--{name}={tmp_path}" for name in ("gowalla", "globo", "output")]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--seeds=1", "--ratios=8", "--rates", "0.03", "0.1"])
    benchmark.main()
    runs = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert len(runs) == (2 * len(benchmark.METHODS) - 2) * 3
    for task, dense in ("gowalla", 4 * 512 * 64), ("globo", 4 * (640 + 512) * 32):
        sizes = {name.split(",")[2]: run["bytes"] for name, run in runs.items() if name.startswith(task)}
        assert sizes.pop("dense") == dense
        # A whole divisor leaves some bytes unused.
        assert dense / 16 < sizes.pop("qr") <= dense / 8
        assert all(0.85 * dense / 8 < size <= dense / 8 for size in sizes.values()), sizes
    recalls = {name.split(",")[2]: run["score"] for name, run in runs.items() if name.startswith("gowalla,test")}
    assert min(recalls["attached"], recalls["applied"]) > 0.5 > recalls["plain"]
    assert "| **`compress(model, ratio=...)`** | 0." in capsys.readouterr().out
    benchmark.main()
    assert "after" not in capsys.readouterr().out


def test_the_written_out_gradients_are_those_of_autograd():
    inputs = [torch.randn(rows, 64, requires_grad=True) for rows in (20, 300)]
    weights, stock = torch.rand(20), torch.nn.functional.normalize
    found = LogPartition.apply(12 * normalize(inputs[0]), normalize(inputs[1])) @ weights
    expected = (12 * stock(inputs[0]) @ stock(inputs[1]).T).logsumexp(1) @ weights
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    for ours, theirs in zip(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_the_cosines_are_those_with_the_rest_of_each_bag():
    stock = torch.nn.functional.normalize
    rows = torch.randn(9, 64, dtype=torch.float64, requires_grad=True)
    # The last bag is empty.
    bags = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 2])
    units = stock(rows)
    sums = units.new_zeros(4, 64).index_add(0, bags, units)
    expected = sums, (stock(sums[bags] - units) * units).sum(1)
    found = sums_and_cosines(stock(rows), bags, 4)
    torch.testing.assert_close(found, expected)
    weights = [torch.rand_like(each) for each in found]
    torch.testing.assert_close(torch.autograd.grad(found, rows, weights), torch.autograd.grad(expected, rows, weights))
    assert sums_and_cosines(units[:1], bags[:1], 1)[1] == 0
