"""The fields that a framework adds to TorchRec's configs, on an instance or in a subclass."""

import dataclasses
from typing import Any, TypeVar

Config = TypeVar("Config")
_OWN_PACKAGES = ("torchrec", "flowtt_torchrec", "builtins")


def keep_added_fields(source: Any, target: Config) -> Config:
    """Give the config `target` those of `source`, and return it. A property's present value becomes a field."""
    own_classes = [kind for kind in type(source).__mro__ if kind.__module__.partition(".")[0] in _OWN_PACKAGES]
    names = set(vars(source))
    for kind in type(source).__mro__:
        if kind not in own_classes:
            names.update(name for name in vars(kind) if not name.startswith("__"))
    for config in own_classes[0], target:
        names -= {field.name for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    for name in sorted(names):
        if not hasattr(type(target), name):
            setattr(target, name, getattr(source, name))
    return target
