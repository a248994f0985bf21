"""The `flowtt` command: finds the subcommand in `commands/`, and turns errors and warnings into messages."""

import importlib
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from flowtt_torchrec.environment import InstallationError, check_environment
from flowtt_torchrec.errors import InputError, InputWarning

# Each is the function of that name in the module of that name, which is imported only when it is asked for.
COMMANDS = {
    "train": "Train and test TorchRec's DLRM on your data.",
    "compare": "Measure what compression costs on your data, and recommend a size.",
    "predict": "Score a file with a checkpoint of flowtt train.",
    "prepare": "Convert a click log into memory-mapped rows.",
    "bench": "Check and time TT tables beside dense FBGEMM.",
    "plan": "Print where the planner puts each table.",
    "calibrate": "Fit the planner's cost model to this machine.",
    "doctor": "Check the installation.",
}
# Even the help of these needs a working installation.
IMPORT_TORCH = ("bench", "plan", "calibrate", "doctor")
_STYLE: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_UNDERSCORES_TOO = {"token_normalize_func": lambda token: token.replace("_", "-")}


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        if name in IMPORT_TORCH or (name != "prepare" and "--help" not in rest):
            check_environment(may_use_gpu=name != "plan" and "--cpu" not in rest)
        module, own = importlib.import_module(f"flowtt_torchrec.commands.{name}"), typer.Typer(**_STYLE)
        own.command(name, context_settings=_UNDERSCORES_TOO)(getattr(module, str(name)))
        return name, typer.main.get_command(own), rest


app = typer.Typer(cls=_Commands, no_args_is_help=True, help="Tensor-Train embedding tables for TorchRec.", **_STYLE)
for _name, _summary in COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)


def main() -> None:
    usual = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
        return f"Warning: {message}\n" if category is InputWarning else usual(message, category, *where, **more)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        app(prog_name="flowtt")
    except (InputError, InstallationError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        warnings.formatwarning = usual
