"""Random numbers that are a function of their keys, so that they need no table and agree on every rank."""

import numpy as np

SALT_STEP = 0x9E3779B97F4A7C15
# A shift and a multiplier for each step.
MIXING_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def uniform(keys: np.ndarray, salt: int) -> np.ndarray:
    """A number in (0, 1) for each integer key, by SplitMix64's mixing steps."""
    bits = keys.astype(np.uint64) + np.uint64((salt + 1) * SALT_STEP % 2**64)
    for shift, multiplier in MIXING_STEPS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return ((bits >> np.uint64(12)) + 0.5) / 2**52
