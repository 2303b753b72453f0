"""PyTorch's embedding tables, on the product and the gradient of SparseLinear."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sparse_linear._core.private import not_compiled, running_data_parallel
from sparse_linear._core.slots import slots
from sparse_linear._layers.base import RowSparseModule
from sparse_linear._layers.linear import Registered
from sparse_linear._ops.lookup import embedding, embedding_bag, rows_of_ids, sums_of_bags

torch.fx.wrap("embedding")
torch.fx.wrap("embedding_bag")


class Table(RowSparseModule):
    _ROW_SPARSE = ("weight",)

    sparse: bool
    padding_idx: int | None

    if not TYPE_CHECKING:
        weight = Registered("weight")

    def _weights_with_sparse_gradients(self) -> list[Tensor]:
        return self._row_sparse_parameters() if self.sparse else []

    def _wants_coo(self) -> bool:
        """Our optimizers are faster without it, but a wrapper has been told to expect it."""
        if not self.sparse or torch.compiler.is_compiling():
            return self.sparse
        return id(self.weight) not in slots or running_data_parallel() is not None

    def _initialize_rows(self, rows: Tensor, generator: torch.Generator | None = None) -> None:
        nn.init.normal_(rows, generator=generator)

    def _set_features(self, count: int) -> None:
        self.num_embeddings = count

    def reset_parameters(self) -> None:
        """Draws from the standard normal distribution, and zeroes the padding row."""
        if self._last_call is None:
            super().reset_parameters()  # type: ignore[misc]
        else:
            self._last_call.initialize(self.weight, self._initialize_rows, self.padding_idx)

    @not_compiled
    def _sharded(self, look_up: Any, ids: Tensor, *arguments: Any) -> Tensor:
        before = self._last_call
        product = functools.partial(before.make_next, self, is_lookup=True)
        try:
            return look_up(ids, self.weight, *arguments, product)  # type: ignore[no-any-return]
        except Exception:
            if self._last_call is before:  # the other ranks are waiting, and must raise too
                with contextlib.suppress(TypeError):
                    product(None)
            raise


class Embedding(Table, nn.Embedding):
    """`nn.Embedding`, whose step under `sl.optim` costs only the rows that were looked up.

    It takes the arguments of `nn.Embedding`, and has the same results and state dict. With
    `max_norm` or `scale_grad_by_freq` it runs PyTorch's own code, at PyTorch's cost.

    Example:
        >>> table = sl.Embedding(100_000, 16, padding_idx=0)
        >>> optimizer = sl.optim.AdamW(table.parameters(), updates="deferred")
        >>> table(torch.tensor([[3, 7, 0]])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.pending_steps(table.weight)
        1
    """

    def forward(self, input: Tensor) -> Tensor:
        """The row for each id of `input`, which may be a nested tensor."""
        if self._last_call is not None:
            return self._sharded(rows_of_ids, input, self.padding_idx, False)
        options = (self.max_norm, self.norm_type, self.scale_grad_by_freq, self._wants_coo())
        return embedding(input, self.weight, self.padding_idx, *options)


class EmbeddingBag(Table, nn.EmbeddingBag):
    """`nn.EmbeddingBag`, whose step under `sl.optim` costs only the rows that were looked up.

    It takes the arguments of `nn.EmbeddingBag`, and has the same results and state dict. With
    `mode="max"`, `max_norm` or `scale_grad_by_freq` it runs PyTorch's own code, at PyTorch's cost.

    Example:
        >>> table = sl.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [2.0], [6.0]]))
        >>> table(torch.tensor([0, 1, 2]), offsets=torch.tensor([0, 1]))
        tensor([[1.],
                [4.]])
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """A row for each bag. `input`, `offsets` and `per_sample_weights` are as in PyTorch."""
        rest = (per_sample_weights, self.include_last_offset, self.padding_idx)
        if self._last_call is not None:
            return self._sharded(sums_of_bags, input, offsets, self.mode, False, *rest)
        options = (self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode)
        return embedding_bag(input, self.weight, offsets, *options, self._wants_coo(), *rest)


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


@functools.cache
def our_class_for(kind: type) -> Any:
    """For another package's subclass, one in which its `super().forward` is ours."""
    ours = Embedding if issubclass(kind, nn.Embedding) else EmbeddingBag
    if issubclass(kind, ours) or kind in ours.__bases__:
        return kind if issubclass(kind, ours) else ours

    def reduce(table: Any, protocol: int) -> tuple[Any, ...]:
        return ConvertedTable, (kind,), table.__getstate__()

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, ours), members)


class ConvertedTable:
    """What a pickle calls for a table of such a class, which has no name to be found by."""

    def __new__(cls, kind: type) -> Any:
        return object.__new__(our_class_for(kind))
