"""The in-backward optimizer of sharded cores, as TorchRec's `FusedOptimizer`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn, optim
from torchrec.optim.fused import FusedOptimizer

from flowtt_torchrec.distributed.optimizer_choice import Choice
from flowtt_torchrec.ops.optimizer import CoreOptimizer


class FusedCoreOptimizer(FusedOptimizer):
    """Shares its `state` and `param_groups` with the `torch.optim` instances that `update` steps."""

    def __init__(self, cores: Mapping[str, nn.Parameter], choices: Mapping[str, Choice | None]) -> None:
        chosen = {key: choice for key in cores if (choice := choices[key])}
        distinct: list[Choice] = []
        for choice in chosen.values():
            if choice not in distinct:
                distinct.append(choice)
        optimizers: dict[str, optim.Optimizer] = {}
        groups = []
        for choice in distinct:
            keys = [key for key in chosen if chosen[key] == choice]
            optimizer = choice[0]([cores[key] for key in keys], **choice[1])
            optimizers |= dict.fromkeys(keys, optimizer)
            groups += optimizer.param_groups
        self._core_optimizer = CoreOptimizer(list(cores.values()), [optimizers.get(key) for key in cores])
        self.holders = {cores[key]: optimizer for key, optimizer in optimizers.items()}
        state = {core: optimizer.state[core] for core, optimizer in self.holders.items()}
        super().__init__({key: cores[key] for key in chosen}, state, groups)

    def update(self, flat_gradient: Tensor) -> None:
        self._core_optimizer.step(flat_gradient)

    def step(self, closure: Any = None) -> None:
        """Nothing is left to do: backward has made the update."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Cores that are updated in backward hold no gradient."""

    def set_optimizer_step(self, step: int) -> None:
        for state in self.state.values():
            if "step" in state:
                state["step"].fill_(step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Takes FBGEMM's names, as the dense tables' optimizers do."""
        for group in self.param_groups:
            group.update({name: params_dict[name] for name in group.keys() & params_dict.keys()})
            if "betas" in group:
                first, second = group["betas"]
                group["betas"] = (params_dict.get("beta1", first), params_dict.get("beta2", second))
