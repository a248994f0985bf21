"""The example of docs/deploying.md, and its portable file in a C++ program."""

import re
import runpy
import subprocess
from pathlib import Path

import torch

EXAMPLES, TORCH = Path(__file__).parents[1] / "examples", Path(torch.__file__).parent


def test_every_route_gives_the_trained_outputs(tmp_path, capsys):
    link = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
    build = ["g++", "-std=c++20", f"-I{TORCH}/include", EXAMPLES / "serve.cpp", "-o", tmp_path / "serve", *link]
    with subprocess.Popen(build) as compiler:
        example = runpy.run_path(str(EXAMPLES / "deploy.py"), run_name="deploy")
        model = example["main"](tmp_path)
    assert compiler.returncode == 0
    errors = {route: float(error) for route, error in re.findall(r"(\w+): differs .* (\S+)", capsys.readouterr().out)}
    assert errors.pop("quantized") < 1e-2
    assert errors.keys() == {"frozen", "exported", "portable"}
    assert max(errors.values()) < 1e-5

    assert (tmp_path / "portable.pt").stat().st_size <= 1.2 * sum(each.nbytes for each in model.parameters())
    for size in 3, 50:
        batch = example["draw"](size)
        text = "\n".join(" ".join(map(str, part.flatten().tolist())) for part in batch)
        scores = subprocess.check_output([tmp_path / "serve", tmp_path / "portable.pt"], input=text, text=True)
        torch.testing.assert_close(torch.tensor(list(map(float, scores.split()))), model(*batch), rtol=1e-5, atol=1e-6)
