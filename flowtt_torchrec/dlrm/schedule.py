"""The learning-rate schedule: a function of the step alone, so that it has no state to save."""

from flowtt_torchrec.dlrm.options import Options


def rate_factor(options: Options, step: int) -> float:
    """What multiplies every rate at `step`, counted from 1: a linear rise, then a quadratic fall to its last value."""
    rise = min(step / options.lr_warmup_steps, 1.0) if options.lr_warmup_steps else 1.0
    if not options.lr_decay_steps:
        return rise
    left = options.lr_decay_start + options.lr_decay_steps - step
    return rise * (min(max(left, 1), options.lr_decay_steps) / options.lr_decay_steps) ** 2
