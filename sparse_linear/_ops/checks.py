"""The checks that the products and the layers share."""

import torch
from torch import Tensor

from sparse_linear._core.arguments import WEIGHT_TYPES
from sparse_linear._core.private import is_jit_tracing
from sparse_linear._core.slots import settle, traced_ids


def check_dense(name: str, tensor: object, advice: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        got = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a dense tensor, but is {got}. {advice}")


def check_dtype(name: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in WEIGHT_TYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, but is {dtype}")


def check_weight(weight: Tensor, dimensions: str, order: str) -> None:
    check_dense("weight", weight, order)
    check_dtype("weight", weight.dtype)
    if weight.dim() != 2:
        raise ValueError(f"weight must be {dimensions}, but has shape {tuple(weight.shape)}")


def check_input(shape: torch.Size, values: Tensor, weight: Tensor) -> None:
    features, width = weight.shape
    if not shape or shape[-1] != features:
        advice = "Encode it with the vocabulary or categories that the layer was built for."
        if len(shape) == 2 and shape[0] == features:
            advice = "It looks transposed: rows must be samples, so pass x.T."
        elif shape and shape[-1] == width:
            advice += " If the weight is transposed, as nn.Linear's is, pass weight.T."
        raise ValueError(
            f"the input has {shape[-1] if shape else 'no'} features (shape {tuple(shape)}), but "
            f"the weight expects {features}. {advice}"
        )
    if values.device != weight.device:
        raise device_error("input", values, weight)


def autocast_type(weight: Tensor) -> torch.dtype | None:
    device = weight.device.type
    # PyTorch 2.11 cannot compile the question, so the usual devices are spared it.
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if weight.dtype == torch.float64 or not is_available:
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def device_error(name: str, tensor: Tensor, weight: Tensor) -> ValueError:
    return ValueError(
        f"the {name} is on {tensor.device} but the weight is on {weight.device}. "
        f"Move it with .to('{weight.device}')."
    )


def note_if_traced(*parameters: Tensor | None) -> None:
    """A module from torch.jit.trace keeps them, and reads them from C++."""
    if not torch.compiler.is_compiling() and is_jit_tracing():
        for parameter in parameters:
            settle(parameter, "torch.jit.trace")
            traced_ids.add(id(parameter))
