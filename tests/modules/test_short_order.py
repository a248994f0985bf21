"""An order of 16 bits acts as one of 32 does, in half the bytes."""

import copy

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import (
    TTEmbedding,
    TTEmbeddingBagCollection,
    compress,
    decompress,
    grow,
    load_checkpoint,
    load_for_inference,
    portable,
    prepare_for_inference,
    save_checkpoint,
)
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.modules.config import table_bytes
from tests.modules.helpers import tt
from tests.reference import assert_close

# The most that 16 bits can name, so that the highest bit is in use.
ROWS = 2**16
ORDER = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
IDS = torch.cat([torch.arange(60), ORDER.argsort()[[0, 255, 256, 2**15, ROWS - 1]]])
KEY = "embedding_bags.t.order"


def collection(bits=16, order=ORDER, **fields):
    torch.manual_seed(0)
    return TTEmbeddingBagCollection([tt("t", ROWS, 16, ["f"], tt_order=order, tt_order_bits=bits, **fields)])


def stock(rows=ROWS, device="meta"):
    return EmbeddingBagCollection([EmbeddingBagConfig(rows, 16, "t", feature_names=["f"])], device=torch.device(device))


def features(device="cpu"):
    return KeyedJaggedTensor(["f"], IDS, lengths=torch.ones_like(IDS)).to(torch.device(device))


def look_up(bags, device="cpu"):
    return bags(features(device)).values()


@pytest.mark.parametrize("hot", [{}, {"hot_rows": 48, "hot_bits": 8}, {"hot_rows": 48}], ids=["cores", "8", "fp32"])
def test_it_trains_as_an_order_of_32_bits_does(device, hot):
    outputs = []
    for bits in 16, 32:
        bags = collection(bits, **hot).to(device)
        apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 1e-4})
        for _ in range(2):
            look_up(bags, device).square().sum().backward()
        outputs.append(look_up(bags, device))
    assert_close(*outputs)


def test_tables_of_both_widths_share_a_lookup(device):
    def tables(*widths):
        torch.manual_seed(0)
        configs = [tt(f"t{k}", ROWS, 16, ["f"], tt_order=ORDER, tt_order_bits=bits) for k, bits in enumerate(widths)]
        return TTEmbeddingBagCollection([tt("plain", ROWS, 16, ["f"]), *configs]).to(device)

    assert_close(look_up(tables(32, 16), device), look_up(tables(32, 32), device))


@pytest.mark.parametrize(("rows", "bytes_each"), [(ROWS, 2), (ROWS + 1, 4)])
def test_compress_takes_the_fewest_bits_and_counts_what_is_stored(rows, bytes_each):
    bags = compress(stock(rows, "cpu"), ratio=10, orders={"t": torch.randperm(rows)}, from_weights=False)
    state = bags.state_dict()
    assert state[KEY].untyped_storage().nbytes() == bytes_each * rows
    stored = sum(value.nbytes for key, value in state.items() if "definition" not in key)
    assert stored == table_bytes(bags.embedding_bag_configs()[0])
    assert 10 <= 4 * 16 * rows / stored < 10.05


def test_tt_ranks_keep_32_bits():
    bags = compress(stock(), tt_ranks=4, orders={"t": ORDER})
    assert bags.state_dict()[KEY].dtype == torch.int32


@pytest.mark.parametrize(("rows", "bits"), [(ROWS + 1, 16), (ROWS, 8)])
def test_other_bits_are_refused(rows, bits):
    with pytest.raises(ValueError, match="tt_order_bits must be 32, or 16 with at most 65536 rows"):
        tt("t", rows, 16, ["f"], tt_order=torch.arange(rows), tt_order_bits=bits)


@pytest.mark.parametrize(
    "make",
    [copy.deepcopy, decompress, portable, torch.jit.script, lambda bags: torch.jit.script(portable(bags))],
    ids=["copy", "dense", "portable", "script", "portable script"],
)
def test_what_is_made_from_a_table_has_its_rows(make):
    assert_close(look_up(make(collection())), look_up(collection(32)))


def test_a_plain_embedding_has_its_rows_as_its_weight():
    table = TTEmbedding(ROWS, 16, tt_ranks=4, tt_order=ORDER, tt_order_bits=16)
    assert table.order.nbytes == 2 * ROWS
    assert_close(table.weight @ torch.eye(16), table(torch.arange(ROWS)))


def test_every_kind_of_file_brings_it_back(tmp_path):
    saved = collection()
    save_checkpoint(tmp_path / "checkpoint", saved)
    resumed = compress(stock(), like=tmp_path / "checkpoint").to_empty(device="cpu")
    load_checkpoint(tmp_path / "checkpoint", resumed)
    loaded = collection(order=torch.arange(ROWS))
    loaded.load_state_dict(saved.state_dict())
    prepare_for_inference(saved, [features()], gpu_bytes=2**21, device="cpu").save(tmp_path / "frozen")
    frozen = load_for_inference(tmp_path / "frozen", compress(stock(), like=tmp_path / "frozen"), device="cpu")
    for bags in resumed, loaded, frozen:
        assert_close(look_up(bags), look_up(saved))
    assert resumed.state_dict()[KEY].nbytes == 2 * ROWS


def test_a_damaged_order_and_one_of_other_bits_are_refused():
    bags = collection()
    with pytest.raises(ValueError, match="is not a permutation"):
        bags.load_state_dict(bags.state_dict() | {KEY: bags.state_dict()[KEY].clamp(max=254)})
    with pytest.raises(ValueError, match=r"tt_order \(format version 1\).*tt_order \(format version 2\).*like="):
        bags.load_state_dict(collection(32).state_dict())


@pytest.mark.parametrize(("rows", "bytes_each"), [(ROWS, 2), (ROWS + 500, 4)])
def test_it_gets_more_bits_once_its_table_outgrows_it(tmp_path, rows, bytes_each):
    def small():
        return TTEmbeddingBagCollection([tt("t", 60_000, 16, ["f"], tt_order=torch.randperm(60_000), tt_order_bits=16)])

    def old_rows(bags):
        return bags.embedding_bags["t"].rebuild()[:60_000]

    saved = small()
    wanted = old_rows(saved)
    save_checkpoint(tmp_path, saved)
    loaded = grow(small(), {"t": rows})
    load_checkpoint(tmp_path, loaded, allow_growth=True)
    for bags in loaded, grow(saved, {"t": rows}):
        assert bags.state_dict()[KEY].nbytes == bytes_each * rows
        assert torch.equal(old_rows(bags), wanted)
