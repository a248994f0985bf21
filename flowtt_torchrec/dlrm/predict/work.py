"""What passes from a reader to the model and on to the output."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from torchrec.streamable import Pipelineable


class ScoringBatch(NamedTuple):
    # Consecutive output rows, but for their probability.
    columns: dict[str, pa.Array]
    # Its `to(device)` is a `ClickBatch` of the scored rows; None if there are none.
    batch: Pipelineable | None
    # Which of the rows are scored.
    scored: np.ndarray
