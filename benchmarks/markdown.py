"""Prints the benchmarks' results as Markdown tables."""


def print_header(*names: str) -> None:
    """The first column is aligned left, and the others right."""
    print_row(*names)
    print("|---" + "|--:" * (len(names) - 1) + "|")


def print_row(*cells: object) -> None:
    """Floats get three decimals."""
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
