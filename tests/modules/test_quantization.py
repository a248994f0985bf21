"""Every way into TorchRec's quantization, on collections with an order, hot rows, a hash and a dense table."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import PlaceholderObserver, QConfig, quantize_dynamic
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import global_settings
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_dense, quantize_embeddings, quantize_inference_model, shard_quant_model
from torchrec.modules.embedding_configs import QuantConfig
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.quant import embedding_modules as quant
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

from flowtt_torchrec import TTEmbeddingBagCollection, portable, quantization_mapping
from tests.modules.helpers import tt
from tests.modules.test_export import KEYS, KINDS, ROWS, assert_same, batch, collection, reloaded

OBSERVERS = {
    "activation": PlaceholderObserver.with_args(dtype=torch.float),
    "weight": PlaceholderObserver.with_args(dtype=torch.qint8),
}
STOCK = {EmbeddingBagCollection: quant.EmbeddingBagCollection, EmbeddingCollection: quant.EmbeddingCollection}
WAYS = {
    "as_for_stock": lambda model: quantize_embeddings(model, torch.qint8, True, [EmbeddingCollection], STOCK),
    "as_a_copy": lambda model: quantize_embeddings(model, torch.qint8, False, [EmbeddingCollection], STOCK),
    "with_our_mapping": lambda model: quantize_embeddings(
        model, torch.qint8, True, [type(model.tables)], quantization_mapping()
    ),
    "dynamic_by_type": lambda model: quantize_dynamic(
        model, dict.fromkeys(STOCK, QuantConfig(**OBSERVERS)), mapping=STOCK
    ),
    "dynamic_by_name": lambda model: quantize_dynamic(model, {"tables": QConfig(**OBSERVERS)}, mapping=STOCK),
    "inference_model": lambda model: quantize_inference_model(model, quantization_mapping()),
}


def unweighted(features):
    return KeyedJaggedTensor(KEYS, features.values(), None, features.lengths())


def dense_type(model):
    return next(value for key, value in model.state_dict().items() if key.endswith("country.weight")).dtype


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor):
        return self.tables(features)


@KINDS
def test_quantizing_shrinks_the_dense_tables_and_keeps_the_tt_ones(kind, monkeypatch):
    module, features = collection(kind), batch()
    features = features if kind == "weighted" else KeyedJaggedTensor(KEYS, features.values(), None, features.lengths())
    model = Model(copy.deepcopy(module))
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [type(module)])
    model = quantize_inference_model(model, quantization_mapping())
    state = model.state_dict()
    assert next(value for key, value in state.items() if key.endswith("country.weight")).dtype == torch.uint8
    assert sum(".cores." in key for key in state) == 6
    assert_same(model(features), module(features), 0.01)
    assert_same(torch.jit.script(symbolic_trace(model))(features), model(features))
    wanted = model(features)
    # Without this, TorchRec puts every shard on a GPU.
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)
    sharded, plan = shard_quant_model(model, compute_device="cpu", sharding_device="cpu")
    assert [list(tables) for tables in plan.plan.values()] == [["country"]]
    sharded.load_state_dict(state)
    assert_same(sharded(features), wanted)


def test_a_collection_of_tt_tables_alone_is_quantized_and_sharded_too():
    module, features = TTEmbeddingBagCollection([tt("user", ROWS, 16, ["user"])]), batch()
    model = quantize_inference_model(Model(copy.deepcopy(module)), quantization_mapping(), output_dtype=torch.float16)
    found = shard_quant_model(model, compute_device="cpu", sharding_device="cpu")[0](features)
    assert found.values().dtype == torch.float16
    assert_same(found, module(features), 1e-3)


@pytest.mark.parametrize("kind", ["pooled", "sequences"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_quantizes_the_dense_tables_and_may_be_taken_twice(kind, way):
    module, features = collection(kind, hot_rows=32, hot_bits=8), unweighted(batch())
    model = WAYS[way](Model(copy.deepcopy(module)))
    assert dense_type(model) == torch.uint8
    assert_same(model(features), module(features), 0.01)
    keys = list(model.state_dict())
    quantize_embeddings(model, torch.qint8, True, list(quantization_mapping()), quantization_mapping())
    assert list(model.state_dict()) == keys
    assert not any(hasattr(each, "qconfig") for each in model.modules())


@pytest.mark.parametrize(
    "quantize", [quantize_inference_model, lambda model: quantize_embeddings(model, torch.qint8, True)]
)
def test_a_bare_call_quantizes_a_model_that_has_trained_and_keeps_its_hook(quantize):
    model, features = Model(collection("pooled")).train(), unweighted(batch())
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01})
    model(features).values().sum().backward()
    model.tables.register_forward_hook(lambda _, __, out: KeyedTensor(out.keys(), out.length_per_key(), -out.values()))
    wanted = model.eval()(features)
    assert dense_type(quantize(model)) == torch.uint8
    assert_same(model(features), wanted, 0.01)


def test_a_bare_call_leaves_sequences_as_it_does_stock_ones_or_names_its_argument():
    model = Model(collection("sequences"))
    assert dense_type(quantize_embeddings(model, torch.qint8, False)) == torch.float32
    with pytest.raises(
        ValueError, match=r"TT tables \['user', 'item'\].*quantize_inference_model quantization_mapping"
    ):
        quantize_inference_model(model)
    assert dense_type(quantize_inference_model(model, quantization_mapping())) == torch.uint8


def test_a_collection_whose_qconfig_is_none_is_left_alone():
    model = Model(collection("pooled"))
    model.tables.qconfig = None
    assert dense_type(quantize_embeddings(model, torch.qint8, True)) == torch.float32


def test_what_would_quantize_a_tt_tables_rows_names_a_call_that_works():
    processors = PositionWeightedModuleCollection(dict.fromkeys(KEYS[1:], 4))
    model = Model(Model(FeatureProcessedEmbeddingBagCollection(collection("weighted"), processors)))
    features = unweighted(batch()).permute([1, 2, 3, 4])
    wanted = model(features)
    alone = collection("pooled")
    alone.qconfig = QConfig(**OBSERVERS)
    for call in lambda: quantize_inference_model(model), lambda: quant.EmbeddingBagCollection.from_float(alone):
        with pytest.raises(ValueError, match=r"table 'user'.*quantize_embeddings\(model, torch.qint8, inplace=True"):
            call()
    assert dense_type(quantize_embeddings(model, torch.qint8, inplace=True)) == torch.uint8
    assert_same(model(features), wanted, 0.01)


def test_a_tt_collection_of_dense_tables_becomes_the_stock_quantized_one():
    model = Model(TTEmbeddingBagCollection([EmbeddingBagConfig(ROWS, 8, "country", feature_names=["country"])]))
    assert type(quantize_embeddings(model, torch.qint8, True).tables) is quant.EmbeddingBagCollection


def test_halving_the_dense_layers_leaves_the_cores():
    model = quantize_embeddings(nn.ModuleDict({"tables": collection("pooled")}), torch.qint8, True)
    before = copy.deepcopy(model.state_dict())
    quantize_dense(nn.ModuleDict({"predict_module": model}), torch.half)
    torch.testing.assert_close(model.state_dict(), before)


class TakesDevice(Model):
    def forward(self, features: KeyedJaggedTensor, device: torch.device):
        return self.tables(features)["item"], device


@pytest.mark.parametrize("kind", ["pooled", "sequences"])
@pytest.mark.parametrize("make", [WAYS["as_a_copy"], portable, copy.copy], ids=["quantized", "portable", "fused"])
def test_a_model_whose_forward_takes_a_device_can_be_scripted(kind, make):
    model, features = make(TakesDevice(collection(kind, hot_rows=32, hot_bits=8))), unweighted(batch())
    found, _ = reloaded(torch.jit.script(symbolic_trace(model)))(features, torch.device("cpu"))
    wanted, _ = model(features, torch.device("cpu"))
    assert_same(
        [found.values() if kind == "sequences" else found], [wanted.values() if kind == "sequences" else wanted]
    )


def test_quantizing_the_other_layers_leaves_the_collection_alone():
    model = nn.ModuleDict({"tables": collection("pooled"), "top": nn.Linear(4, 1)})
    assert type(torch.ao.quantization.quantize_dynamic(model, {nn.Linear})["tables"]) is TTEmbeddingBagCollection
