"""Triton kernels that work row by row: RMSNorm, RoPE, SwiGLU and cross-entropy. All compute in fp32.

No kernel is specialized on the number of tokens, so each is compiled once for a model.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

NUMBERS_AT_ONCE = 2048


def power_of_2(size: int) -> int:
    """The first that is at least `size`. Triton's blocks have such sizes."""
    return 1 << (size - 1).bit_length()


@triton.jit
def _rows_of(count: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _norm(
    out: tl.tensor,
    inputs: tl.tensor,
    added: tl.tensor | None,
    gain: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, is_real = _rows_of(count, WIDTH, PADDED, ROWS)
    places = rows * WIDTH + columns
    values = tl.load(inputs + places, is_real, 0.0)
    if added is not None:
        values = (values.to(tl.float32) + tl.load(added + places, is_real, 0.0).to(tl.float32)).to(values.dtype)
        tl.store(inputs + places, values, is_real)
    wide = values.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + eps)
    gains = tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + rows // PARTS * OUT_STRIDE + rows % PARTS * WIDTH + columns, unit * gains, is_real)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    grad: tl.tensor,
    inputs: tl.tensor,
    added: tl.tensor | None,
    normed: tl.tensor | None,
    gain: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, is_real = _rows_of(count, WIDTH, PADDED, ROWS)
    places = rows * WIDTH + columns
    wide = tl.load(inputs + places, is_real, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + eps)
    unit, gains = wide * inverse_rms, tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    scaled = tl.load(grad + places, is_real, 0.0).to(tl.float32) * gains
    found = (scaled - unit * (tl.sum(scaled * unit, 1)[:, None] / WIDTH)) * inverse_rms
    if added is not None:
        found += tl.load(added + places, is_real, 0.0).to(tl.float32)
    tl.store(grad + places, found, is_real)
    if normed is not None:
        tl.store(normed + places, unit * gains, is_real)


def _norm_layout(inputs: Tensor, width: int) -> tuple[tuple[int], int, tuple[int, int, int], int]:
    """The grid, the rows, the kernel's last three arguments, and its warps."""
    count, padded = inputs.numel() // width, power_of_2(width)
    rows = max(1, NUMBERS_AT_ONCE // padded)
    return (-(-count // rows),), count, (width, padded, rows), 4 if padded <= NUMBERS_AT_ONCE else 8


def norm(inputs: Tensor, gain: Tensor, eps: float, added: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """RMSNorm of each part of a row that is as wide as the gain. `added` is first added to the inputs, in place.

    Only `out` may be some columns of a wider matrix.
    """
    out, width = torch.empty_like(inputs) if out is None else out, gain.shape[0]
    grid, count, sizes, warps = _norm_layout(inputs, width)
    _norm[grid](out, inputs, added, gain, count, eps, out.stride(0), out.shape[1] // width, *sizes, num_warps=warps)
    return out


def norm_backward(
    grad: Tensor, inputs: Tensor, gain: Tensor, eps: float, added: Tensor | None = None, normed: Tensor | None = None
) -> None:
    """Turn `grad` into the gradient of the inputs, plus `added`. The norm's output is written again into `normed`."""
    grid, count, sizes, warps = _norm_layout(inputs, gain.shape[0])
    _norm_backward[grid](grad, inputs, added, normed, gain, count, eps, *sizes, num_warps=warps)


@triton.jit(do_not_specialize=["direction"])
def _rope(
    joined: tl.tensor,
    turns: tl.tensor,
    direction: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    cosines = tl.load(turns + token * 2 * HALF + columns, columns < HALF, 0.0)
    sines = tl.load(turns + token * 2 * HALF + HALF + columns, columns < HALF, 0.0) * direction
    places, is_real = joined + token * STRIDE + heads * 2 * HALF + columns, (heads < HEADS) & (columns < HALF)
    first, second = tl.load(places, is_real, 0.0).to(tl.float32), tl.load(places + HALF, is_real, 0.0).to(tl.float32)
    tl.store(places, first * cosines - second * sines, is_real)
    tl.store(places + HALF, second * cosines + first * sines, is_real)


def rope(joined: Tensor, turns: Tensor, heads: int, *, backward: bool = False) -> None:
    """Turn each row's first `heads` heads in place. A row of `turns` has its cosines, and then its sines."""
    (tokens, stride), half = joined.shape, turns.shape[1] // 2
    _rope[(tokens,)](joined, turns, -1.0 if backward else 1.0, stride, heads, half, power_of_2(heads), power_of_2(half))


@triton.jit
def _swiglu(
    wide: tl.tensor, activated: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACK: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, outputs, is_real = wide + token * 2 * WIDTH + columns, activated + token * WIDTH + columns, columns < WIDTH
    gate, up = tl.load(gates, is_real, 0.0).to(tl.float32), tl.load(gates + WIDTH, is_real, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACK:
        grad = tl.load(outputs, is_real, 0.0).to(tl.float32)
        tl.store(gates, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), is_real)
        tl.store(gates + WIDTH, grad * gate * sigmoid, is_real)
    tl.store(outputs, gate * sigmoid * up, is_real)


def swiglu(wide: Tensor, grad: Tensor | None = None) -> Tensor:
    """Of rows that have the gate's outputs and then the others.

    With the result's gradient, `wide` becomes its own gradient, and the result is written over `grad`.
    """
    tokens, width = wide.shape[0], wide.shape[1] // 2
    activated = wide.new_empty(tokens, width) if grad is None else grad
    _swiglu[(tokens, -(-width // 1024))](wide, activated, width, 1024, grad is not None)
    return activated


@triton.jit
def _cross_entropy(
    losses: tl.tensor,
    logits: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor | None,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    largest, total = -1e30, 0.0
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < SIZE, -float("inf")).to(tl.float32)
        earlier, largest = largest, tl.maximum(largest, tl.max(values))
        total = total * tl.exp(earlier - largest) + tl.sum(tl.exp(values - largest))
    log_total, row_weight = tl.log(total), 0.0
    first, last = tl.load(starts + row), tl.load(starts + row + 1)
    for target in range(first, last):
        tl.store(losses + target, largest - tl.load(logits + tl.load(tokens + target)).to(tl.float32) + log_total)
        if weights is not None:
            row_weight += tl.load(weights + target)
    if weights is not None:
        tl.debug_barrier()  # Another thread may still have to read a target's logit.
        for start in range(0, SIZE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(logits + columns, columns < SIZE, 0.0).to(tl.float32)
            grad = tl.exp(values - largest - log_total) * row_weight
            for target in range(first, last):
                grad -= tl.where(columns == tl.load(tokens + target), tl.load(weights + target), 0.0)
            tl.store(logits + columns, grad, columns < SIZE)


def cross_entropy(logits: Tensor, target_rows: Tensor, tokens: Tensor, weights: Tensor | None) -> Tensor:
    """Each target's loss. With `weights`, the logits become the gradient of the weighted sum."""
    (rows, size), device = logits.shape, logits.device
    starts = torch.searchsorted(target_rows, torch.arange(rows + 1, device=device), out_int32=True)
    losses, block = torch.empty(len(tokens), device=device), min(8192, power_of_2(size))
    with torch.cuda.device_of(logits):
        # A slice's address may be aligned or not, and each kind would be compiled. A copy's always is.
        tokens = tokens.to(torch.int32, copy=True)
        _cross_entropy[(rows,)](losses, logits, starts, tokens, weights, size, block, num_warps=8)
    return losses
