"""A made-up file in Avazu's layout, in which only `device_id` and `device_ip` say anything about a click.

`python -m tests.data.avazu FILE ROWS` writes one.
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv

NUMBERS = {"C1": 7, "banner_pos": 7}
NAMES = {"site_id": 400, "site_domain": 400, "site_category": 20, "app_id": 400, "app_domain": 50, "app_category": 20}
LAST = {"device_type": 5, "device_conn_type": 4, "C14": 300, "C15": 8, "C16": 9, "C17": 100, "C18": 4, "C19": 60}
LAST |= {"C20": 100, "C21": 50}
SPARSE = [*NUMBERS, *NAMES, "device_id", "device_ip", "device_model", *LAST]


def write_avazu(path, rows):
    random = np.random.default_rng(0)

    def names(ids):
        return [f"{number * 2654435761 % 2**32:08x}" for number in ids.tolist()]

    devices, addresses = (random.zipf(1.15, rows) % 10**7 for _ in range(2))
    log_odds = sum(1.2 * random.standard_normal(10**7, np.float32)[ids] for ids in (devices, addresses))
    columns = {
        "id": random.integers(2**64, size=rows, dtype=np.uint64),
        "click": (random.logistic(size=rows) < log_odds - log_odds.mean() - 1.5).astype(np.int8),
        "hour": 14102100 + np.arange(rows) * 24 // rows,
        **{name: random.integers(count, size=rows) for name, count in NUMBERS.items()},
        **{name: names(random.integers(count, size=rows)) for name, count in NAMES.items()},
        "device_id": names(devices),
        "device_ip": names(addresses),
        "device_model": names(random.integers(500, size=rows)),
        **{name: random.integers(-1, count - 1, size=rows) for name, count in LAST.items()},
    }
    with pa.output_stream(path) as file:
        file.write(",".join(columns).encode() + b"\n")
        pyarrow.csv.write_csv(
            pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        )
    return path


if __name__ == "__main__":
    write_avazu(sys.argv[1], int(sys.argv[2]))
