"""The products for torch.export. What is saved has only standard operators.

Each runtime sums the rows in its own way. torch-mlir cannot lower embedding_bag with weights, and
the ONNX exporter's translation of it is slow, while that of index_add loses repeated rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from sparse_linear._batch import SparseBatch, traced
from sparse_linear._batch.runtime import Runtime, is_for
from sparse_linear._batch.traced import cast
from sparse_linear._core.arguments import QuantizedWeight
from sparse_linear._core.coordinates import add_up, row_of_each_entry
from sparse_linear._core.reference import Kernels

_LEAST_CHUNK = 2048  # entries
# PyTorch 2.11 can neither trace nor save a loop in a program with sizes that depend on the data.
_CAN_SAVE_LOOPS = torch.__version__ >= "2.13"


class ExportedKernels(Kernels):
    def forward(
        self, x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        wide = torch.float64 if weight.dtype == torch.float64 else torch.float32
        safe = x._checked_if_exported()
        out = _shaped(_sums(safe.offsets, safe.indices, cast(safe.values, wide), weight), x)
        if alpha != 1:
            out = out * alpha
        if bias is not None:
            out = out + (cast(bias, wide) if beta == 1 else cast(bias, wide) * beta)
        return cast(out, weight.dtype)

    def quantized_forward(
        self, x: SparseBatch, weight: QuantizedWeight, bias: Tensor | None
    ) -> Tensor:
        safe = x._checked_if_exported()
        offsets, indices, values = safe.offsets, safe.indices, safe.values.detach()
        codes, scales = weight.parts()
        scales = scales.index_select(0, indices)
        of_codes = _sums(offsets, indices, values * scales[:, 0], codes)
        rows = row_of_each_entry(offsets, x.nnz)
        out = _shaped(
            of_codes + add_up(values * scales[:, 1], rows, offsets.shape[0] - 1)[:, None], x
        )
        return out if bias is None else out + bias

    def copies(self, x: SparseBatch) -> tuple[Tensor, ...]:
        return x.offsets, x.indices, x.values


def _shaped(sums: Tensor, x: SparseBatch) -> Tensor:
    if is_for(Runtime.MLIR):  # bad offsets spoil every row, and not only the first
        sums = torch.where(traced.has_sound_offsets(x.offsets, x.nnz), sums, torch.nan)
    return sums if len(x.shape) == 2 else sums.view(*x.shape[:-1], sums.shape[1])


def _sums(offsets: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """In the type of the values, which may be wider than the table's."""
    if is_for(Runtime.ONNX):
        return sum_rows(offsets, indices, values, table)  # type: ignore[no-any-return]
    if is_for(Runtime.MLIR):
        return _by_index_add(offsets, indices, values, table)
    if table.dtype == values.dtype:
        return _bags(offsets, indices, values, table)
    if _CAN_SAVE_LOOPS:
        return _in_chunks(offsets, indices, values, table)
    return _by_index_add(offsets, indices, values, table)


def _bags(offsets: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    return embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def _by_index_add(offsets: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    terms = table.index_select(0, indices).to(values.dtype) * values[:, None]
    count, rows = offsets.shape[0] - 1, row_of_each_entry(offsets, indices.shape[0])
    return terms.new_zeros((count, terms.shape[1])).index_add(0, rows, terms)


def _in_chunks(offsets: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """embedding_bag would sum in the table's type, so a chunk of its rows at a time is widened."""
    nnz, count = indices.shape[0], offsets.shape[0] - 1
    size = count + torch.sym_min(nnz + 2, _LEAST_CHUNK)  # each chunk costs a pass over the output
    columns, factors, table = pad(indices, (0, 1)), pad(values, (0, 1)).detach(), table.detach()
    ends = pad(offsets, (0, 1), value=2**62)  # one more row takes what lies past the last entry

    # The loop can close over tensors, but not over sizes that depend on the data.
    last, places = offsets[-1].clone(), torch.arange(size, device=offsets.device)

    def add_chunk(start: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        size, entries = places.shape[0], (places + start).minimum(last)
        rows = table.index_select(0, columns.index_select(0, entries)).to(sums.dtype)
        bags = _bags((ends - start).clamp(0, size), places, factors.index_select(0, entries), rows)
        return start + size, sums + bags[:-1]

    first = (offsets.new_zeros(()), factors.new_zeros((count, table.shape[1])))
    sums: Tensor = torch.while_loop(lambda start, _: start < last, add_chunk, first)[1]
    return sums


@torch.library.custom_op("sparse_linear::sum_rows", mutates_args=())
def sum_rows(offsets: Tensor, indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """Stands for the nodes that _onnx.py writes."""
    return _by_index_add(offsets, indices, values, table)


sum_rows.register_fake(
    lambda offsets, indices, values, table: values.new_empty((offsets.shape[0] - 1, table.shape[1]))
)
