"""`flowtt train`, and what it shares with the commands that take its flags."""

import inspect
import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any

from typer import Context

from flowtt_torchrec.dlrm.options import AUTO, Options


def train(context: Context, **flags: Any) -> None:
    """Train and test TorchRec's DLRM on your data, alone or under TorchX or torchrun.

    Every flag may also be spelled with underscores, as in dlrm_main.py.
    """
    from flowtt_torchrec.dlrm.trainer import run

    hush_torchrec()
    given = given_flags(context)
    needs_ratio = "tt_ratio" in given or ("hot_share" in given and flags["hot_share"] > 0)
    if needs_ratio and "tt_ranks" not in given:
        flags["tt_ranks"] = AUTO
        given.add("tt_ranks")
    run(flags, given)


def given_flags(context: Context) -> set[str]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def hush_torchrec() -> None:
    """Its notes on its own future are nothing that a user of a command can act on."""
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    warnings.filterwarnings("ignore", "Please use DTensor")
    for name in ("torchrec.distributed.planner", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)


def take_flags(command: Callable[..., None], *classes: type, without: Collection[str] = ()) -> None:
    """Give `command` the fields of `classes` as its flags, so that each is declared only once. The first one wins."""
    parameters = {"context": inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)}
    for kind in classes:
        for name, parameter in inspect.signature(kind).parameters.items():
            if name not in without:
                parameters.setdefault(name, parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}


take_flags(train, Options)
