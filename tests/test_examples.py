import difflib
import re
import subprocess
import sys

import pytest
import torch

from tests.processes import ROOT, job_environment, torchrun

STOCK, TT = (ROOT / "examples" / f"dlrm_{name}.py" for name in ("stock", "tt"))
RANKS = 1 if torch.cuda.device_count() == 1 else 2


def test_the_twins_differ_in_at_most_five_lines_and_in_the_pipeline():
    lines = difflib.ndiff(STOCK.read_text().splitlines(), TT.read_text().splitlines())
    changed = [line for line in lines if line[0] in "+-"]
    for_graphs = [line for line in changed if re.search("TrainPipeline|DistributedModelParallel|make_planner", line)]
    assert 0 < len(changed) - len(for_graphs) <= 5
    assert len(for_graphs) <= 8


@pytest.mark.parametrize(("script", "sizes"), [(STOCK, (190, 200)), (TT, (1, 4))], ids=["stock", "tt"])
def test_each_example_learns(script, sizes):
    result = torchrun(RANKS, script)
    assert result.returncode == 0, result.stderr
    megabytes, first, last = map(float, re.search(r"(\S+) MB, loss: (\S+) to (\S+)", result.stdout).groups())
    assert sizes[0] < megabytes < sizes[1]
    assert last < 0.1 < first


def torchx(ranks, script, *arguments):
    command = [sys.executable, "-m", "torchx.cli.main", "run", "-s", "local_cwd", "dist.ddp", "-j", f"1x{ranks}"]
    command += ["--script", script, "--", *arguments]
    return subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("launch", "flags", "megabytes"),
    [(torchrun, [], (0.51, 0.52)), (torchx, ["--ratio", "4"], (0.1, 0.13))],
    ids=["stock under torchrun", "tt under TorchX"],
)
def test_the_next_item_model_learns(tmp_path, monkeypatch, launch, flags, megabytes):
    """Each user goes through one of 200 cycles of 10 items. Chance would find the next in one case of 200."""
    lines = (f"u{user} i{user % 200}_{(user // 200 + step) % 10}\n" for user in range(2000) for step in range(7))
    (log := tmp_path / "log.txt").write_text("user item\n" + "".join(lines))
    monkeypatch.chdir(tmp_path)
    result = launch(RANKS, ROOT / "examples" / "next_item.py", log, "--epochs", "8", *flags)
    found = re.search(r"item table: (\S+) MB, test Recall@10: (\S+)", result.stdout + result.stderr)
    assert found, result.stderr
    assert megabytes[0] <= float(found[1]) <= megabytes[1] and float(found[2]) > 0.5
