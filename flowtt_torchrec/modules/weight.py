"""A table's `weight` is computed anew for each reader, so a write to it must be passed on to the table, or raise."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.tt.rebuild import rebuild
from flowtt_torchrec.tt.svd import tt_svd

# What fills a tensor with independent draws or with one value, as a method or as a function of `torch.nn.init`.
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "zero_", "fill_", "constant_"}
_SCALINGS = {"mul_", "div_"}
# What turns independent draws into those of another distribution, given only numbers.
_ELEMENTWISE = {*_SCALINGS, "add_", "sub_", "erfinv_", "clamp_", "fmod_"}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}
# Cores hold given rows if no entry is further off than this share of the largest.
_TOLERANCE = 1e-4


@dataclass(eq=False)
class _Source:
    """What a weight and its aliases share.

    Attributes:
        table: the `PlainTable` that takes their writes; None if they are read-only.
        rows: an ordinary tensor on their memory.
        cores: a copy of the table's cores from when the two last agreed.
        holds_draws: whether `rows` are an initializer's own draws, of which the table has only the mean and deviation.
    """

    table: Any
    rows: Tensor
    cores: list[Tensor]
    holds_draws: bool = False


class Weight(Tensor):
    """The whole table, or an alias of some of it. What is computed from it, copied or saved is an ordinary tensor."""

    @classmethod
    def of(cls, rows: Tensor, table: Any) -> Tensor:
        """Turn the new tensor `rows` into the weight of `table`."""
        source = _Source(table, rows.data, _copy_of_cores(table))
        rows.__class__ = cls
        vars(rows).update(source=source, is_alias=False)
        return rows

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changes: list[Callable[[], object]] = []
        with internals.without_subclasses():
            if torch.compiler.is_compiling():
                return function(*args, **(kwargs or {}))
            result = _call(function, args, kwargs or {}, changes)
        # The table's own parameters may be of subclasses, which must see what is done to them.
        for change in changes:
            change()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._ordinary(internals.plain(self).clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary(internals.plain(self)).__reduce_ex__(protocol)

    def _ordinary(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


def is_weight_of(table: nn.Module, value: Any) -> bool:
    source = _source_of(value)
    return source is not None and source.table is table and not vars(value)["is_alias"]


def _source_of(value: Any) -> _Source | None:
    return vars(value).get("source") if isinstance(value, Weight) else None


def _weights_among(values: Sequence[Any]) -> Iterator[tuple[Tensor, _Source]]:
    for value in values:
        source = _source_of(value)
        if source is not None:
            yield value, source
        elif isinstance(value, list | tuple):
            yield from _weights_among(value)


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], changes: list[Callable[[], object]]) -> Any:
    """Call `function`, and add to `changes` what is then to be done to the tables."""
    operands = [*args, *kwargs.values()]
    weights = list(_weights_among(operands))
    if not weights:
        return function(*args, **kwargs)
    name = internals.function_name(function)
    first, source = weights[0]
    is_setter = function.__name__ == "__set__"
    if name in _HOOKS or (is_setter and name == "grad" and args[1] is not None):
        raise RuntimeError("the weight of a TT table is no parameter, so it keeps no gradient. Use table.parameters()")
    if name == "requires_grad_" or (is_setter and name == "requires_grad"):
        return _set_requires_grad(changes, first, source, *operands[1:])
    if is_setter and name == "data" and first is args[0]:
        return _set_data(changes, first, source, args[1])

    versions = [internals.version_of(weight) for weight, _ in weights]
    result = function(*args, **kwargs)
    for (weight, own), version in zip(weights, versions, strict=True):
        if internals.version_of(weight) != version:
            others = [each for each in operands if each is not weight]
            changes.append(functools.partial(_pass_on, own, weight.data, name, others))
    if name in ("numpy", "__array__") and result.base is not None:
        result.flags.writeable = False
    for each in result if isinstance(result, list | tuple) else [result]:
        _follow_alias(each, [own for _, own in weights])
    return result


def _follow_alias(result: Any, sources: Sequence[_Source]) -> None:
    if type(result) is not Tensor or result.layout != torch.strided:
        return
    for source in sources:
        if internals.shares_memory(result, source.rows):
            result.__class__ = Weight
            vars(result).update(source=source, is_alias=True)


def _set_requires_grad(changes: list[Any], weight: Tensor, source: _Source, requires_grad: bool = True) -> Tensor:
    if vars(weight)["is_alias"] or source.table is None:
        # It becomes a leaf in its own right, as in `nn.Parameter(table.weight.detach())`.
        del vars(weight)["source"]
        return weight.requires_grad_(requires_grad)
    changes.append(functools.partial(source.table.requires_grad_, requires_grad))
    return weight


def _set_data(changes: list[Any], weight: Tensor, source: _Source, values: Tensor) -> None:
    if values.is_set_to(weight):
        return
    if values.shape != weight.shape:
        raise ValueError(f"the weight of a TT table keeps its shape {tuple(weight.shape)}, got {tuple(values.shape)}")
    weight.data.copy_(values.detach())
    changes.append(functools.partial(_pass_on, source, weight.data, "copy_", [values]))


@torch.no_grad()
def _pass_on(source: _Source, written: Tensor, name: str, operands: Sequence[Any]) -> None:
    """Give the table what the function `name` has written to the alias `written`, with these other operands."""
    table, rows = source.table, source.rows
    if table is None:
        raise RuntimeError("the weight of a portable TT table is read-only")
    if rows.is_meta:
        return
    is_whole = written.numel() == rows.numel()
    is_uniform = is_whole and not any(isinstance(each, Tensor) and each.numel() > 1 for each in operands)
    padding = table.padding_idx
    if is_uniform and (name in _FILLS or (source.holds_draws and name in _ELEMENTWISE)):
        _draw_like(table, rows)
        source.holds_draws = True
    elif padding is not None and _is_within_row(written, name, operands, rows, padding):
        pass
    elif not all(map(torch.equal, source.cores, _copy_of_cores(table))):
        raise RuntimeError(f"table {table.name!r} has changed since this weight was read. Write to table.weight anew")
    elif is_uniform and name in _SCALINGS and len(operands) == 1:
        _scale(table, float(operands[0]) if name == "mul_" else 1 / float(operands[0]))
    else:
        _fit(table, rows, name)
        source.holds_draws = False
    if padding is not None:
        table.padding_row.copy_(rows[padding])
    source.cores = _copy_of_cores(table)


def _is_within_row(written: Tensor, name: str, operands: Sequence[Any], rows: Tensor, row: int) -> bool:
    if name == "__setitem__" and isinstance(operands[0], int):
        written = written[operands[0]]
    return written.is_set_to(rows[row])


def _draw_like(table: Any, rows: Tensor) -> None:
    low, high = map(float, rows.aminmax())
    if low == high:
        table.draw(mean=low, std=0.0)
        return
    std, mean = map(float, torch.std_mean(rows.float()))
    # A mean within the draws' own noise would take up a channel of each rank for nothing.
    is_centred = abs(mean) < 5 * std / rows.numel() ** 0.5
    table.draw(mean=0.0 if is_centred else mean, std=std)


def _scale(table: Any, factor: float) -> None:
    """The last core but one carries a table's scale."""
    table.cores[-2].mul_(factor)
    if table.hot_rows:
        table.hot.weight.mul_(factor)


def _fit(table: Any, rows: Tensor, name: str) -> None:
    if torch.equal(_without_padding(table, rows), _without_padding(table, table.all_rows())):
        return
    target = rows.float().clone()
    if table.padding_idx is not None:
        # The cores' own row there is never read, and is the likeliest to keep the ranks.
        target[table.padding_idx] = rebuild(list(table.cores), table.shape, table.order)[table.padding_idx]
    cores = tt_svd(target, table.shape, table.order)
    error = _without_padding(table, rebuild(cores, table.shape, table.order) - target).abs().max()
    if not error <= _TOLERANCE * target.abs().max():
        raise RuntimeError(
            f"table {table.name!r}: cores of the ranks {table.shape.ranks} cannot hold what {name} wrote to its "
            "weight, so the table stays as it was. To approximate given rows, use from_pretrained or compress"
        )
    table.set_cores(cores)


def _without_padding(table: Any, rows: Tensor) -> Tensor:
    if table.padding_idx is None:
        return rows
    return rows.index_fill(0, torch.tensor(table.padding_idx, device=rows.device), 0)


def _copy_of_cores(table: Any) -> list[Tensor]:
    return [] if table is None else [internals.plain(core).clone() for core in table.cores]
