"""Finds a collection's features in a `KeyedJaggedTensor`."""

from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


def key_places(keys: list[str], names: list[str]) -> tuple[int, ...]:
    places = {key: place for place, key in enumerate(keys)}
    for name in names:
        if name not in places:
            raise KeyError(f"the input has no feature {name!r}")
    return tuple(places[name] for name in names)


def per_sample(features: KeyedJaggedTensor, name: str, pooled: Tensor) -> Tensor:
    """Where equal bags of a feature were sent only once, give each sample its own."""
    inverse = features.inverse_indices_or_none()
    if inverse is None:
        return pooled
    return pooled.index_select(0, inverse[1][inverse[0].index(name.split("@")[0])].to(pooled.device))
