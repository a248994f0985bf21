"""Times `flowtt prepare` on a text file repeated to 1 and 10 million rows, and measures its peak memory.

    python -m benchmarks.prepare SAMPLE SCRATCH_FOLDER [--gzip] [--dataset table --label ...]

SAMPLE is plain or gzipped: Criteo's without a header, or with further flags for `flowtt prepare`, a table with one.
Times include the command's start.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_log(sample: Path, path: Path, rows: int, has_header: bool) -> None:
    with (gzip.open if sample.suffix == ".gz" else open)(sample, "rb") as file:
        header, lines = file.readline() if has_header else b"", file.readlines()
    whole, rest = divmod(rows, len(lines))
    pack = gzip.compress if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.writelines([pack(header)] + [pack(b"".join(lines))] * whole + [pack(b"".join(lines[:rest]))])
        os.fsync(file.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--gzip", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    arguments, flags = parser.parse_known_args()
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            log = Path(folder, "log.gz" if arguments.gzip else "log.tsv")
            write_log(arguments.sample, log, rows, bool(flags))
            command = [sys.executable, "-m", "flowtt_command", "prepare", "--data", log, "--output", f"{folder}/rows"]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command + flags).pid, 0)
            wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
            if status:
                sys.exit("flowtt prepare failed")
            print(
                f"{rows:,} rows: {wall:.1f} s, {rows / wall:,.0f} rows/s; {cpu:.1f} s of CPU; "
                f"peak memory {usage.ru_maxrss * 1024 / 1e6:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
