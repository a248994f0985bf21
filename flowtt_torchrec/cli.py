"""The `flowtt` command: registers the subcommands in `commands/`."""

import sys

import typer

from flowtt_torchrec.commands.bench import bench
from flowtt_torchrec.commands.calibrate import calibrate
from flowtt_torchrec.commands.doctor import doctor
from flowtt_torchrec.commands.plan import plan
from flowtt_torchrec.commands.predict import predict
from flowtt_torchrec.commands.prepare import prepare
from flowtt_torchrec.commands.train import train
from flowtt_torchrec.errors import InputError

_UNDERSCORES_TOO = {"token_normalize_func": lambda token: token.replace("_", "-")}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=_UNDERSCORES_TOO)(train)
app.command(context_settings=_UNDERSCORES_TOO)(predict)
app.command()(prepare)
app.command()(bench)
app.command()(plan)
app.command()(calibrate)
app.command()(doctor)


@app.callback()
def flowtt() -> None:
    """Tensor-Train embedding tables for TorchRec."""


def main() -> None:
    try:
        app(prog_name="flowtt")
    except InputError as error:
        sys.exit(f"Error: {error}")
