"""SampledLinear: an output layer for very many classes."""

from __future__ import annotations

from typing import Any, Literal, cast, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparse_linear._batch import SparseBatch
from sparse_linear._batch.conversion import Input
from sparse_linear._core import streams
from sparse_linear._core.private import is_exporting
from sparse_linear._core.slots import memory_of
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.base import Layer
from sparse_linear._sampled.addmm import sampled_addmm
from sparse_linear._sampled.losses import loss_of
from sparse_linear._sampled.topk import topk

torch.fx.wrap("sampled_addmm")

Reduction = Literal["mean", "sum", "none"]


class SampledLinear(Layer):
    """An `nn.Linear` that can compute only the outputs asked for: `logits = h @ weight.T + bias`.

    Its parameters have `nn.Linear`'s shapes and initial values, so each loads the other's
    checkpoints. `head.weight = layer.weight` ties it to a SparseLinear of the opposite sizes.

    Args:
        in_features: the width of the dense input.
        out_features: the number of classes.
        bias: whether to learn a bias.
        device: where the parameters are made.
        dtype: their type.
        sparse_grad: give the weight and the bias COO gradients that have only the classes which
            were used. `head(h)` and the exact losses use them all, and give dense gradients.

    Example:
        >>> head = sl.SampledLinear(16, 100_000)
        >>> h, targets = torch.randn(2, 16), torch.tensor([7, 99_000])
        >>> head.cross_entropy(h, targets, negatives=500).backward()
        >>> head.topk(h, 3).indices.shape
        torch.Size([2, 3])
    """

    _ROW_SPARSE = ("weight", "bias")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, sparse_grad)
        check_extent(self.out_features, "features")
        self._make_parameters((self.out_features, self.in_features), bias, device, dtype)
        self.reset_parameters()

    def _set_features(self, count: int) -> None:
        self.out_features = count

    def reset_parameters(self) -> None:
        """Draws what `nn.Linear` would from the same seed."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    @overload
    def forward(self, h: Tensor, at: None = None) -> Tensor: ...

    @overload
    def forward(self, h: Tensor, at: Input) -> SparseBatch: ...

    def forward(self, h: Tensor, at: Input | None = None) -> Tensor | SparseBatch:
        """All the logits, or those at the stored positions of `at`, as `sl.sampled_addmm` gives.

        Args:
            h: a dense tensor, `(..., in_features)`.
            at: None, or a sparse matrix, `(..., out_features)`, whose values are not used.
        """
        if at is not None:
            self._check_wrapper()
            return sampled_addmm(self.bias, h, self.weight, at, sparse_grad=self.sparse_grad)
        logits = nn.functional.linear(h, self.weight, self.bias)
        if not is_compiling():
            for parameter in self.parameters():
                streams.note_if_capturing(memory_of(parameter))
        return logits

    def cross_entropy(
        self,
        h: Tensor,
        targets: Any,
        *,
        negatives: int | None = None,
        frequencies: Any = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """`F.cross_entropy` of the logits, which are never all held at once.

        Args:
            h: `(..., in_features)`.
            targets: class ids of shape `(...)`, where -100 ignores a row. Or a sparse matrix,
                `(..., out_features)`, of probabilities or counts.
            negatives: the number of classes to draw for the batch, from PyTorch's CPU generator.
                They stand in for the classes that are not a row's targets. None uses every class.
            frequencies: a positive number for each class, to which its chance of being drawn is
                proportional. By default all are equally likely. A Series, a dict or the result of
                `value_counts()` is read by its labels, which are class ids. Pass the same tensor,
                array or Series on each call, so that it is read only once.
            reduction: "mean" over the rows that are not ignored, "sum", or "none".
        """
        return loss_of(self, h, targets, negatives, frequencies, reduction, is_binary=False)

    def binary_cross_entropy(
        self,
        h: Tensor,
        targets: Any,
        *,
        negatives: int | None = None,
        frequencies: Any = None,
        reduction: Reduction = "mean",
        pos_weight: Tensor | float | None = None,
    ) -> Tensor:
        """`F.binary_cross_entropy_with_logits`, with the arguments of `cross_entropy`.

        Targets are from 0 to 1, and a label that is repeated counts once. `pos_weight`
        multiplies the loss of the positive labels, and is one number or one for each class.

        With `negatives`, the loss and its gradients are unbiased estimates of the exact ones. The
        mean is over rows and classes. `reduction="none"` gives a dense `(..., out_features)`, and
        cannot be sampled.
        """
        options = negatives, frequencies, reduction, pos_weight
        return loss_of(self, h, targets, *options, is_binary=True)

    def topk(self, h: Tensor, k: int, *, exclude: Input | None = None) -> torch.return_types.topk:
        """The `k` largest logits of each row and their classes, as `torch.topk` gives them.

        Args:
            h: a dense tensor, `(..., in_features)`.
            k: how many classes to give for each row.
            exclude: a sparse matrix, `(..., out_features)`, whose non-zero positions are left out.
                It is an error if that leaves a row fewer than `k` classes.
        """
        if exclude is None and is_compiling() and is_exporting():
            return cast(Tensor, self(h)).topk(k)
        self._check_wrapper()
        return topk(self, h, k, exclude)
