"""A float64 lookup that shares no code with the product: one row at a time, gradients by autograd."""

import torch

TOLERANCE = 1e-5


def rows_of(cores, ids):
    ids, places = ids.long().unique(return_inverse=True)
    rows = cores[0].new_ones(len(ids), 1, 1)
    for core in reversed(cores):
        rows = torch.einsum("naqb,nbk->naqk", core[ids % len(core)], rows).flatten(2)
        ids = ids // len(core)
    return rows[places, 0]


def hashed(ids, rows):
    def splitmix(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    return torch.tensor([splitmix(value) // 2 % rows for value in ids.tolist()], dtype=torch.int64, device=ids.device)


def addends_of(weight, index, rows):
    """The hot weight of each of `rows`, or zeros, by comparing it with every key."""
    return (rows[:, None] + 1 == index[1 : 1 + len(weight)]).to(weight.dtype) @ weight


def pool(rows, lengths, weights=None, mean=False):
    if weights is not None:
        rows = rows * weights[:, None]
    bags = torch.repeat_interleave(lengths.long())
    pooled = rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bags, rows)
    return pooled / lengths.clamp(min=1)[:, None] if mean else pooled


def doubles(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    error, size = (actual - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * size, f"relative error {error / (size or 1):.2e}"
