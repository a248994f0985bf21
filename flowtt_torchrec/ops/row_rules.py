"""The optimizers of packed hot rows. csrc/hot/step.cuh has the same rules.

A step changes only the rows that have a gradient, as FBGEMM's rules do, and keeps at most one float for each row: the
mean over its columns of what the rule keeps for each element. So there is no momentum. A gradient moves its row at once
as far as the momentum would have over the following steps.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.addends import slots_of
from flowtt_torchrec.ops.member import DecoupledAdagrad

# The values of the kernels' `Rule`. Under NONE, nothing is stepped.
NONE, SGD, ADAGRAD, ADAM, RMSPROP, ADAMAX = range(6)


class Setting(NamedTuple):
    """The options of a parameter group, apart from its learning rate, as the rules use them.

    Attributes:
        gain: what momentum would multiply the whole movement by.
        fading: Adagrad's `lr_decay`, or the share of its state that another rule forgets in a step.
        l2, shrink: the weight decay that is added to the gradient, and the one that multiplies the values.
        start: the state of a new row.
    """

    gain: float
    eps: float
    fading: float
    l2: float
    shrink: float
    start: float
    sign: float

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Setting":
        momentum = options.get("momentum") or 0
        gain = (1 - options.get("dampening", 0)) / (1 - momentum) if 0 < momentum < 1 else 1
        fading = options.get("lr_decay", 0)
        if "betas" in options:
            fading = 1 - float(options["betas"][1])
        elif "alpha" in options:
            fading = 1 - options["alpha"]
        decay = float(options.get("weight_decay", 0))
        l2, shrink = (0, decay) if options.get("decoupled_weight_decay") else (decay, 0)
        start = options.get("initial_accumulator_value", 0)
        return cls(gain, options.get("eps", 0), fading, l2, shrink, start, -1 if options.get("maximize") else 1)


class RowRule(optim.Optimizer):
    """Takes the options of the `torch.optim` class that it stands for. Its parameters are packed hot weights.

    A store steps them from the lookups' gradients. `step` is for a dense `.grad`.
    """

    rule = NONE
    # The entry of a parameter's state that has a float for each row.
    state_name: str | None = None

    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        super().__init__(params, options)

    def create_state(self, parameter: Tensor, options: Mapping[str, Any]) -> None:
        """Add what a first step would. Present state follows the parameter to its device."""
        if self.state_name is None:
            return
        state = self.state[parameter]
        device = parameter.device
        for name, shape, start in (self.state_name, parameter.shape[:1], Setting.of(options).start), ("step", (), 0):
            if state.get(name) is None:
                state[name] = torch.full(shape, start, dtype=torch.float32, device=device)
            elif state[name].shape != shape:
                raise RuntimeError(f"the optimizer state {name!r} of 8-bit hot rows must have the shape {tuple(shape)}")
            elif (state[name].device, state[name].dtype) != (device, torch.float32):
                state[name] = state[name].to(device, torch.float32)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for options in self.param_groups:
            for parameter in options["params"]:
                if parameter.grad is not None:
                    self._step_all_rows(parameter, options)
        return loss

    def step_rows(
        self, parameter: Tensor, options: Mapping[str, Any], rows: packed.Rows, slots: Tensor, gradient: Tensor
    ) -> None:
        """Step the distinct `slots` of `parameter`, which has `rows`. `count_step` must follow the last of them."""
        setting = Setting.of(options)
        lr = options["lr"]
        values = rows.values(slots)
        gradient = gradient.float()
        chosen = (gradient != 0).any(1) & (lr != 0)
        direction = gradient * setting.sign + values * setting.l2
        if self.state_name is not None:
            state = self.state[parameter]
            kept = state[self.state_name]
            before = kept[slots]
            earlier = before.masked_fill(rows.index.scales_of(slots) == 0, setting.start)
            later, divisors = self._adapt(earlier, direction.square().mean(1), state["step"], setting)
            direction /= divisors[:, None]
            chosen &= later.isfinite()
        values = values * (1 - lr * setting.shrink) - direction * (lr * setting.gain)
        chosen &= values.isfinite().all(1)
        if self.state_name is not None:
            kept[slots] = torch.where(chosen, later, before)
        rows.round_into(slots, values, chosen)

    def count_step(self, parameter: Tensor, rows: packed.Rows) -> None:
        rows.index.roundings.add_(1)
        if self.state_name is not None:
            self.state[parameter]["step"].add_(1)

    def _adapt(self, state: Tensor, squares: Tensor, steps: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        """The rows' next state, and what divides their gradients."""
        if self.rule == ADAGRAD:
            state = state + squares
            return state, (state.sqrt() + setting.eps) * (1 + steps * setting.fading)
        if self.rule == ADAMAX:
            state = torch.maximum(state * (1 - setting.fading), squares.sqrt() + setting.eps)
            return state, state
        state = state + (squares - state) * setting.fading
        correction: Any = 1
        if self.rule == ADAM:
            correction = -torch.expm1((steps + 1) * torch.full_like(steps, -setting.fading).log1p())
        return state, (state / correction).sqrt() + setting.eps

    def _step_all_rows(self, parameter: Tensor, options: Mapping[str, Any]) -> None:
        slots = slots_of(parameter)
        assert slots is not None and slots.codes is not None and parameter.grad is not None
        rows = packed.Rows.of(slots.codes, slots.index)
        self.create_state(parameter, options)
        for piece in rows.pieces():
            gradient = parameter.grad[piece] * rows.index.is_held(piece)[:, None]
            own = torch.arange(piece.start, piece.stop, device=gradient.device)
            if gradient.is_cpu:
                used = gradient.any(1)
                own, gradient = own[used], gradient[used]
            self.step_rows(parameter, options, rows, own, gradient)
        self.count_step(parameter, rows)


# Checkpoints hold the names of these classes.


class RowSGD(RowRule):
    rule = SGD


class RowAdagrad(RowRule):
    rule = ADAGRAD
    state_name = "sum"


class RowAdam(RowRule):
    rule = ADAM
    state_name = "exp_avg_sq"


class RowRMSprop(RowRule):
    rule = RMSPROP
    state_name = "square_avg"


class RowAdamax(RowRule):
    rule = ADAMAX
    state_name = "exp_inf"


# What stands for each class. A subclass may have another `step`, so only these very classes count.
ROW_RULES: dict[type, type[RowRule]] = {
    optim.SGD: RowSGD,
    optim.Adagrad: RowAdagrad,
    DecoupledAdagrad: RowAdagrad,
    optim.Adam: RowAdam,
    optim.AdamW: RowAdam,
    optim.NAdam: RowAdam,
    optim.RAdam: RowAdam,
    optim.SparseAdam: RowAdam,
    optim.RMSprop: RowRMSprop,
    optim.Adamax: RowAdamax,
}
