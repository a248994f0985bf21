"""Runs one script through the stock pipeline and through the graphed one, and compares what comes of it."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torchrec.distributed import TrainPipelineSparseDist

from flowtt_torchrec import TrainPipelineGraphed
from flowtt_torchrec.distributed.graphed import device as graphs
from flowtt_torchrec.ops import packed
from tests.distributed import models
from tests.distributed.models import Model

BATCH_SIZE = 24


class RerunningRecorder:
    """Stands in for CUDA graphs on a CPU: a replay runs the function that was to be captured."""

    def __init__(self, device, has_collectives):
        pass

    def warm_up(self, work):
        return work()

    def capture(self, work):
        return work


@contextlib.contextmanager
def graphs_on(device):
    with contextlib.ExitStack() as patches:
        if device.type == "cpu":
            patches.enter_context(mock.patch.object(graphs, "has_graphs", lambda _: True))
            patches.enter_context(mock.patch.object(graphs, "Recorder", RerunningRecorder))
        yield


@dataclasses.dataclass
class Run:
    model: Model
    sharded: object
    optimizer: object
    pipeline: object
    outputs: list

    def batches(self, steps, size=BATCH_SIZE):
        return models.local_batches(self.model, steps, [size] * dist.get_world_size())

    def take(self, batches, after_step=lambda: None):
        """Runs the pipeline until it has no batch left."""
        remaining = iter(batches)
        with contextlib.suppress(StopIteration):
            while True:
                self.outputs.append(self.pipeline.progress(remaining))
                after_step()

    def evaluate(self, batches):
        self.sharded.eval()
        with torch.no_grad():
            self.take(batches)
        self.sharded.train()

    def values(self):
        """The outputs, and this rank's parts of the state dict."""
        found = {f"output {step}": output for step, output in enumerate(self.outputs)}
        for key, value in self.sharded.state_dict().items():
            found |= {f"{key} at {offsets}": part for offsets, part in models.local_parts(value)}
        return {key: value.detach().cpu().clone() for key, value in found.items()}


def start(pipeline, device, model, kinds=None, optimizer=models.optimizer_of):
    kinds = kinds or ("table_wise" if dist.get_world_size() == 1 else "data_parallel")
    sharded = models.shard(model, device, kinds)
    stepped = optimizer(sharded)
    return Run(model, sharded, stepped, pipeline(sharded, stepped, device), [])


def largest_difference(values, expected):
    """Relative to each tensor's largest entry. Integers must be equal, but for 8-bit values, which count as numbers."""
    assert values.keys() == expected.keys()
    differences = {}
    for key, whole in expected.items():
        if whole.dtype == torch.int64:
            differences[key] = float(not torch.equal(values[key], whole))
        elif whole.numel():
            differences[key] = float((values[key].double() - whole).abs().max() / (whole.double().abs().max() or 1))
    worst = max(differences, key=lambda key: differences[key] if differences[key] >= 0 else torch.inf)
    return differences[worst], worst


def with_unpacked_hot_rows(values):
    """`values` with 8-bit rows as numbers, and their index without the scales: one row has several near codings."""
    unpacked = dict(values)
    for key, codes in values.items():
        if codes.dtype == torch.int8:
            index_key = key.replace(".weight at [0, 0]", ".index at [0]")
            rows = packed.Rows.of(codes, values[index_key].clone())
            unpacked[key] = rows.values()
            parts = [part for name, part in rows.index._asdict().items() if name != "scales"]
            unpacked[index_key] = torch.cat([part.flatten().long() for part in parts])
    return unpacked


def distances_between(runs):
    return [[largest_difference(values, other)[0] for other in runs] for values in runs]


@dataclasses.dataclass
class Spread:
    """The distances between runs of one job, which differ because a GPU adds in no fixed order.

    Attributes:
        among_stock: for each pair of stock runs.
        from_stock: a line for each graphed run, with its distance from each stock run.
    """

    among_stock: torch.Tensor
    from_stock: torch.Tensor

    @classmethod
    def of(cls, distances, stock_runs):
        later, earlier = torch.tril_indices(stock_runs, stock_runs, offset=-1)
        return cls(distances[later, earlier], distances[stock_runs:, :stock_runs])

    def includes_graphed_runs(self):
        """Whether a graphed run is as close to a stock run as two stock runs are to each other. There is no allowance.

        A difference between the pipelines moves all graphed runs, and so shows once it exceeds the stock runs' spread.
        If there is none, this is False only where the stock runs happen to lie closer to each other than to any other.
        At most one choice of 5 runs among 9 can do so, which is 1 in 126 whatever the noise's distribution.
        """
        return bool(self.from_stock.min() <= self.among_stock.max())

    def __str__(self):
        lines = {"stock to stock": self.among_stock.sort().values}
        lines |= {f"graphed {run} to stock": distances for run, distances in enumerate(self.from_stock)}
        text = [f"{name}: {' '.join(f'{each:.1e}' for each in distances)}" for name, distances in lines.items()]
        medians = f"{self.among_stock.quantile(0.5):.1e} among stock runs, {self.from_stock.quantile(0.5):.1e} graphed"
        return "\n".join([*text, f"medians: {medians}"])


def compare(device, script, reason=None, tolerance=2e-5):
    """`script(pipeline_class)` returns a `Run`. Returns the graphed pipeline, which gives up only for `reason`."""
    expected = script(TrainPipelineSparseDist).values()
    with graphs_on(device), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = script(TrainPipelineGraphed)
    said = [str(each.message) for each in caught if "stock pipeline" in str(each.message)]
    if reason is None:
        assert not said, said
    else:
        assert len(said) == 1, said
        assert reason in said[0], said[0]
    difference, key = largest_difference(run.values(), expected)
    assert difference <= tolerance, (key, difference)
    return run.pipeline
