"""The two forms in which a table keeps its order, which names the cores' row for each id.

    32 bits:  int32 `[rows]`
    16 bits:  uint8 `[rows, 2]`, the low and the high byte of each row

The short form has bytes because the collectives of NCCL and gloo take no 16-bit integers.
"""

import torch
from torch import Tensor

# The most rows that an order of 16 bits can name.
MAX_SHORT_ROWS = 2**16


def least_order_bits(rows: int) -> int:
    return 16 if rows <= MAX_SHORT_ROWS else 32


def is_short(stored: Tensor) -> bool:
    return stored.dtype == torch.uint8


def pack_order(order: Tensor, bits: int) -> Tensor:
    """The stored form of the int32 `order`."""
    if bits == 32:
        return order
    return torch.stack([order % 256, order // 256], dim=1).to(torch.uint8)


def unpack_order(stored: Tensor) -> Tensor:
    """The int32 rows that a stored order names, or some entries of one."""
    return join_bytes(stored) if is_short(stored) else stored


def join_bytes(short: Tensor) -> Tensor:
    """`unpack_order` for the short form alone. It has no branch, so FX can trace it."""
    digits = short.to(torch.int32)
    return digits[:, 0] + 256 * digits[:, 1]


def ordered_rows(stored: Tensor | None, ids: Tensor) -> Tensor:
    """The cores' row for each of the 1-D, valid `ids`."""
    if stored is None:
        return ids
    return unpack_order(stored.index_select(0, ids)).long()
