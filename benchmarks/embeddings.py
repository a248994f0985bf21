"""Times `TTEmbedding` beside a collection, and `top_k` beside a dense product: python -m benchmarks.embeddings"""

import functools
import statistics

import torch
from torchrec import KeyedJaggedTensor

from benchmarks.markdown import print_header, print_row
from flowtt_torchrec import TTEmbedding, TTEmbeddingCollection, TTEmbeddingConfig
from flowtt_torchrec.timing import latencies_ms

DIM, QUERIES, K = 64, 256, 100
SEQUENCE_LENGTH = 64


def medians_ms(calls, device, repeats):
    """The median time of each of `calls`. They take turns, so that a change of clock rate meets them alike."""
    times = latencies_ms(calls, device, repeats * len(calls))
    return [statistics.median(times[turn :: len(calls)]) for turn in range(len(calls))]


def run(module, look_up, gradient):
    """A call without gradients, or with `gradient` a forward and a backward pass."""
    if gradient is None:
        with torch.no_grad():
            look_up()
        return
    module.zero_grad()
    rows = look_up()
    rows.backward(gradient.view(rows.shape))


def lookup_times(rows, count, device, repeats):
    """Yield the lines of the table for `count` uniform ids."""
    collection = TTEmbeddingCollection([TTEmbeddingConfig(rows, DIM, "item", feature_names=["item"])], device)
    plain = TTEmbedding(rows, DIM, device=device)
    padded = TTEmbedding(rows, DIM, padding_idx=0, device=device)
    ids = torch.randint(rows, (count // SEQUENCE_LENGTH, SEQUENCE_LENGTH), device=device)
    lengths = torch.full([len(ids)], SEQUENCE_LENGTH, device=device)
    features = KeyedJaggedTensor(["item"], ids.flatten(), lengths=lengths)
    subjects = {
        collection: lambda: collection(features)["item"].values(),
        plain: lambda: plain(ids),
        padded: lambda: padded(ids),
    }
    for name, gradient in ("Forward", None), ("Forward and backward", torch.randn(count, DIM, device=device)):
        calls = [functools.partial(run, module, look_up, gradient) for module, look_up in subjects.items()]
        base, *others = medians_ms(calls, device, repeats)
        yield [name, f"{count:,}", f"{base:.3f}", *(f"{ms:.3f} ({ms / base:.2f})" for ms in others)]


def peak_mb(call, device):
    """What `call` allocates on a GPU beyond what was there before."""
    if device.type != "cuda":
        return "not measured"
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return f"{(torch.cuda.max_memory_allocated(device) - before) / 1e6:,.0f}"


@torch.no_grad()
def top_k_times(rows, device):
    table = TTEmbedding(rows, DIM, device=device)
    queries = torch.randn(QUERIES, DIM, device=device)
    # Before any other call, so that the peak counts the lookup's scratch memory too.
    peak = peak_mb(lambda: table.top_k(queries, K), device)
    dense = table.weight.clone()
    calls = [lambda: table.top_k(queries, K), lambda: (queries @ dense.T).topk(K), lambda: queries @ dense.T]
    torch.testing.assert_close(calls[0]()[0], calls[1]()[0], rtol=1e-4, atol=0)
    peaks = [peak, *(peak_mb(call, device) for call in calls[1:])]
    names = ["`top_k`", "Dense product and `topk`", "Dense product alone"]
    held = [sum(core.nbytes for core in table.cores), dense.nbytes, dense.nbytes]
    lines = zip(names, medians_ms(calls, device, 5), peaks, held, strict=True)
    return [[name, f"{ms:.1f}", mb, f"{size / 1e6:,.1f}"] for name, ms, mb, size in lines]


def print_figures(device="cuda:0", rows=10_000_000, counts=(4096, 65_536, 1_048_576), repeats=50):
    device = torch.device(device)
    print_header("Call", "Ids", "Collection, ms", "`TTEmbedding`, ms (ratio)", "With `padding_idx`")
    for count in counts:
        for line in lookup_times(rows, count, device, repeats):
            print_row(*line)
    print()
    print_header(f"Top {K} for {QUERIES} queries", "ms", "Peak, MB", "Table, MB")
    for line in top_k_times(rows, device):
        print_row(*line)


if __name__ == "__main__":
    print_figures()
