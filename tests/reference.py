"""A float64 lookup that shares no code with the product: one row at a time, gradients by autograd."""

import torch

TOLERANCE = 1e-5


def rows_of(cores, ids):
    first, middle, last = cores
    p2, p3 = len(middle), len(last)
    ids = ids.long()
    rows = torch.einsum(
        "nia,najb,nbk->nijk", first[ids // (p2 * p3), 0], middle[ids // p3 % p2], last[ids % p3, ..., 0]
    )
    return rows.flatten(1)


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
