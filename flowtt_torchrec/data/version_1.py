"""Version 1 of the reader's rules, where they differ. Stored runs and prepared rows that were made by it keep it.

Besides what stands here, it did not apply `ids.respelled`, and took all of Criteo's categories in text as hexadecimal.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.ids import is_bracketed
from flowtt_torchrec.data.values import as_text

# The logs that it read without a header or `--columns`, and those whose column of clicks the first release ignored.
LOG_LAYOUTS = (
    "user,item",
    "user,item,rating,time",
    "item,user,rating,time",
    "user,item,time,rating",
    "item,user,time,rating",
    "user,item,time",
    "item,user,time",
    "user,item,rating",
    "item,user,rating",
    "item,user",
    "user,items",
    "click=",
)
_NO_CLICK = ("0", "0.0", "false", "no", "-1", "-1.0", "nan")
_ELEMENT = re.compile(r""""([^"]*)"|'([^']*)'|([^,\s]+)""")


def split_list(text: str, separator: str) -> list[str]:
    if not is_bracketed(text):
        return text.split(separator)
    if "," in text and "'" not in text and '"' not in text:
        return text[1:-1].split(",")
    return ["".join(groups) for groups in _ELEMENT.findall(text[1:-1])]


def as_clicks(column: pa.Array) -> np.ndarray:
    """Of a log. Every value but a few was a click."""
    is_none = pc.is_in(pc.ascii_lower(as_text(column)).fill_null("0"), pa.array(_NO_CLICK))
    return pc.invert(is_none).cast(pa.float64()).to_numpy()  # type: ignore[no-any-return]
