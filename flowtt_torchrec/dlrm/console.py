"""How the commands print."""

from rich.console import Console


def plain_console(quiet: bool = False, stderr: bool = False) -> Console:
    """Prints users' text as it is, and never breaks a line."""
    return Console(quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
