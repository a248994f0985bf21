"""Each method's settings, chosen under `--validate` on Amazon CDs; docs/accuracy.md says among which."""

from typing import NamedTuple


class Settings(NamedTuple):
    rate: float
    mlp_rate: float = 0.02
    user_rate_factor: float = 0.1
    epochs: int = 3
    # These multiply the tables' starting ranges.
    item_scale: float = 1.0
    user_scale: float = 1.0
    # All users share one row, and the item table gets the bytes that this frees.
    one_user_row: bool = False
    # Hashing and quotient-remainder: how alike neighbouring rows start.
    correlation: float = 0.0
    # Likewise: the run of ids that share a row is a multiple of this long, to line it up with the order's groups.
    run_step: int = 1
    # TT: replaces the `tt_init` of the tables.
    init: str | None = None


# Each table is the ratio smaller, as in `flowtt train`.
PER_TABLE = {
    "dense": Settings(0.025, epochs=6, item_scale=0.3),
    "tt": Settings(0.2),
    "tt-ordered": Settings(0.2, user_rate_factor=0.0),
    "qr": Settings(0.4),
    "qr-ordered": Settings(0.14, user_rate_factor=0.0, item_scale=3.0, correlation=0.95),
    "hashing": Settings(0.4, mlp_rate=0.1),
    "hashing-ordered": Settings(
        0.14, user_rate_factor=0.0, item_scale=6.0, user_scale=0.01, correlation=0.95, run_step=8
    ),
}
# Only the total is. Every ordered method then does best to spend it all on the items.
TOTAL = PER_TABLE | {
    "tt-ordered": Settings(0.2, mlp_rate=0.06, item_scale=3.0, one_user_row=True),
    "qr-ordered": Settings(0.3, user_rate_factor=0.01, one_user_row=True, correlation=0.98, run_step=8),
    "hashing-ordered": Settings(0.4, mlp_rate=0.1, item_scale=6.0, one_user_row=True, correlation=0.95),
}
