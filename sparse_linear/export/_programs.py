"""Flattens a model's sparse inputs, exports it, and converts the program."""

import importlib
import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_map_only  # until pytrees are public

from sparse_linear._batch.batch import PARTS, SparseBatch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._batch.runtime import Runtime, exporting_for
from sparse_linear.export._iree import ScattersApart

_STAND_IN_ENTRIES = 100  # the compilers take this as a hint of a request's size


def to_program(model: nn.Module, *example_inputs: Any) -> ExportedProgram:
    """Returns an `ExportedProgram`, for `torch.export.save` or for AOTInductor.

    A sparse input becomes three tensors: its int64 offsets, its int64 indices and its values.

    Args:
        model: the module to export.
        example_inputs: what its `forward` takes. One row is enough.

    Example:
        >>> program = sl.export.to_program(sl.SparseLinear(1000, 4), sl.one_hot([3], 1000))
        >>> offsets, indices = torch.tensor([0, 2, 3]), torch.tensor([7, 9, 4])
        >>> program.module()(offsets, indices, torch.ones(3)).shape
        torch.Size([2, 4])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is {type(model).__name__}")
    flat = _FlatModel(model, example_inputs)
    dynamic = [{0: Dim.AUTO} if tensor.dim() > 0 else None for tensor in flat.examples.values()]
    with _evaluating(model), sizes_not_specialized():
        program = torch.export.export(flat, tuple(flat.examples.values()), dynamic_shapes=dynamic)
    _warn_of_fixed_sizes(program)
    return program


def to_onnx(
    model: nn.Module, *example_inputs: Any, path: str | os.PathLike[str] | None = None
) -> Any:
    """Returns a `torch.onnx.ONNXProgram`, for ONNX Runtime. It needs the `onnx` extra.

    Args:
        model: the module to export.
        example_inputs: what its `forward` takes. One row is enough.
        path: where to save the model, if anywhere.

    Example:
        >>> program = sl.export.to_onnx(sl.SparseLinear(1000, 4), sl.one_hot([3], 1000))
        >>> [value.name for value in program.model.graph.inputs]
        ['input_offsets', 'input_indices', 'input_values']
    """
    _require("onnxscript", extra="onnx")
    from sparse_linear.export import _onnx

    with exporting_for(Runtime.ONNX):
        program = to_program(model, *example_inputs)
    with sizes_not_specialized():
        converted: Any = torch.onnx.export(
            program, dynamo=True, verbose=False, custom_translation_table=_onnx.TRANSLATIONS
        )
    _onnx.name_the_checks(converted.model)
    if path is not None:
        converted.save(path)
    return converted


def to_mlir(model: nn.Module, *example_inputs: Any, output_type: str = "torch") -> Any:
    """Returns a torch-mlir module, for IREE. It needs the `mlir` extra.

    Args:
        model: the module to export.
        example_inputs: what its `forward` takes. One row is enough.
        output_type: `"torch"`, `"linalg-on-tensors"` or another of torch-mlir's dialects.

    Example:
        >>> module = sl.export.to_mlir(sl.SparseLinear(1000, 4), sl.one_hot([3], 1000))
        >>> "func.func @main" in str(module)
        True
    """
    fx = _require("torch_mlir.fx", extra="mlir")
    with exporting_for(Runtime.MLIR), ScattersApart():
        program = to_program(model, *example_inputs)
    with sizes_not_specialized():
        return fx.export_and_import(program, output_type=output_type)


class _FlatModel(nn.Module):
    """The model, with a named tensor for each part of each input.

    A program is saved with its examples, so these have only the form of the caller's.
    """

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.examples: dict[str, Tensor] = {}
        tensors = (*model.parameters(), *model.buffers())
        default = torch.empty(0, device=tensors[0].device if tensors else None)
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), default)
        templates: list[Any] = []
        for name, value in zip(_names(model, inputs), inputs, strict=True):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                self.examples[name] = torch.zeros_like(_two_rows_or_more(value))
            elif isinstance(value, Tensor | SparseBatch) or sp.issparse(value):
                value = as_batch(cast(Input, value)).to(like.device, like.dtype)
                parts = zip(PARTS, _stand_in_parts(value), strict=True)
                self.examples |= {f"{name}_{part}": tensor for part, tensor in parts}
            elif not isinstance(value, bool | int | float | str | None):
                raise TypeError(
                    f"{name} must be a tensor, sparse or a constant, but is {type(value).__name__}"
                )
            templates.append(value)

        def forward(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            return self.model(*tree_map_only(Tensor, lambda _: next(remaining), templates))

        # Export names its inputs after the signature.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self.examples])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _warn_of_fixed_sizes(program: ExportedProgram) -> None:
    for node in program.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        if node.name not in program.graph_signature.user_inputs or example.is_floating_point():
            continue
        if example.dim() > 0 and str(example.shape[0]).isdigit():
            warnings.warn(
                f"the model fixes the first dimension of {node.name} at {example.shape[0]}. If it "
                "should vary, write x.shape[0] for len(x), which export takes to be a constant.",
                stacklevel=3,
            )


def _two_rows_or_more(x: Any) -> Any:
    """AOTInductor takes an example's size of 0 or 1 to be fixed, whatever export was told."""
    return x[[0, 0]] if len(x.shape) > 0 and len(x) == 1 else x


def _stand_in_parts(x: SparseBatch) -> tuple[Tensor, Tensor, Tensor]:
    if 0 in x.shape:
        raise ValueError(f"an example needs a row and a feature, but has shape {tuple(x.shape)}")
    if len(x.shape) > 1:
        x = _two_rows_or_more(x)
    offsets = torch.zeros_like(x.offsets, dtype=torch.int64)
    offsets[-1] = _STAND_IN_ENTRIES
    return offsets, offsets.new_zeros(_STAND_IN_ENTRIES), x.values.new_zeros(_STAND_IN_ENTRIES)


def _names(model: nn.Module, inputs: tuple[Any, ...]) -> Iterator[str]:
    signature = inspect.signature(model.forward)
    for name, value in signature.bind(*inputs).arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            yield from (f"{name}_{number}" for number in range(len(value)))
        else:
            yield name


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()  # this also brings deferred rows up to date
        for module in model.modules():
            stack.enter_context(getattr(module, "_being_exported", nullcontext)())
        yield


def _require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'this needs {module}. In sparse_linear\'s source folder, run: pip install ".[{extra}]"'
        ) from error


def sizes_not_specialized() -> AbstractContextManager[Any]:
    """Keeps export from taking an example's size of 0 or 1 to be fixed. Ends once it is public."""
    config = importlib.import_module("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]
