"""Writes docs/api.md from the docstrings of what the package exports."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import flowtt_torchrec
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.serving.model import FrozenModel, Placement

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

`scripts/api_reference.py` makes this page from the docstrings. Import everything from `flowtt_torchrec`, except the
last three classes, which only describe what other entries take or return.
"""
METHODS = {
    FrozenModel: ("save", "rebalance", "check_ids"),
    flowtt_torchrec.TTEmbeddingBagCollection: ("check_ids",),
    flowtt_torchrec.TTEmbedding: ("top_k", "iter_rows", "reset_parameters"),
    flowtt_torchrec.TrainPipelineGraphed: ("progress",),
}


@functools.cache
def signature(function: Any) -> str:
    """As the source has it, without annotations, since those print differently under each Python and torch."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^self(, )?", "", ast.unparse(node.args))


def markdown(docstring: str) -> str:
    parts = []
    for section in re.split(r"\n\n(?=\S)", docstring):
        title, _, rest = section.partition("\n")
        body = textwrap.dedent(rest).strip()
        if title == "Example::":
            parts.append(f"```python\n{body}\n```")
        elif title in ("Args:", "Raises:", "Attributes:"):
            entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
            start = "Raises " if title == "Raises:" else "- "
            parts.append("\n".join(f"{start}`{name}`: {text}" + "\n" * (start != "- ") for name, _, text in entries))
        else:
            parts.append(section)
    return "\n\n".join(part.strip() for part in parts)


def entry(name: str, thing: Any, level: str = "##") -> str:
    function = thing if inspect.isfunction(thing) else vars(thing).get("__init__")
    # A dataclass's constructor has no source, and users do not make frozen models themselves.
    shown = function and thing is not FrozenModel and not function.__code__.co_filename.startswith("<")
    call = textwrap.fill(f"{name}({signature(function)})", 100, subsequent_indent="    ") if shown else None
    parts = [f"{level} `{name}`", *([f"```\n{call}\n```"] if call else []), markdown(inspect.getdoc(thing))]
    methods = (entry(f"{name}.{method}", getattr(thing, method), "###") for method in METHODS.get(thing, ()))
    return "\n\n".join([*parts, *methods])


def reference() -> str:
    things = [getattr(flowtt_torchrec, name) for name in flowtt_torchrec.__all__] + [TTConfig, FrozenModel, Placement]
    return "\n\n".join([INTRODUCTION.strip(), *(entry(thing.__name__, thing) for thing in things)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
