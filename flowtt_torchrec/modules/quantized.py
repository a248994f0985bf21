"""What TorchRec's quantizers make of a TT collection: quantized dense tables beside the TT ones."""

import abc
from typing import Any

import torch
from torch import nn
from torchrec.inference.modules import DEFAULT_QUANT_MAPPING
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
    get_embedding_names_by_table,
)
from torchrec.quant import embedding_modules as quant
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import (
    TTCollection,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    configs_of,
    meta_twin,
    tables_of,
)
from flowtt_torchrec.modules.config import TTConfig

# What TorchRec's `quant_prep_*` functions set on a collection.
_PREPARATIONS = ["qconfig", *(value for name, value in vars(quant).items() if name.startswith("MODULE_ATTR_"))]


def quantization_mapping() -> dict[Any, type[nn.Module]]:
    """Return TorchRec's default `quantization_mapping`, with entries for the TT collections.

    `quantize_inference_model` needs it for a model whose sequence tables are all in TT collections.
    As in every route, dense tables are quantized and TT tables stay as they are.

    Example::

        model = quantize_inference_model(model, quantization_mapping=quantization_mapping())
    """
    ours = {TTEmbeddingBagCollection: QuantizedBags, TTEmbeddingCollection: QuantizedSequences}
    by_name = {torch.typename(kind): quantized for kind, quantized in ours.items()}
    # `quantize_inference_model` looks a collection up by its type's name, and `quantize_embeddings` by its type.
    return {**DEFAULT_QUANT_MAPPING, **by_name, **ours}


def quantize_in_place(collection: Any) -> None:
    """Turn a TT `collection` that has a `qconfig` into its quantized form, wherever the model holds it."""
    kind = QuantizedSequences if isinstance(collection, TTEmbeddingCollection) else QuantizedBags
    collection.release_store()
    quantized: Any = kind.from_float(collection)
    if quantized.tt is None:  # TorchRec's quantized wrappers take over the weights of its own class.
        quantized = quantized.dense
    internals.add_forward_hooks(quantized, internals.forward_hooks(collection))
    collection.__class__ = type(quantized)
    collection.__dict__ = vars(quantized)


@torch.fx.wrap
def _moved_to(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A trace would keep a device as a constant, and write it down by a name that an argument `device` hides."""
    return values.to(like.device)


@torch.fx.wrap
def _on_device_of(features: KeyedJaggedTensor, like: torch.Tensor) -> KeyedJaggedTensor:
    """A sharded quantized collection takes its input on the host."""
    return features if features.values().device == like.device else features.to(like.device)


class _Quantized(abc.ABC, nn.Module):
    """Holds the collections `tt` and `dense`, either of which may be None."""

    quantized_class: Any
    __jit_unused_properties__ = ("device",)

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._configs = configs = configs_of(source)
        self.output_keys = [key for keys in get_embedding_names_by_table(configs) for key in keys]
        self.widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        self.is_tt = [isinstance(config, TTConfig) for config in configs for _ in config.feature_names]
        parts, own_keys = {}, {}
        for is_tt in True, False:
            own = [config for config in configs if isinstance(config, TTConfig) == is_tt]
            own_keys[is_tt] = iter([key for keys in get_embedding_names_by_table(own) for key in keys])
            if own:
                parts[is_tt] = meta_twin(source, own, is_tt, **source.options if is_tt else {})
                tables_of(parts[is_tt]).update({config.name: tables_of(source)[config.name] for config in own})
        # A feature that both parts read has its table's name only in the whole.
        self.own_keys = [next(own_keys[is_tt]) for is_tt in self.is_tt]
        self.tt, self.dense = parts.get(True), None
        self.output_dtype = source.qconfig.activation().dtype
        self.anchor = nn.Buffer(torch.empty(0, device=source.device), persistent=False)
        if self.tt is not None:
            self.tt.eval().requires_grad_(False).stays_whole = True
        dense = parts.get(False)
        if dense is not None:
            vars(dense).update({name: getattr(source, name) for name in _PREPARATIONS if hasattr(source, name)})
            self.dense = self.quantized_class.from_float(dense)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @classmethod
    def from_float(cls, module: Any, use_precomputed_fake_quant: bool = False) -> nn.Module:
        if isinstance(module, TTCollection) and module.stays_whole:  # It is the `tt` of an earlier call.
            return module
        if not module.qconfig.activation().dtype.is_floating_point:
            raise ValueError("a collection with TT tables needs a floating-point output_dtype")
        return cls(module)


class QuantizedBags(_Quantized, EmbeddingBagCollectionInterface):
    quantized_class = quant.EmbeddingBagCollection

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.weighted = bool(source.is_weighted())

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        blocks: list[torch.Tensor] = []
        tt = self.tt(_on_device_of(features, self.anchor)) if self.tt is not None else None
        dense = self.dense(features) if self.dense is not None else None
        for place, key in enumerate(self.own_keys):
            part = tt if self.is_tt[place] else dense
            assert part is not None
            blocks.append(_moved_to(part[key], self.anchor).to(self.output_dtype))
        return KeyedTensor(keys=self.output_keys, length_per_key=self.widths, values=torch.cat(blocks, dim=1))

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self.weighted


class QuantizedSequences(_Quantized, EmbeddingCollectionInterface):
    quantized_class = quant.EmbeddingCollection

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.gives_ids = bool(source.need_indices())

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        output: dict[str, JaggedTensor] = {}
        tt = self.tt(_on_device_of(features, self.anchor)) if self.tt is not None else None
        dense = self.dense(features) if self.dense is not None else None
        for place, key in enumerate(self.own_keys):
            part = tt if self.is_tt[place] else dense
            assert part is not None
            rows = part[key]
            output[self.output_keys[place]] = JaggedTensor(
                rows.values().to(self.output_dtype), weights=rows.weights_or_none(), lengths=rows.lengths()
            )
        return output

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self.widths[0]

    def need_indices(self) -> bool:
        return self.gives_ids

    def embedding_names_by_table(self) -> list[list[str]]:
        return get_embedding_names_by_table(self._configs)  # type: ignore[no-any-return]
