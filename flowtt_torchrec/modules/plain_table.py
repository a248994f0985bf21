"""A TT table that is called by itself, and gives all its rows: the base of both plain embeddings."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torchrec.modules.embedding_configs import PoolingType

from flowtt_torchrec import internals
from flowtt_torchrec.modules import whole
from flowtt_torchrec.modules.bags import (
    in_output_type,
    single_bag,
)
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.host import LookupHost, leave_out_of_tracing, lookup_for
from flowtt_torchrec.modules.mismatch import explain_dense_or_tt, take_optimizer_entries
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.modules.weight import Weight, is_weight_of, read_only
from flowtt_torchrec.ops.batch import ON_BAD_ID, Batch
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.layout import MAX_PADDING, Feature
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.tt.init import init_cores
from flowtt_torchrec.tt.rebuild import relative_error
from flowtt_torchrec.tt.svd import tt_svd

torch.fx.wrap("in_output_type")
torch.fx.wrap("single_bag")

_Table = TypeVar("_Table", bound="PlainTable")
POOLINGS = {"sum": PoolingType.SUM, "mean": PoolingType.MEAN}
_ONE_KEY = (0,)
_OUTSIDE_GRAPH = "hot rows and gradient_clipping work outside the graph; pass fullgraph=False"


def refusal(option: str, value: Any) -> str | None:
    """Why TT cores cannot follow this value of a stock embedding's option; None if they can."""
    if option == "mode" and value not in POOLINGS:
        return f"mode={value!r} is not available for TT cores, which pool by 'sum' or 'mean'"
    if option == "max_norm" and value is not None:
        return "max_norm rescales single rows, which TT cores cannot do"
    if option == "scale_grad_by_freq" and value:
        return "scale_grad_by_freq is not available for TT cores"
    return None


class Cores(nn.ParameterList):
    """TorchRec and FSDP fill what leaves the meta device by calling `reset_parameters` of the module that holds it."""

    if TYPE_CHECKING:  # TorchScript would compile the class.
        config: TTConfig

    def reset_parameters(self) -> None:
        self.fill(self.config.init_cores)

    @torch.no_grad()
    def fill(self, write: Callable[[list[Tensor]], object]) -> None:
        """Take what `write` puts into whole fp32 cores. Under FSDP, each rank takes its part of the first rank's."""
        if self[0].is_meta:
            return
        values = [torch.empty(core.shape, dtype=torch.float32, device=core.device) for core in self]
        write(values)
        for core, own in zip(self, values, strict=True):
            if isinstance(core, DTensor):
                own = distribute_tensor(own, core.device_mesh, core.placements)
            core.copy_(own)


class PlainTable(TTTable, LookupHost):
    """What both kinds of plain embedding add to the stock class.

    Attributes:
        padding_row: the row of `padding_idx`, which is kept beside the cores and does not train.
        output_dtype: that of the stock weight. The cores are fp32, unless the whole module is converted.
    """

    # TorchScript would compile the methods anew for each value of the stock constants.
    __constants__: list[str] = []  # noqa: RUF012
    if TYPE_CHECKING:
        cores: Cores
        padding_idx: int | None
        padding_row: Tensor

    @classmethod
    def of(cls: type[_Table], config: TTConfig, device: Any, **options: Any) -> _Table:
        """A table with uninitialized cores. `options` are those of `build`."""
        table = cls.__new__(cls)
        table.build(config, device, **options)
        return table

    def build(
        self,
        config: TTConfig,
        device: Any,
        dtype: torch.dtype | None = None,
        padding_idx: int | None = None,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        **attributes: Any,
    ) -> None:
        """`attributes` are the other ones of the stock class."""
        if on_bad_id not in ON_BAD_ID:
            raise ValueError(f"on_bad_id must be one of {ON_BAD_ID}, got {on_bad_id!r}")
        TTTable.__init__(
            self, config.tt_shape, device, config.stored_order, config.tt_hash_ids, config.hot_rows, config.packed_width
        )
        self.cores = Cores(self.cores)
        self._collection: Callable[[], Any] | None = None
        self.output_dtype = dtype or torch.get_default_dtype()
        self.on_bad_id, self.workspace_bytes = on_bad_id, workspace_bytes
        defaults = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
        for name, value in (defaults | attributes).items():
            setattr(self, name, value)
        self.padding_idx = padding_idx
        self.follow(config)
        self.register_load_state_dict_post_hook(explain_dense_or_tt)

    def start(self, weight: Tensor | None) -> None:
        """Give a table that its constructor has built the first values."""
        if weight is None:
            self.reset_parameters()
            return
        cores = tt_svd(weight, self.shape, self.order)
        self.set_cores(cores)
        if self.padding_idx is not None:
            self.padding_row.copy_(weight.detach()[self.padding_idx])
        error = relative_error(cores, self.shape, weight, self.order)
        warnings.warn(f"table {self.name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=3)

    def take_over(self: _Table, table: TTTable) -> _Table:
        """Hold the tensors of `table`, which has the same definition."""
        self.cores, self.order = Cores(table.cores), table.order
        if table.hot_rows:
            self.hot = table.hot
        self.training = table.training
        return self

    def join(self, collection: Any, config: TTConfig) -> None:
        """Become the table of `config` in `collection`, which then sees to its in-backward optimizers."""
        self.on_bad_id, self.workspace_bytes = collection.on_bad_id, collection.workspace_bytes
        self.follow(config)
        self._collection = weakref.ref(collection)
        leave_out_of_tracing(self)

    def follow(self, config: TTConfig) -> None:
        """Set what follows from `config` and the options."""
        self.config = self.cores.config = config
        self.name, self.num_embeddings, self.embedding_dim = config.name, config.num_embeddings, config.embedding_dim
        # With padding, a mean does not count every id, so the lookup only sums.
        is_mean = vars(self).get("mode") == "mean" and self.padding_idx is None
        sequences = isinstance(self, nn.Embedding)
        # A bag gives its padding the weight 0 instead.
        padding = self.padding_idx if sequences and (self.padding_idx or 0) <= MAX_PADDING else None
        feature = Feature(0, 0, is_mean, hashed=config.tt_hash_ids, padding=padding)
        self.prepare_lookup([config], [feature], sequences, self._options())
        # The padding row as it was last checked, its version then, and whether it was zeros.
        self._checked_padding: tuple[Any, int, bool] = None, 0, False
        self._holder: list[nn.ModuleDict] = []
        # It gives each id's own row, also where the table pools.
        self._rows_lookup = self.lookup
        if not self.lookup.layout.sequences:
            self._rows_lookup = lookup_for([config], [Feature(0, 0, hashed=config.tt_hash_ids)], True, self._options())
        self._rows_spec = self._rows_lookup.spec

    def _options(self) -> dict[str, Any]:
        return {"on_bad_id": self.on_bad_id, "workspace_bytes": self.workspace_bytes}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_collection": None,
            "_holder": [],
            "_rows_lookup": None,
            "_checked_padding": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.follow(self.config)

    def __getattr__(self, name: str) -> Any:
        """`weight` is no property, since TorchScript and other tools read all of those."""
        if name == "weight":
            return self._weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        reason = refusal(name, value)
        if reason is not None:
            raise ValueError(reason)
        if name == "weight":
            # `table.weight *= 2` assigns the weight that has just passed its change on.
            if not is_weight_of(self, value):
                raise ValueError(
                    f"table {self.name!r} is TT cores, so it cannot take or share a weight. "
                    "To approximate given rows, use from_pretrained or compress"
                )
            return
        if name == "padding_idx":
            value = self._keep_padding_row(value)
        super().__setattr__(name, value)
        if name in ("mode", "padding_idx") and "config" in vars(self):
            self.follow(self.config)

    def _keep_padding_row(self, index: int | None) -> int | None:
        """Returns `index`, counted from the first row."""
        rows, old = self.shape.rows, vars(self).get("padding_idx")
        if index is not None and not -rows <= index < rows:
            raise ValueError(f"padding_idx must be within num_embeddings={rows}, got {index}")
        index = None if index is None else int(index % rows)
        if old is not None and index != old:
            raise ValueError(f"padding_idx must stay {old}, since the cores do not hold that row")
        if index is not None and old is None:
            row = self.cores[0].new_zeros(self.shape.dim, dtype=self.output_dtype)
            if "config" in vars(self) and not row.is_meta:
                row.copy_(self.row_reader()(torch.tensor([index], device=row.device))[0])
            self.register_buffer("padding_row", row)
        return index

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """Only a sharded table loads optimizer state with its weights."""
        take_optimizer_entries(state, prefix)
        super().load_state(state, prefix, missing)

    def follow_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.output_dtype = convert(torch.empty(0, dtype=self.output_dtype, device="cpu")).dtype

    def extra_repr(self) -> str:
        options = {name: vars(self).get(name) for name in ("mode", "padding_idx")}
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return ", ".join([super().extra_repr(), *shown])

    # The lookup.

    def held_tables(self) -> nn.ModuleDict:
        """It is no child, and is made late because it refers back to the table."""
        if not self._holder or self._holder[0][self.name] is not self:
            self._holder = [internals.module_dict(self.name, self)]
        return self._holder[0]

    def is_in_training(self, name: str) -> bool:
        return self.training

    def collection(self) -> LookupHost | None:
        """The TT collection that holds it."""
        collection = None if self._collection is None else self._collection()
        # A server may have given the collection a stock class.
        return collection if isinstance(collection, LookupHost) else None

    def leaves_steps_to_another(self) -> bool:
        collection = self.collection()
        if collection is not None:
            collection.find_store()
        return collection is not None

    def as_operands(self, tables: Tables) -> Tables:
        """The kernels train only fp32 cores, and FSDP's mixed precision hands over 16-bit ones."""
        if tables.cores[0].element_size() >= 4:
            return tables
        return tables.with_parameters([parameter.float() for parameter in tables.parameters])

    def look_up_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """The lookup of a batch with one key."""
        if not torch.jit.is_scripting():
            if self.trains_outside_graph():
                return self._look_up_outside_graph(ids, offsets, weights)  # type: ignore[no-any-return]
            core = self.cores[0]
            if not self.needs_graph(core):
                return self._typed(self.look_up(Batch(ids, offsets, weights, offsets.numel() - 1, _ONE_KEY)), core)
        lists: list[list[Tensor]] = [[], [], [], []]
        self.list_tensors(lists)
        parameters, indexes, spec = self.operator_arguments(lists)
        return self._typed(_call_operator(parameters, ids, offsets, weights, indexes, spec), parameters[0])

    @torch.compiler.disable(reason=_OUTSIDE_GRAPH)
    def _look_up_outside_graph(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        return self.look_up_bags(ids, offsets, weights)

    def _typed(self, rows: Tensor, core: Tensor) -> Tensor:
        return in_output_type(rows, core, self.output_dtype)

    def lookup_gives_padding_row(self, rows: Tensor) -> bool:
        """Whether `rows` from the kernels need no further pass: those give padding zeros, and ignore its gradient."""
        if self.lookup.layout.features[0].padding is None or self.needs_graph(rows) or not runtime.gpu_of(rows.device):
            return False
        # An in-backward update checks all of the gradient for being finite, also that of the padding.
        if rows.requires_grad and internals.tagged_arguments(self.cores[0]):
            return False
        # Checking the row waits for the device. DDP writes to it in every call, and a captured graph would not check.
        if internals.running_ddp() or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        row = self.padding_row
        checked, version, is_zero = self._checked_padding
        if checked is not row or version != internals.version_of(row) or row.is_inference():
            is_zero = not row.is_inference() and not row.any()
            self._checked_padding = row, internals.version_of(row), is_zero
        return is_zero

    def with_padding_row(self, ids: Tensor, rows: Tensor) -> Tensor:
        padding = self.padding_idx
        if hasattr(self, "padding_row") and padding is not None:
            return torch.where((ids == padding)[:, None], self.padding_row.to(rows.dtype), rows)
        return rows

    # The whole table.

    def reset_parameters(self, *, mean: float = 0.0, std: float | None = None) -> None:
        """Draw the table anew, as the stock one starts: standard normal, and zeros at `padding_idx`.

        Args:
            mean, std: draw rows with these instead. This takes no memory, whatever the table's size.
        """
        if std is None and not mean:
            self.cores.reset_parameters()
            self._empty_hot_rows()
        else:
            self.draw(mean, 1.0 if std is None else std)
        if self.padding_idx is not None:
            self.padding_row.zero_()

    def draw(self, mean: float, std: float) -> None:
        """The deviation is the caller's choice, so it is never capped."""
        init = self.config.tt_init.removeprefix("capped_")
        self.cores.fill(functools.partial(init_cores, shape=self.shape, std=std, mean=mean, init=init))
        self._empty_hot_rows()

    def set_cores(self, cores: Sequence[Tensor]) -> None:
        self.cores.fill(lambda values: internals.copy_all(values, cores))
        self._empty_hot_rows()

    def _empty_hot_rows(self) -> None:
        if self.hot_rows:
            self.hot.reset_parameters()

    def rebuild(self) -> Tensor:
        rows = super().rebuild()
        if self.padding_idx is not None:
            rows[self.padding_idx] = self.padding_row
        return rows

    def all_rows(self) -> Tensor:
        """The weight as an ordinary tensor."""
        cores = [_gathered(core) for core in self.cores]
        hot_weight = _gathered(self.hot.weight) if self.hot_rows else None
        rows = self._typed(whole.whole_table(self, cores, hot_weight), cores[0])
        if self.padding_idx is not None:
            rows = self.with_padding_row(torch.arange(self.num_embeddings, device=rows.device), rows)
        return rows.contiguous()

    def _rows_in_graph(self) -> Tensor:
        """A graph reads hot rows only through the operator."""
        if not self.hot_rows:
            return self.all_rows()
        lists: list[list[Tensor]] = [[], [], [], []]
        self.list_tensors(lists)
        parameters, indexes, _ = self.operator_arguments(lists)
        ids = torch.arange(self.num_embeddings, device=parameters[0].device)
        rows = _call_operator(parameters, ids, single_bag(ids), None, indexes, self._rows_spec)
        return self._finished(ids, rows, parameters[0])

    @torch.compiler.disable(reason=_OUTSIDE_GRAPH)
    def _rows_outside_graph(self) -> Tensor:
        with torch.autocast(self.cores[0].device.type, enabled=False):
            return self.all_rows()

    def _finished(self, ids: Tensor, rows: Tensor, core: Tensor) -> Tensor:
        """What a sequence lookup has given for `ids`, as the stock module would."""
        return self.with_padding_row(ids, self._typed(rows[:, : self.embedding_dim], core)).contiguous()

    def _weight(self) -> Tensor:
        self._refuse_hashed("weight")
        core = self.cores[0]
        if isinstance(core, torch.fx.Proxy):
            return read_only(self._rows_in_graph())
        if core.is_meta:
            return Weight.of(self._rows_in_graph(), self)
        if self.trains_outside_graph():
            return read_only(self._rows_outside_graph())
        if self.needs_graph(core):
            with torch.autocast(core.device.type, enabled=False):
                # A graph could not pass a write on.
                return read_only(self._rows_in_graph())
        whole.check_whole(self.name, self.shape, core.device)
        self.find_store()
        # A tensor that is made in inference mode does not count the writes to it.
        trains = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            torch.autocast(core.device.type, enabled=False),
        ):
            return Weight.of(self.all_rows(), self)

    def iter_rows(self, block_rows: int = 65_536) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all ids in ascending blocks, each with its rows, on the table's device and without a gradient.

        Example::

            for ids, rows in table.iter_rows():
                index.add(rows.cpu().numpy())
        """
        self._refuse_hashed("iter_rows")
        if block_rows < 1:
            raise ValueError(f"block_rows must be at least 1, got {block_rows}")
        read = self.row_reader()
        device = self.cores[0].device
        starts = range(0, self.num_embeddings, block_rows)
        blocks = (torch.arange(start, min(start + block_rows, self.num_embeddings), device=device) for start in starts)
        return ((ids, read(ids)) for ids in blocks)

    @torch.no_grad()
    def top_k(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The scores and ids of `(queries @ weight.T).topk(k)`, in fp32 and without a gradient.

        It takes about three times `workspace_bytes`, however many rows there are.

        Example::

            scores, ids = table.top_k(user_vectors, 100)
        """
        self._refuse_hashed("top_k")
        if queries.dim() == 0 or queries.shape[-1] != self.embedding_dim:
            raise ValueError(f"queries must have {self.embedding_dim} columns, got the shape {tuple(queries.shape)}")
        if not 1 <= k <= self.num_embeddings:
            raise ValueError(f"k must be from 1 to {self.num_embeddings}, got {k}")
        flat = queries.reshape(-1, self.embedding_dim).float()
        blocks = self.iter_rows(whole.block_rows(len(flat), self.embedding_dim, self.workspace_bytes))
        with torch.autocast(flat.device.type, enabled=False):
            scores, ids = whole.best_rows(flat, blocks, k)
        return scores.view(*queries.shape[:-1], k), ids.view(*queries.shape[:-1], k)

    @torch.no_grad()
    def row_reader(self) -> Callable[[Tensor], Tensor]:
        """What gives the rows of some ids, whether or not the table pools."""
        self.find_store()
        lookup = self._rows_lookup
        tables: Tables = self.tt_tables()
        core = tables.cores[0]
        tables = self.as_operands(tables.with_parameters(list(map(_gathered, tables.parameters))))

        @torch.no_grad()
        def read(ids: Tensor) -> Tensor:
            rows = lookup(tables, Batch(ids, single_bag(ids), None, 1, _ONE_KEY))
            return self._finished(ids, rows, core)

        return read

    def _refuse_hashed(self, what: str) -> None:
        if self.hashed:
            raise ValueError(f"table {self.name!r} has tt_hash_ids, so its ids are not the numbers of rows in {what}")


@torch.jit.script_if_tracing
def _call_operator(
    parameters: list[Tensor], ids: Tensor, offsets: Tensor, weights: Tensor | None, indexes: list[Tensor], spec: str
) -> Tensor:
    """A trace would take the number of bags for a constant."""
    out: Tensor = torch.ops.flowtt.lookup(parameters, ids, offsets, weights, offsets.size(0) - 1, [0], indexes, spec)
    return out


def _gathered(parameter: Tensor) -> Tensor:
    """Outside its own forward call, FSDP leaves each rank a part of a parameter. The ranks' gradients are averaged."""
    if isinstance(parameter, DTensor):
        return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)
    return parameter
