"""`flowtt compare`."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from flowtt_torchrec.commands.train import given_flags, hush_torchrec, take_flags
from flowtt_torchrec.dlrm.options import INTERACTIONS, Options, stored_reader_version
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record


@dataclass(frozen=True)
class _Flags:
    output: Annotated[Path, Option(help="Folder for compare.json, compare.png and the runs.")] = Path("runs/compare")
    ratios: Annotated[str, Option(help="How many times smaller the tables get, with commas.")] = "10,30,100"
    seeds: Annotated[int, Option(min=1, help="Runs of each candidate, from --seed on.")] = 3
    recall_at: Annotated[int, Option(min=0, help="Amazon, MovieLens: K of Recall@K; 0 measures none.")] = 20
    tolerance: Annotated[float, Option(min=0, max=1, help="The AUC that you would give up for smaller tables.")] = 0.001
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the comparison in --output.")] = False
    # A comparison always resumes, and tries every kind of table.
    resume: Annotated[bool, Option("--resume", hidden=True)] = False
    embedding: Annotated[str, Option(hidden=True)] = "tt"


def compare(context: Context, ratios: str, seeds: int, hot_share: float | None, tolerance: float, **flags: Any) -> None:
    """Train with dense tables, TT, hashing, narrower tables and no large tables, and recommend a compress(...) call.

    It takes the flags of flowtt train. Run it again to resume, or to add ratios or seeds.
    """
    from flowtt_torchrec.dlrm.compare.run import RESULTS, run

    hush_torchrec()
    given = given_flags(context)
    try:
        numbers = [float(part) for part in ratios.split(",")]
    except ValueError:
        numbers = [0]
    if not all(1 < number < math.inf for number in numbers):
        raise InputError(f"--ratios takes numbers above 1 with commas between them, got {ratios!r}")
    if math.isnan(tolerance + (hot_share or 0)):
        raise InputError("--tolerance and --hot-share must be numbers")
    numbers += [flags["tt_ratio"]] * ("tt_ratio" in given)
    del flags["tt_ratio"], flags["embedding"]
    if flags["dataset"] not in INTERACTIONS and "recall_at" not in given:
        del flags["recall_at"]
    if flags["reader_version"] is None and not flags["overwrite"]:
        flags["reader_version"] = _begun_with(flags["output"] / RESULTS)
    run(Options(**flags), given, numbers, hot_share, seeds, tolerance)


def _begun_with(results: Path) -> int | None:
    """The reader's version in the comparison that has these `results`, if one has begun."""
    from flowtt_torchrec.dlrm.run_folder import FORMAT_VERSION

    # A file that is not a comparison's is refused when the comparison starts.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, InputError, KeyError):
        return stored_reader_version(read_record(results, FORMAT_VERSION)["settings"])
    return None


take_flags(compare, _Flags, Options, without=("hashed_rows", "narrow_dim"))
