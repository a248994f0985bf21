"""Torch 2.11's AOTInductor infers the operator's shapes from a model's real parameters, which may be subclasses."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from tests.modules.helpers import tt


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("more", [{}, {"hot_rows": 16}, {"hot_rows": 64, "hot_bits": 8}], ids=str)
def test_the_operator_takes_real_parameters_in_a_fake_mode(more, fused):
    bags = TTEmbeddingBagCollection([tt("t", 300, 16, ["f"], tt_order=torch.randperm(300), **more)])
    features = KeyedJaggedTensor(["f"], torch.arange(5), offsets=torch.arange(6))
    if fused:
        apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.1})
        bags(features).values().sum().backward()
    cores, hot_weights, orders, hot_indexes = lists = [[], [], [], []]
    bags.embedding_bags["t"].list_tensors(lists)
    batch = features.values(), features.offsets(), None, 5, [0]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        out = torch.ops.flowtt.lookup.default(cores + hot_weights, *batch, orders + hot_indexes, bags.lookup.spec)
    assert mode.is_our_fake(out) and out.shape == (5, 16)
