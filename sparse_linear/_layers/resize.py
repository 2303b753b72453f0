"""Gives a layer more features, in the middle of training."""

import gc
import warnings
import weakref
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import Optimizer

from sparse_linear._core import streams
from sparse_linear._core.arguments import ORDINARY_TYPES
from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.private import coo_indices, coo_values, has_native_owner, not_compiled
from sparse_linear._core.slots import settle
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.base import RowSparseModule, as_size
from sparse_linear._layers.convert import check_optimizer
from sparse_linear._layers.hooks import before_any_step
from sparse_linear._ops.gradient import FactoredGradient

Module = TypeVar("Module", bound=nn.Module)

grown: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # by id


def resize(module: Module, num_features: int, *, optimizer: Optimizer | None = None) -> Module:
    """Adds rows to a layer's weight, in place, and returns the layer.

    The parameters stay the same objects. Old rows go on as they would have, and new ones start as
    a new layer's do. It costs a copy of the weight and its state, so grow by many rows at a time.

    Args:
        module: a SparseLinear, a SampledLinear, an Embedding or an EmbeddingBag of this package.
        num_features: the new number of input features, classes or ids, which cannot be fewer.
        optimizer: one whose state should grow now. Any other's grows at its next step.

    Example:
        >>> words, table = sl.Vocabulary(["cat", "dog"]), sl.Embedding(2, 8)
        >>> sl.resize(table, len(words.extend(["dog", "owl"])))
        Embedding(3, 8)
    """
    if not isinstance(module, RowSparseModule):
        raise TypeError(
            f"only this package's trainable layers can be resized, but got {type(module).__name__}."
            " sl.convert makes them from stock ones."
        )
    check_extent(count := as_size("num_features", num_features), "features")
    if optimizer is not None:
        check_optimizer(optimizer)
    if module._last_call is not None:
        raise ValueError(
            "a sharded layer cannot be resized. Load its checkpoint into one that is not sharded, "
            "resize that, and shard it."
        )
    if any(name not in module._parameters for name in module._ROW_SPARSE):
        raise ValueError("this layer's weight is computed. Remove its pruning or parametrization.")
    parameters = [p for p in module._row_sparse_parameters() if len(p) != count]
    for parameter in parameters:
        _check_can_grow(parameter, count)
    larger = [_with_rows(p, count) for p in parameters]
    module._set_features(count)
    for parameter, data in zip(parameters, larger, strict=True):
        module._initialize_rows(data[len(parameter) :])
        _replace_data(parameter, data)
    if grow_state not in before_any_step:
        before_any_step.append(grow_state)
    if optimizer is not None:
        grow_state(optimizer)
    return module


def _check_can_grow(parameter: Tensor, count: int) -> None:
    if count < len(parameter):
        raise ValueError(f"a layer of {len(parameter):,} features cannot shrink to {count:,}")
    settle(parameter, "resize()")
    if type(parameter) not in ORDINARY_TYPES:
        raise TypeError(f"a {type(parameter).__name__} cannot grow. Resize before you shard.")
    if has_native_owner(parameter):
        gc.collect()
        if has_native_owner(parameter):
            raise RuntimeError(
                "something still holds this weight at its old size: a DistributedDataParallel "
                "wrapper, a view, or a graph of autograd's. Delete that, resize, and make it again."
            )
    if streams.was_captured(parameter):
        warnings.warn(
            "a CUDA graph that was captured before resize() has this weight's old memory. Do not "
            "replay it, but capture it again.",
            stacklevel=3,
        )


def _refuse_old_gradient(_: object) -> NoReturn:
    raise RuntimeError("this output is from before sl.resize. Run its backward pass first.")


def _with_rows(tensor: Tensor, count: int, fill: Any = 0) -> Tensor:
    with torch.inference_mode(False):
        larger = on_huge_pages(tensor.detach().new_empty(count, *tensor.shape[1:]))
        larger[: len(tensor)], larger[len(tensor) :] = tensor.detach(), fill
    return larger


def _replace_data(parameter: Tensor, data: Tensor) -> None:
    gradient = None if parameter.grad is None else _larger_gradient(parameter.grad, len(data))
    parameter.grad = None
    if parameter.requires_grad:
        with torch.inference_mode(False):
            get_gradient_edge(parameter).node.register_prehook(_refuse_old_gradient)
    # A kept loss keeps autograd's note of the old shape, which only a change of type discards.
    parameter.data = data.new_empty(0, dtype=torch.complex64)
    parameter.data, parameter.grad = data, gradient
    grown[id(parameter)] = parameter


def _larger_gradient(gradient: Tensor, count: int) -> Tensor:
    shape = (count, *gradient.shape[1:])
    if type(gradient) is FactoredGradient and not gradient.is_written_out():
        terms = gradient.terms.copy()
        if terms.rows is not None or terms.factors:  # a GPU pads rows with the old count
            (row_ids,), values = rows = terms.as_rows()
            is_real = row_ids < len(gradient)
            terms.rows = rows._replace(row_ids=row_ids[is_real][None], values=values[is_real])
        terms.shape = shape
        return FactoredGradient(terms)
    if not gradient.is_sparse:
        return _with_rows(gradient[:], count)
    parts = coo_indices(gradient), coo_values(gradient)
    return torch.sparse_coo_tensor(*parts, shape, device=gradient.device, check_invariants=False)


@not_compiled
def grow_state(optimizer: Optimizer) -> None:
    """Before a step, since a fused kernel would overrun state of the old size."""
    for group in optimizer.param_groups:
        starts = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr")}
        for parameter in (p for p in group["params"] if id(p) in grown):
            state, count = optimizer.state.get(parameter, {}), len(parameter)
            for name, value in state.items():
                has_rows = isinstance(value, Tensor) and value.dim() > 0 and name != "col_var"
                if has_rows and len(value) < count and not (value.shape == (1,) and "step" in name):
                    state[name] = _with_rows(value, count, starts.get(name, 0))
