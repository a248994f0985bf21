import difflib
import re
import subprocess
import sys

import pytest
import torch

from tests.dlrm.runs import ROOT, job_environment

STOCK, TT = (ROOT / "examples" / f"dlrm_{name}.py" for name in ("stock", "tt"))


def test_the_twins_differ_in_at_most_five_lines():
    lines = difflib.ndiff(STOCK.read_text().splitlines(), TT.read_text().splitlines())
    assert 0 < sum(line[0] in "+-" for line in lines) <= 5


@pytest.mark.parametrize(("script", "sizes"), [(STOCK, (190, 200)), (TT, (1, 4))], ids=["stock", "tt"])
def test_each_example_learns(script, sizes):
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", script]
    result = subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    megabytes, first, last = map(float, re.search(r"(\S+) MB, loss: (\S+) to (\S+)", result.stdout).groups())
    assert sizes[0] < megabytes < sizes[1]
    assert last < 0.1 < first
