"""Random numbers that are a function of their keys, so that they need no table and agree on every rank."""

import numpy as np
import torch
from torch import Tensor

SALT_STEP = 0x9E3779B97F4A7C15
# A shift and a multiplier for each step.
MIXING_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def uniform(keys: np.ndarray, salt: int) -> np.ndarray:
    """A number in (0, 1) for each integer key, by SplitMix64's mixing steps."""
    return mix(torch.from_numpy(keys.astype(np.int64)).add_(signed((salt + 1) * SALT_STEP))).numpy()


def mix(bits: Tensor) -> Tensor:
    """`uniform` of salted keys, which it overwrites. An int64 wraps as a uint64 does, but shifts its sign in."""

    def shifted(by: int) -> Tensor:
        return (bits >> by).bitwise_and_(2 ** (64 - by) - 1)

    for shift, multiplier in MIXING_STEPS:
        bits.bitwise_xor_(shifted(shift)).mul_(signed(multiplier))
    return shifted(12).double().add_(0.5).div_(2**52)


def signed(value: int) -> int:
    """The int64 with the low 64 bits of `value`."""
    return (value + 2**63) % 2**64 - 2**63
