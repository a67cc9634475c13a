"""The gated RMS norm's CPU kernel: two passes over a group, the second from the cache."""

from typing import Any

from torch import Tensor

from ranvier.runtime import checks, control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.scan.arguments import strided

ROWS = 64

# Set by each launch.
NORM_FIRST = False


@staged
def _kernel(task, x, z, weight, grads, outputs, gate_grads, shares, eps, sizes, openings):
    rows, length, channels, size = sizes

    def load(tensor):
        pointer, strides = tensor
        start = pointer + (row // length * strides[0] + row % length * strides[1] + channel * strides[2])
        return xp.load(start, count, strides[2])

    def operands(opening):
        value, gate, scales = load(x), load(z) * opening, xp.load(weight + channel, count)
        grad = None if grads is None else load(grads)
        outer_grad = grad * gate if NORM_FIRST and grad is not None else grad
        return value, gate, scales, value if NORM_FIRST else value * gate, grad, outer_grad

    for row in control.loop(task * ROWS, xp.minimum(task * ROWS + ROWS, rows)):
        for group in control.loop(0, channels // size):
            squares, overlap = control.Cell(xp.full(0.0)), control.Cell(xp.full(0.0))
            for column in control.loop(0, size, xp.LANES):
                channel, count = group * size + column, size - column
                xp.store(openings + column, opening := xp.sigmoid(load(z)))
                _, _, scales, inner, _, outer_grad = operands(opening)
                squares.value += inner * inner
                if grads is not None:
                    overlap.value += outer_grad * scales * inner
            factor = 1.0 / xp.sqrt(xp.sum(squares.value) / size + eps)
            mean_overlap = xp.sum(overlap.value) * factor / size
            for column in control.loop(0, size, xp.LANES):
                channel, count, opening = group * size + column, size - column, xp.load(openings + column)
                value, gate, scales, inner, grad, outer_grad = operands(opening)
                normal = inner * factor
                if grads is None:
                    result = normal * scales * gate if NORM_FIRST else normal * scales
                else:
                    inner_grad = (outer_grad * scales - normal * mean_overlap) * factor
                    result = inner_grad if NORM_FIRST else inner_grad * gate
                if gate_grads is not None:
                    gate_grad = grad * normal * scales if NORM_FIRST else inner_grad * value
                    slope = opening + gate * (1.0 - opening)
                    xp.store(gate_grads + (row * channels + channel), gate_grad * slope, count)
                if outputs is not None:
                    xp.store(outputs + (row * channels + channel), result, count)
                if shares is not None:
                    share = shares + (task * channels + channel)
                    xp.store(share, xp.fma(outer_grad, normal, xp.load(share, count)), count)


def normalise(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    size: int,
    norm_first: bool,
    *,
    outputs: Tensor | None,
    grad: Tensor | None = None,
    gate_grads: Tensor | None = None,
    sums: bool = False,
) -> Any:
    """As `gpu.normalise`."""
    (batch, length, channels), dtype = x.shape, checks.working_dtype(x, z, weight)
    tasks = ceil_div(batch * length, ROWS)
    shares = x.new_zeros((tasks, channels), dtype=dtype) if sums else None
    cpu.launch(
        _kernel,
        tasks,
        *(strided(x), strided(z), weight.contiguous(), strided(grad), outputs, gate_grads, shares, eps),
        *((batch * length, length, channels, size), cpu.Scratch(size + cpu.LANES, dtype)),
        dtype=dtype,
        parallel=x.numel() >= cpu.PARALLEL_WORK,
        NORM_FIRST=norm_first,
    )
    return shares
