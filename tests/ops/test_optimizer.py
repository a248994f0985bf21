import itertools

import pytest
import torch

from flowtt_torchrec.ops.decay import share_decay
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.ops.test_update import through_store
from tests.reference import assert_close, doubles

KINDS = [torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, None]


@pytest.mark.parametrize("p", [(1, 1, 1), (455, 151, 457), (912, 304, 456)])
def test_one_step_serves_cores_of_any_size_under_different_optimizers(device, p):
    """The cores have a few floats, about as many as a block takes, or a few blocks' worth."""
    case = Case.draw(device, [TTShape(p[0] * p[1] * p[2], 27, p, (3, 3, 3), (3, 3))] * 2)
    exact = doubles(case.cores)

    def optimizers_of(cores):
        options = [{} if kind is torch.optim.SGD else {"eps": 0.1} for kind in KINDS]
        return [
            [kind([core], 0.01, **own)] if kind else [] for kind, core, own in zip(KINDS, cores, options, strict=True)
        ]

    in_backward = optimizers_of(case.cores)
    for optimizer in itertools.chain(*in_backward):
        # Each core is compared by itself, so it shares its decay with no other.
        share_decay(optimizer, 1)
    look_up = through_store(case, in_backward)
    plain = [optimizer for own in optimizers_of(exact) for optimizer in own]
    for _ in range(3):
        out = look_up()
        grad = torch.randn_like(out)
        out.backward(grad)
        case.expected(exact, None).backward(grad.double())
        for optimizer in plain:
            optimizer.step()
            optimizer.zero_grad()
    for pair in [*zip(case.cores, exact, strict=True), (case.cores[-1].grad, exact[-1].grad)]:
        assert_close(*pair)
