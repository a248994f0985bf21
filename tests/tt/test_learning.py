"""A TT table learns at the rates that suit its dense twin. benchmarks/learning_rates.py covers more sizes."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from benchmarks.learning_rates import LARGEST_GAP, OPTIMIZERS, learned_auc
from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagConfig, compress
from tests.reference import rows_of


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("rows", "dim", "rank"), [(10**5, 16, 8), (10**7, 32, 16)])
def test_auc_is_near_that_of_a_dense_table(rows, dim, rank, optimizer):
    assert learned_auc(rows, dim, optimizer, rank) > learned_auc(rows, dim, optimizer) - LARGEST_GAP


def test_the_default_rank_learns_under_plain_sgd():
    assert learned_auc(10**7, 16, "SGD 0.1", 32) > learned_auc(10**7, 16, "SGD 0.1") - LARGEST_GAP


@pytest.mark.parametrize("spread", [None, 0.0])
@pytest.mark.parametrize(("rows", "dim", "rank"), [(10**5, 16, 8), (4 * 10**7, 128, 32), (2**40, 17, (4, 9))])
def test_one_step_moves_a_row_as_it_moves_a_dense_one(rows, dim, rank, spread):
    start = {} if spread is None else {"weight_init_min": spread, "weight_init_max": spread}
    table = TTEmbeddingBagConfig(rows, dim, "t", tt_ranks=rank, **start)
    cores, row = list(TTEmbeddingBagCollection([table]).parameters()), torch.tensor([rows - 2])
    before = rows_of(cores, row)
    gradient = torch.randn_like(before)
    before.backward(gradient)
    torch.optim.SGD(cores, lr=1e-4).step()
    torch.testing.assert_close((before - rows_of(cores, row)) / 1e-4, gradient, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("ranks", [(32,), (32, 32, 32)])
def test_two_and_four_cores_start_as_a_dense_table_and_step_about_as_far(ranks):
    table = TTEmbeddingBagConfig(10**7, 64, "t", tt_ranks=ranks)
    cores, row = list(TTEmbeddingBagCollection([table]).parameters()), torch.tensor([12345])
    assert rows_of(cores, torch.randint(10**7, (2000,))).std().item() == pytest.approx((3 * 10**7) ** -0.5, rel=0.05)
    before = rows_of(cores, row)
    gradient = torch.randn_like(before)
    before.backward(gradient)
    torch.optim.SGD(cores, lr=1e-4).step()
    assert ((before - rows_of(cores, row)) / 1e-4 - gradient).norm() < 0.7 * gradient.norm()


def trained(weight):
    """Rows that cores can hold, among rows that were never stepped."""
    weight.uniform_(-0.004, 0.004)
    return weight.add_(0.05 * torch.randn(weight.shape[1]) * torch.arange(len(weight))[:, None].div(5000).cos())


STARTS = {
    "default": None,
    "small": lambda weight: weight.uniform_(-0.01, 0.01),
    "deviation of 1": torch.nn.init.normal_,
    "zeros": torch.nn.init.zeros_,
}


def steps_over_dense(collection):
    """For each of some ids, how far one SGD step moves its row, over how far it would move a dense one."""
    ratios = []
    for each in torch.randint(60_000, (8, 1)):
        ids = KeyedJaggedTensor(["t"], each, lengths=torch.ones_like(each))
        before = collection(ids).values()
        gradient = torch.randn_like(before)
        collection.zero_grad()
        before.backward(gradient)
        torch.optim.SGD(collection.parameters(), 1e-3).step()
        ratios.append((collection(ids).values() - before).norm().item() / (1e-3 * gradient.norm().item()))
    return torch.tensor(ratios)


@pytest.mark.parametrize("size", [{}, {"ratio": 30}], ids=["no size", "ratio"])
@pytest.mark.parametrize("route", ["converted", "drawn", "meta"])
@pytest.mark.parametrize("start", STARTS)
def test_the_sgd_rate_suits_every_table_that_compress_makes(start, route, size):
    init_fn = STARTS[start] and torch.no_grad()(STARTS[start])
    table = EmbeddingBagConfig(60_000, 16, "t", feature_names=["t"], init_fn=init_fn)
    stock = EmbeddingBagCollection([table], device=torch.device("meta" if route == "meta" else "cpu"))
    swapped = compress(stock, from_weights=route == "converted", report=lambda *_: None, **size)
    if route == "meta":
        swapped.to_empty(device="cpu").reset_parameters()
    steps = steps_over_dense(swapped)
    assert steps.min() > 1 / 2 and steps.median() < 3 and steps.max() < 4


def test_the_sgd_rate_suits_a_converted_table_that_was_trained():
    table = EmbeddingBagConfig(60_000, 16, "t", feature_names=["t"], init_fn=torch.no_grad()(trained))
    errors = {}
    swapped = compress(EmbeddingBagCollection([table]), report=errors.__setitem__)
    assert errors["t"] < 0.2 and 1 / 2 < steps_over_dense(swapped).median() < 3
