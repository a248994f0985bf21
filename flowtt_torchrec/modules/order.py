"""The check of an id order, wherever it comes from."""

import torch
from torch import Tensor

from flowtt_torchrec.tt.ordering import MAX_ORDERED_ROWS

ORDER_DTYPE = torch.int32


def checked_order(what: str, order: object, rows: int) -> Tensor:
    """`order` as int32 on the CPU, if it is a permutation of `rows` ids. `what` names it in errors."""
    if rows > MAX_ORDERED_ROWS:
        raise ValueError(f"{what} can order at most {MAX_ORDERED_ROWS} ids, but the table has {rows}")
    values = torch.as_tensor(order, device="cpu")
    if values.shape != (rows,) or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{what} must be {rows} int32 or int64 values, got {values.dtype} {tuple(values.shape)}")
    if values.min() < 0 or values.max() >= rows:
        raise ValueError(f"{what} must hold rows 0 to {rows - 1}, got {int(values.min())} to {int(values.max())}")
    named = torch.zeros(rows, dtype=torch.bool, device="cpu")
    named[values] = True
    if not named.all():
        raise ValueError(f"{what} is not a permutation: no id has row {int(named.byte().argmin())}")
    return values.to(ORDER_DTYPE).contiguous()
