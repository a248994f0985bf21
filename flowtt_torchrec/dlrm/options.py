"""The flags of `flowtt train`. Those that `dlrm_main.py` of facebookresearch/dlrm also has keep its names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from flowtt_torchrec.errors import InputError, refuse_urls
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE

# The readers are imported where they are used, since `--help` would wait for them.
if TYPE_CHECKING:
    from flowtt_torchrec.data.table import Schema
    from flowtt_torchrec.data.tabular import Reading

Dataset = Enum(
    "Dataset", {"criteo": "criteo", "table": "table", "amazon": "amazon", "movielens": "movielens"}, type=str
)
Embedding = Enum("Embedding", {"tt": "tt", "dense": "dense", "none": "none"}, type=str)
Interaction = Enum("Interaction", {"original": "original", "dcn": "dcn", "projection": "projection"}, type=str)
Distribution = Enum("Distribution", {"uniform": "uniform", "pareto": "pareto", "stored": "stored"}, type=str)

DEFAULT_GLOBAL_BATCH_SIZE = 256
AUTO = "auto"
# Where `--dataset amazon` and `movielens` differ. These were chosen on each user's second-to-last item of Amazon CDs.
INTERACTION_DEFAULTS: dict[str, Any] = {
    "embedding_dim": 32,
    "over_arch_layer_sizes": "32,1",
    "min_rows": 5000,
    "epochs": 3,
    "table_learning_rate": 0.05,
    "tt_learning_rate": 0.1,
}
INTERACTION_BATCH_SIZE = 4096
TABLE_ONLY = ("label", "dense", "sparse", "list_separator")
_EXCLUSIVE = ("resume", "overwrite"), ("batch_size", "global_batch_size"), ("hashed_rows", "narrow_dim")
CLICKS, INTERACTIONS = (Dataset.criteo, Dataset.table), (Dataset.amazon, Dataset.movielens)
# The flags that apply to some kinds of data only.
_KINDS = {
    ("multi_hot_sizes", "multi_hot_distribution_type"): (Dataset.criteo,),
    TABLE_ONLY: (Dataset.table,),
    ("test_fraction", "validation_fraction", "num_embeddings", "num_embeddings_per_feature"): CLICKS,
    ("history", "order", "validate", "user_rate_factor", "recall_at"): INTERACTIONS,
}


def _choose_defaults(context: Context, dataset: Dataset) -> str:
    if dataset in INTERACTIONS:
        context.default_map = INTERACTION_DEFAULTS
    # Some Typer releases convert a callback's result again, and turn a member into None.
    return str(Dataset(dataset).value)


_DATASET = Option(
    help="The kind of --data. amazon and movielens have their own defaults; see docs/training.md.",
    is_eager=True,
    callback=_choose_defaults,
)


@dataclass(frozen=True)
class Options:
    output: Annotated[Path, Option(help="Folder for metrics.json and checkpoints.")] = Path("runs/dlrm")
    resume: Annotated[bool, Option("--resume", help="Continue from the checkpoint in --output, if any.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the checkpoint in --output.")] = False
    checkpoint_every: Annotated[int, Option(min=0, help="Steps between saves; the last step too. 0: never.")] = 5000
    background_saves: Annotated[bool, Option("--background-saves", help="Train on while a copy is saved.")] = False
    seed: Annotated[int, Option(min=0, max=2**32, help="Seeds the weights and the shuffling.")] = 0

    dataset: Annotated[Dataset, _DATASET] = Dataset.criteo
    data: Annotated[Path | None, Option(help="Text or Parquet file, or a folder. Default: synthetic.")] = None
    columns: Annotated[str | None, Option(help="The columns in order, or some by header, as in user=uid.")] = None
    reader_version: Annotated[int | None, Option(min=1, max=2, help="Of the rules for ids. Default: the latest.")] = (
        None
    )
    cache: Annotated[Path | None, Option(help="For the converted rows. Default: OUTPUT/prepared.")] = None
    test_fraction: Annotated[float, Option(min=0, max=1, help="Share of rows, at the end, to test on.")] = 0.1
    validation_fraction: Annotated[float | None, Option(min=0, max=1, help="Share of rows to validate on.")] = None
    shuffle_training_set: Annotated[bool, Option("--shuffle-training-set", help="A new order each epoch.")] = False
    multi_hot_sizes: Annotated[str | None, Option(help="Ids per bag, for each of the 26 features.")] = None
    multi_hot_distribution_type: Annotated[Distribution, Option(help="How added ids are drawn.")] = Distribution.uniform

    label: Annotated[str | None, Option(help="Table: the column of 0 and 1 to predict.")] = None
    dense: Annotated[str | None, Option(help="Table: the columns of numbers, with commas.")] = None
    sparse: Annotated[str | None, Option(help="Table: the columns of ids or lists of ids, with commas.")] = None
    list_separator: Annotated[str, Option(help="Table: between the ids of a list; '' if there are none.")] = "|"

    history: Annotated[int, Option(min=1, max=2**20, help="Amazon, MovieLens: most items in a history.")] = 20
    order: Annotated[bool, Option(help="Amazon, MovieLens: give related ids the same prefix.")] = True
    validate: Annotated[bool, Option("--validate", help="Amazon, MovieLens: score second-to-last items.")] = False
    user_rate_factor: Annotated[float, Option(min=0, help="Amazon, MovieLens: scales the user table's rate.")] = 0.1
    recall_at: Annotated[int, Option(min=0, help="Amazon, MovieLens: K of Recall@K; 0 measures none.")] = 0

    embedding: Annotated[Embedding, Option(help="How large tables are stored, if at all.")] = Embedding.tt
    tt_ranks: Annotated[str, Option(help="One rank or two with a comma, for plain cores in place of a ratio.")] = AUTO
    tt_ratio: Annotated[float | None, Option(min=1, help="How many times smaller. Default: as compress does.")] = None
    hot_share: Annotated[float | None, Option(min=0, max=0.99, help="Share of the bytes for hot rows.")] = None
    hashed_rows: Annotated[int | None, Option(min=1, help="Dense: large tables hash ids into so many rows.")] = None
    narrow_dim: Annotated[int | None, Option(min=1, help="Dense: large tables have only so many columns.")] = None
    min_rows: Annotated[int, Option(min=1, help="Tables with fewer rows stay dense.")] = 50_000
    embedding_dim: Annotated[int, Option(min=1, help="Columns of each table.")] = 16
    num_embeddings: Annotated[int | None, Option(min=1, help="Rows of every table. Default: by the data.")] = None
    num_embeddings_per_feature: Annotated[str | None, Option(help="Rows of each table, with commas.")] = None
    dense_arch_layer_sizes: Annotated[str | None, Option(help="Bottom MLP. Default: 64,EMBEDDING_DIM.")] = None
    over_arch_layer_sizes: Annotated[str, Option(help="Top MLP.")] = "256,128,1"
    interaction_type: Annotated[Interaction, Option(help="Dot products, DCN-v2 or projections.")] = Interaction.original
    dcn_num_layers: Annotated[int, Option(min=1, help="Cross layers of DCN-v2.")] = 3
    dcn_low_rank_dim: Annotated[int, Option(min=1, help="Rank of each cross layer.")] = 512
    interaction_branch1_layer_sizes: Annotated[str, Option(help="First projection MLP.")] = "2048,2048"
    interaction_branch2_layer_sizes: Annotated[str, Option(help="Second projection MLP.")] = "2048,2048"

    epochs: Annotated[int, Option(min=1, help="Passes over the training rows.")] = 1
    global_batch_size: Annotated[int | None, Option(min=1, help="Rows a step, on all ranks. Default: 256.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="Rows a step, on each rank.")] = None
    test_batch_size: Annotated[int | None, Option(min=1, help="Rows a batch, on each rank, in tests.")] = None
    drop_last_training_batch: Annotated[bool, Option("--drop-last-training-batch", help="Skip it if short.")] = False
    limit_train_batches: Annotated[int | None, Option(min=1, help="Most steps in an epoch.")] = None
    limit_val_batches: Annotated[int | None, Option(min=1, help="Most batches in a validation.")] = None
    limit_test_batches: Annotated[int | None, Option(min=1, help="Most batches in the test.")] = None
    validation_freq_within_epoch: Annotated[int | None, Option(min=1, help="Steps between validations.")] = None

    adagrad: Annotated[bool, Option("--adagrad/--sgd", help="The optimizer of all parameters.")] = True
    learning_rate: Annotated[float, Option(min=0, help="The rate of the MLPs and dense tables.")] = 0.02
    table_learning_rate: Annotated[float | None, Option(min=0, help="The dense tables' rate, if it differs.")] = None
    tt_learning_rate: Annotated[float | None, Option(min=0, help="The cores' rate, if it differs.")] = None
    eps: Annotated[float, Option(min=0, help="Adagrad's epsilon.")] = 1e-8
    lr_warmup_steps: Annotated[int, Option(min=0, help="Steps over which the rates rise from 0.")] = 30
    lr_decay_start: Annotated[int, Option(min=0, help="The step at which the rates start to fall.")] = 0
    lr_decay_steps: Annotated[int, Option(min=0, help="Steps over which they fall; 0: they do not.")] = 0
    allow_tf32: Annotated[bool, Option("--allow-tf32", help="TF32 matrix products on the GPU.")] = False
    print_lr: Annotated[bool, Option("--print-lr", help="Print each step's learning rate.")] = False
    print_sharding_plan: Annotated[bool, Option("--print-sharding-plan", help="Print the whole plan.")] = False

    # dlrm_main.py needs to be asked for these. Here the first two always hold, and the third changes no gradient.
    pin_memory: Annotated[bool, Option("--pin-memory", hidden=True)] = False
    mmap_mode: Annotated[bool, Option("--mmap-mode", hidden=True)] = False
    shuffle_batches: Annotated[bool, Option("--shuffle-batches", hidden=True)] = False

    def __post_init__(self) -> None:
        refuse_urls(vars(self))
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"give {flag(first)} or {flag(second)}, not both")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{flag(name)} must be a finite number, got {value}")
        for names, kinds in _KINDS.items():
            for name in names if self.dataset not in kinds else ():
                if getattr(self, name) != getattr(Options, name):
                    own, others = Dataset(self.dataset).value, " and ".join(kind.value for kind in kinds)
                    raise InputError(f"{flag(name)} does not apply to --dataset {own}, only to {others}")
        if self.tt_ranks != AUTO and self.tt_ratio is not None:
            raise InputError("give --tt-ranks or --tt-ratio, not both")
        if self.tt_ranks != AUTO and self.hot_share:
            raise InputError("--hot-share is a share of the bytes that --tt-ratio allows, so leave --tt-ranks out")
        if (self.hashed_rows or self.narrow_dim) and self.embedding != Embedding.dense:
            raise InputError("--hashed-rows and --narrow-dim shrink dense tables, so they need --embedding dense")
        if self.narrow_dim and self.narrow_dim > self.embedding_dim:
            raise InputError(f"--narrow-dim {self.narrow_dim} is above --embedding-dim {self.embedding_dim}")
        if self.has_interactions and self.validation_freq_within_epoch and not self.validate:
            raise InputError(
                f"--validation-freq-within-epoch needs --validate with --dataset {Dataset(self.dataset).value}"
            )
        if self.adagrad and self.eps == 0:
            raise InputError("--eps must be above 0")
        if self.validation_fraction == 0 and self.validation_freq_within_epoch:
            raise InputError("--validation-freq-within-epoch needs a --validation-fraction above 0")

    def sizes(self, name: str, counts: tuple[int, ...] = ()) -> tuple[int, ...]:
        """The numbers of the comma-separated option `name`; `counts` says how many it may have."""
        text = getattr(self, name)
        parts = [part.strip() for part in text.split(",")]
        if not all(part.isdecimal() and 0 < int(part) < 2**63 for part in parts):
            raise InputError(f"{flag(name)} takes positive integers with commas between them, got {text!r}")
        if counts and len(parts) not in counts:
            raise InputError(f"{flag(name)} takes {' or '.join(map(str, counts))} numbers, got {len(parts)}")
        return tuple(map(int, parts))

    @property
    def group_size(self) -> int | None:
        """That of `compress`."""
        return ORDERED_GROUP_SIZE if self.has_interactions and self.order else None

    @property
    def has_interactions(self) -> bool:
        return self.dataset in INTERACTIONS

    @property
    def reading(self) -> "Reading":
        from flowtt_torchrec.data.tabular import READER_VERSION, Reading

        return Reading(self.columns, self.reader_version or READER_VERSION)

    @property
    def schema(self) -> "Schema":
        from flowtt_torchrec.data.table import Schema

        if not self.label or not self.sparse:
            raise InputError("--dataset table needs --label and --sparse, which name columns of --data")
        dense, sparse = (tuple(map(str.strip, text.split(","))) if text else () for text in (self.dense, self.sparse))
        for name, columns in ("dense", dense), ("sparse", sparse):
            if "" in columns or len(set(columns)) < len(columns):
                raise InputError(
                    f"{flag(name)} takes different names with commas between them, got {getattr(self, name)!r}"
                )
        return Schema(self.label.strip(), dense, sparse, self.list_separator)

    @property
    def table_rows(self) -> tuple[int, ...]:
        """Of the tables of clicks, as `stored_rows` leaves them."""
        from flowtt_torchrec.data.criteo import KAGGLE_TABLE_ROWS

        count = len(self.schema.sparse if self.dataset == Dataset.table else KAGGLE_TABLE_ROWS)
        rows: tuple[int, ...] = (self.num_embeddings,) * count if self.num_embeddings else KAGGLE_TABLE_ROWS
        if self.num_embeddings_per_feature is not None:
            rows = self.sizes("num_embeddings_per_feature", (count,))
        return tuple(map(self.stored_rows, rows))

    def stored_rows(self, rows: int) -> int:
        """The ids of a large table share `--hashed-rows` rows, or with `--embedding none` a single one."""
        if rows < self.min_rows:
            return rows
        if self.embedding == Embedding.none:
            return 1
        return min(rows, self.hashed_rows or rows)

    def stored_dim(self, rows: int) -> int:
        """A large table holds `--narrow-dim` columns, rounded up to FBGEMM's fours."""
        if self.narrow_dim is None or rows < self.min_rows:
            return self.embedding_dim
        return 4 * math.ceil(self.narrow_dim / 4)

    @property
    def bag_sizes(self) -> tuple[int, ...]:
        """Of Criteo's features."""
        count = len(self.table_rows)
        return (1,) * count if self.multi_hot_sizes is None else self.sizes("multi_hot_sizes", (count,))

    @property
    def validation_share(self) -> float:
        if self.validation_fraction is not None:
            return self.validation_fraction
        return self.test_fraction if self.validation_freq_within_epoch else 0.0

    def rows_per_step(self, world_size: int) -> int:
        default = INTERACTION_BATCH_SIZE if self.has_interactions else DEFAULT_GLOBAL_BATCH_SIZE
        return self.batch_size * world_size if self.batch_size else self.global_batch_size or default

    def table_rate(self, name: str, compressed: bool) -> float:
        own = self.tt_learning_rate if compressed else self.table_learning_rate
        rate = self.learning_rate if own is None else own
        return rate * self.user_rate_factor if name == "user" and self.has_interactions else rate


def stored_reader_version(settings: Mapping[str, Any]) -> int:
    """That of the run or the comparison that saved `settings`. The first version was not recorded."""
    return int(settings.get("reader_version") or 1)


def idle_flags(settings: Mapping[str, Any]) -> set[str]:
    """The flags that have no effect on a run with these `settings`."""
    idle: set[str] = set()
    for names, kinds in _KINDS.items():
        if settings.get("dataset") not in kinds:
            idle.update(names)
    if settings.get("tt_ranks", AUTO) != AUTO:
        idle.update(("tt_ratio", "hot_share"))
    if settings.get("embedding", Embedding.tt) != Embedding.tt:
        idle.update(("tt_ranks", "tt_ratio", "hot_share"))
    is_shrunk = settings.get("hashed_rows") or settings.get("narrow_dim")
    if settings.get("embedding") == Embedding.dense and not is_shrunk:
        idle.add("min_rows")
    return idle


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
