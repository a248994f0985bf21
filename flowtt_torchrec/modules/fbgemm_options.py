"""What FBGEMM's options, a sharder's `fused_params`, mean for a TT table. Each is followed or refused by name."""

import dataclasses
import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from torchrec.distributed.types import KeyValueParams

# These act on a dense row's own values or history, or export those, and a TT row has neither.
_REFUSED = (
    "max_norm",
    "global_weight_decay",
    "counter_based_regularization",
    "cowclip_regularization",
    "is_qr_tbe",
)
# Every name that a dense table takes. Most say where its rows are stored and cached, which changes no result.
_KNOWN = {
    *inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters,
    *inspect.signature(SSDTableBatchedEmbeddingBags).parameters,
    *(field.name for field in dataclasses.fields(KeyValueParams)),
    *("lr", "betas", "use_one_tbe_per_table", "res_store_shards", "res_enabled_tables", "embedding_cache_mode"),
}
_ON_BAD_ID = {"FATAL": "raise", "WARNING": "only_warn", "IGNORE": "ignore", "NONE": "ignore"}


def check_options(table: str, options: Mapping[str, Any], also_known: Collection[str] = ()) -> None:
    """Raise a `ValueError` for an option that a TT table cannot follow, or that no table takes."""
    for name in options:
        # TorchRec's own flags start with two underscores.
        if name not in _KNOWN and name not in also_known and not name.startswith("__"):
            raise ValueError(f"table {table!r}: FBGEMM has no option {name!r}")
    refused = [name for name in _REFUSED if options.get(name)]
    extra = options.get("extra_optimizer_config")
    if extra is not None:
        refused += [name for name, value in vars(extra).items() if value]
    streamed = options.get("res_enabled_tables") or table
    if options.get("enable_raw_embedding_streaming") and table in streamed.split(","):
        refused.append("enable_raw_embedding_streaming")
    if refused:
        raise ValueError(
            f"table {table!r}: the FBGEMM option {refused[0]!r} is not available for TT cores. "
            "Give it to the dense tables alone, through apply_optimizer_in_backward."
        )


def gradient_bound(table: str, options: Mapping[str, Any]) -> float | None:
    """The magnitude to which each element of the gradient of the table's output is clamped, or None."""
    if not options.get("gradient_clipping"):
        return None
    bound = float(options.get("max_gradient", 1.0))
    if not bound >= 0:
        raise ValueError(f"table {table!r}: max_gradient must be 0 or more, got {bound}")
    return bound


def bad_id_mode(options: Mapping[str, Any]) -> str | None:
    """The lookup's `on_bad_id` that `bounds_check_mode` asks for. None if no mode is set."""
    mode = options.get("bounds_check_mode")
    # FBGEMM lets this variable override the option.
    override = os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE")
    if override is not None:
        mode = int(override)
    if mode is None:
        return None
    return _ON_BAD_ID[BoundsCheckMode(mode).name.removeprefix("V2_")]
