"""Stochastic rounding of a 16-bit weight: the definition of csrc/core/optim/rounding.h."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_DROPPED_BITS = {torch.float16: 0x1FFF, torch.bfloat16: 0xFFFF}
_LEAST_NORMAL_FLOAT16 = 2.0**-14


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _WORD
    bits = (bits ^ (bits >> 15)) * 0x846CA68B & _WORD
    return bits ^ (bits >> 16)


def count_after(step: int, weight: Tensor) -> int:
    """A float32 count sticks at 2^24, and the random bits with it, so it goes back a little."""
    return 2**24 - 2**16 if step > 2**24 and weight.dtype in _DROPPED_BITS else step


def rounded(values: Tensor, weight: Tensor, rows: Tensor | slice, step: int) -> Tensor:
    """Each new value of these rows becomes a neighbour of the weight's type, right on average."""
    if (dropped := _DROPPED_BITS.get(weight.dtype)) is None:
        return values
    device, width = values.device, weight.shape[1:].numel()
    row_ids = torch.arange(len(weight), device=device) if isinstance(rows, slice) else rows
    positions = row_ids[:, None] * width + torch.arange(width, device=device)
    key = _scramble(torch.full((), step, device=device))
    noise = (_scramble(positions + key & _WORD) & dropped).int().view(values.shape)

    magnitude = values.abs()
    # Subnormal float16 values are as far apart as those just above the least normal one.
    is_subnormal = (magnitude < _LEAST_NORMAL_FLOAT16) & (weight.dtype == torch.float16)
    lift = is_subnormal.float() * _LEAST_NORMAL_FLOAT16
    bits = (magnitude + lift).view(torch.int32) + noise & ~dropped
    return torch.where(
        values.isfinite(), (bits.view(torch.float32) - lift).copysign(values), values
    )
