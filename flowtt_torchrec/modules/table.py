"""The parameters of one TT table."""

import torch
from torch import nn

from flowtt_torchrec.tt.shape import TTShape


class TTTable(nn.Module):
    """Holds `cores.<k>`, uninitialized. Its collection fills them and looks up all tables in one call."""

    def __init__(self, shape: TTShape, device: torch.device | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.cores = nn.ParameterList(
            torch.empty(core, dtype=torch.float32, device=device) for core in shape.core_shapes
        )

    def extra_repr(self) -> str:
        shape = self.shape
        return f"{shape.rows}, {shape.dim}, p={shape.p}, q={shape.q}, ranks={shape.ranks}"
