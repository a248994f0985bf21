"""What is done to a layout's hot rows on one device, beside their lookup: their upkeep, and packed rows' gradients."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from flowtt_torchrec.ops import next_index
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.hot_kernels import CudaHotRows
from flowtt_torchrec.ops.entries import ID_BITS, PADDING, Entries
from flowtt_torchrec.ops.hot_torch import TorchHotRows
from flowtt_torchrec.ops.layout import Feature, Layout
from flowtt_torchrec.ops.peers import Peers
from flowtt_torchrec.ops.table import Tables


class HotBackend:
    """On a GPU nothing here waits for the device.

    Attributes:
        local: takes this rank's batches.
        joined: takes entries, and the batches from `global_batch`. It has one feature for each table with hot rows.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        features = [Feature(table, place) for table, place in layout.hot_place.items()]
        layouts = layout.without_cores(), layout.without_cores(features)
        gpu = runtime.gpu_of(device)
        self.local, self.joined = (CudaHotRows(gpu, each) if gpu else TorchHotRows(each) for each in layouts)
        self._keys = tuple(range(len(features)))

    def upkeep(
        self,
        tables: Tables,
        batch: Batch,
        chosen: tuple[int, ...],
        skipped: Tensor | None = None,
        peers: Peers | None = None,
    ) -> None:
        """Count `batch`, with those of any `peers`, and admit and evict rows of `chosen` tables.

        `skipped` is int32, with an entry for each table. A table whose entry is nonzero is left as it is.
        """
        if peers is None:
            self.local.upkeep(tables, batch, chosen, skipped)
        else:
            self.joined.upkeep(tables, self.global_batch(tables, batch, peers), chosen, skipped)

    def global_batch(self, tables: Tables, batch: Batch, peers: Peers) -> Batch:
        """The ids of all ranks, for `joined`."""
        keys = self.local.list_keys(tables, batch)
        (size,) = peers.largest([len(keys)])
        return self.batch_of(peers.gather(keys, size, PADDING).sort().values)

    def batch_of(self, keys: Tensor) -> Batch:
        """The ids of the sorted `keys`, in one bag for each table with hot rows. One more bag has the padding."""
        firsts = torch.arange(len(self._keys) + 1, device=keys.device) << ID_BITS
        offsets = torch.nn.functional.pad(torch.searchsorted(keys, firsts), (0, 1), value=len(keys))
        return Batch(keys & 2**ID_BITS - 1, offsets, None, 1, self._keys)

    def entries(self, tables: Tables, batch: Batch, grad: Tensor) -> Entries:
        """Those of one lookup whose output has the gradient `grad`, unsorted."""
        return self.local.list_entries(tables, batch, grad)

    def dense_gradients(self, tables: Tables, entries: Entries, indexes: Iterable[int]) -> dict[int, Tensor]:
        """The whole gradient of each packed weight whose index in `Tables.parameters` is given, from sorted entries."""
        layout = self._layout
        places: Sequence[int] = [layout.parameter_tables[index] for index in indexes]
        gradients = {place: entries.gradient.new_zeros(layout.hot_shape(place)) for place in places}
        if gradients and len(entries.keys):
            following = {place: next_index.for_gradient(tables.each[place].hot_index) for place in places}  # type: ignore[arg-type]
            self.joined.write_gradients(tables.with_hot_indexes(following), entries, gradients)
        return {layout.hot_parameter(place): gradient for place, gradient in gradients.items()}
