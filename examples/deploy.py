"""Take a DLRM with TT tables to a server by each route, and write the files to a folder.

python examples/deploy.py shipped
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

from flowtt_torchrec import compress, load_for_inference, portable, prepare_for_inference, quantization_mapping

ROWS = {"user": 20_000_000, "item": 5_000_000, "country": 200}


class Scorer(nn.Module):
    """A server passes tensors, so the `KeyedJaggedTensor` is made inside."""

    def __init__(self, device: str) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 32, name, feature_names=[name]) for name, rows in ROWS.items()]
        bags = compress(EmbeddingBagCollection(tables, device=torch.device("meta")), ratio=500)
        bags.to_empty(device=device).reset_parameters()
        self.dlrm = DLRM(bags, 4, [64, 32], [64, 1], dense_device=torch.device(device))

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.dlrm(dense, KeyedJaggedTensor(list(ROWS), ids, lengths=lengths)).flatten()


def draw(size: int) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.randint(4, (len(ROWS), size))
    ids = [(torch.rand(int(own.sum())) ** 20 * rows).long() for own, rows in zip(lengths, ROWS.values(), strict=True)]
    return torch.rand(size, 4), torch.cat(ids), lengths.flatten()


def train(model: Scorer) -> Scorer:
    optimizer = torch.optim.Adagrad(model.parameters(), 0.02)
    for _ in range(10):
        optimizer.zero_grad()
        dense, *sparse = draw(128)
        nn.functional.binary_cross_entropy_with_logits(model(dense, *sparse), dense[:, 0].round()).backward()
        optimizer.step()
    return model.eval()


def main(folder: Path) -> Scorer:
    model, sample, request = train(Scorer("cpu")), draw(16), draw(5)
    wanted, found = model(*request).detach(), {}

    # Python, with the fused kernels and caches.
    prepare_for_inference(model, [sample], gpu_bytes=4e8).save(folder / "frozen")
    found["frozen"] = load_for_inference(folder / "frozen", Scorer("meta"))(*request)

    # A graph that calls the fused kernels. AOTInductor takes it too.
    size = torch.export.Dim("size", min=2)
    shapes = {0: size}, {0: torch.export.Dim.DYNAMIC}, {0: len(ROWS) * size}
    torch.export.save(torch.export.export(model, sample, dynamic_shapes=shapes), folder / "fused.pt2")
    found["exported"] = torch.export.load(folder / "fused.pt2").module()(*request)

    # A file that needs only libtorch, as serve.cpp shows.
    torch.jit.trace(portable(model), sample).save(folder / "portable.pt")
    found["portable"] = torch.jit.load(folder / "portable.pt")(*request)

    quantized = Scorer("cpu")
    quantized.load_state_dict(model.state_dict())
    found["quantized"] = quantize_inference_model(quantized, quantization_mapping())(*request)

    for route, scores in found.items():
        print(f"{route}: differs from the trained model by at most {(scores.cpu() - wanted).abs().max():.1e}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
