"""Other ways to shrink a table, in plain PyTorch. Like hot rows, they are trained and stored in 8 bits."""

import torch
from torch import Tensor, nn

MAX_CODE = 127


class Rows(nn.Module):
    """Rows of fp32, or of 8-bit values with a one-byte scale.

    8-bit values sit in a float tensor, but only ever on their grid, so they train as packed ones would.
    """

    def __init__(self, values: Tensor, bits: int = 8) -> None:
        super().__init__()
        self.bits = bits
        self.weight = nn.Parameter(self.rounded(values))

    @staticmethod
    def bytes_each(width: int, bits: int = 8) -> int:
        return width + 1 if bits == 8 else 4 * width

    @property
    def bytes(self) -> int:
        return len(self.weight) * self.bytes_each(self.weight.shape[1], self.bits)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)

    def rounded(self, rows: Tensor) -> Tensor:
        """`rows`, rounded stochastically to values that it can hold. Scales come in eighths of an octave."""
        if self.bits != 8:
            return rows
        largest = rows.abs().amax(1, keepdim=True).clamp(min=2.0**-24)
        unit = ((8 * largest.log2() - 1e-3).ceil() / 8).exp2() / MAX_CODE
        return (rows / unit + torch.rand_like(rows)).floor().clamp(-MAX_CODE, MAX_CODE) * unit


class Hashed(nn.Module):
    """Runs of neighbouring ids share one of `kept` rows. For ids in random order that is a random hash."""

    def __init__(self, rows: int, kept: int, dim: int, std: float, bits: int = 8) -> None:
        super().__init__()
        self.rows = rows
        self.shared = Rows(std * torch.randn(kept, dim), bits)

    def forward(self, ids: Tensor) -> Tensor:
        return self.shared(ids * len(self.shared.weight) // self.rows)


class QuotientRemainder(nn.Module):
    """A row is the product of a quotient's row and a remainder's, which starts near 1."""

    def __init__(self, rows: int, divisor: int, dim: int, std: float) -> None:
        super().__init__()
        self.quotients = Rows(std * torch.randn(-(-rows // divisor), dim))
        self.remainders = Rows(1 + 0.1 * torch.randn(divisor, dim))

    def forward(self, ids: Tensor) -> Tensor:
        divisor = len(self.remainders.weight)
        return self.quotients(ids // divisor) * self.remainders(ids % divisor)


class Narrow(Rows):
    """A row of few columns for every id. A scale would cost it a column, so all rows have the range -1 to 1."""

    def __init__(self, rows: int, width: int, std: float) -> None:
        super().__init__(std * torch.randn(rows, width))

    @property
    def bytes(self) -> int:
        return self.weight.numel()

    def rounded(self, rows: Tensor) -> Tensor:
        return (rows * MAX_CODE + torch.rand_like(rows)).floor().clamp(-MAX_CODE, MAX_CODE) / MAX_CODE
