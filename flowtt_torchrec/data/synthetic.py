"""Made-up clicks in Criteo's schema, with a signal that a model can learn."""

import numpy as np

from flowtt_torchrec.data.criteo import DENSE_NAMES, KAGGLE_TABLE_ROWS, ROW
from flowtt_torchrec.data.hashing import uniform

ZIPF_EXPONENT = 1.3


def synthetic_clicks(count: int = 50_000) -> np.ndarray:
    """The same rows on every call. Each count and each category adds its own effect to a click's log-odds."""
    random = np.random.default_rng(0)
    rows = np.empty(count, ROW)
    levels = random.normal(size=(count, len(DENSE_NAMES)))
    rows["dense"] = np.floor(np.exp(levels + 2))
    log_odds = levels @ random.normal(scale=0.15, size=len(DENSE_NAMES))
    for column, size in enumerate(KAGGLE_TABLE_ROWS):
        categories = uniform(random.zipf(ZIPF_EXPONENT, count) % size, salt=column) * 2**32
        rows["sparse"][:, column] = categories
        log_odds += 1.5 * uniform(categories, salt=column)
    rows["label"] = random.logistic(size=count) < log_odds - log_odds.mean() - 1.5
    return rows
