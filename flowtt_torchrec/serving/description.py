"""The text in which a saved frozen model describes each table, for example:

    num_embeddings=9000, embedding_dim=16, tt_p_shapes=(90, 100), tt_q_shapes=(4, 4), tt_ranks=(3,) and hot_rows=48
    (format version 1), feature_names=['item'] and SUM pooling

Saved folders hold it, so its wording is part of their format.
"""

import re
from typing import Any, NamedTuple

from torchrec.modules.embedding_modules import EmbeddingBagCollection

from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.collection import configs_of, tables_of
from flowtt_torchrec.modules.table import Definition, TTTable
from flowtt_torchrec.tt.shape import TTShape

_DESCRIPTION = re.compile(
    r"num_embeddings=(?P<rows>\d+), embedding_dim=(?P<dim>\d+)"
    r"(, tt_p_shapes=\((?P<p>[\d, ]+)\), tt_q_shapes=\((?P<q>[\d, ]+)\), tt_ranks=\((?P<ranks>[\d, ]+)\))?"
    r"( and a tt_order \(format version (?P<order_version>\d+)\))?"
    r"( and hot_rows=(?P<hot_rows>\d+) \(format version (?P<hot_version>\d+)\))?"
    r"( and hot_bits=8, hot_width=(?P<hot_width>\d+))?"
    r"( and tt_hash_ids \(format version (?P<hash_version>\d+)\))?"
    r", feature_names=.* and (?P<pooling>[\w ]+) pooling"
)


class Described(NamedTuple):
    rows: int
    dim: int
    is_pooled: bool
    # None for a dense table.
    definition: Definition | None


def describe(source: Any) -> dict[str, str]:
    """For each table of a collection, all that its stored weights depend on for their meaning."""
    described = {}
    for config in configs_of(source):
        table = tables_of(source)[config.name]
        if isinstance(table, TTTable):
            shape = str(Definition.decode(config.name, table.definition))
        else:
            shape = f"num_embeddings={config.num_embeddings}, embedding_dim={config.embedding_dim}"
        if not isinstance(source, EmbeddingBagCollection):
            pooling = "no"
        elif source.is_weighted():
            pooling = f"weighted {config.pooling.name}"
        else:
            pooling = config.pooling.name
        described[config.name] = f"{shape}, feature_names={list(config.feature_names)} and {pooling} pooling"
    return described


def read_description(text: str) -> Described:
    """The inverse of `describe`, for one table."""
    match = _DESCRIPTION.fullmatch(text)
    if match is None:
        raise InputError(f"a frozen table was saved with {text}, which this release cannot build")
    rows = int(match["rows"])
    dim = int(match["dim"])
    definition = None
    if match["p"] is not None:
        shape = TTShape(rows, dim, _numbers(match["p"]), _numbers(match["q"]), _numbers(match["ranks"]))
        optional = ("order_version", "hash_version", "hot_version", "hot_rows", "hot_width")
        definition = Definition(shape, **{name: int(match[name] or 0) for name in optional})
    return Described(rows, dim, match["pooling"] != "no", definition)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text))
