"""The registered ops, their fakes, and autograd.

An op takes its tensors as one list, `operands`: its own leading ones, then the content bias, and then the tables, the
position biases and the index maps, each with one entry an axis. `Setting` travels as two lists of numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.attention import layout
from ranvier.attention.arguments import Positions
from ranvier.attention.positions import Setting, table_rows
from ranvier.runtime import backends, checks, ops


def _numbers(setting: Setting) -> tuple[list[int], list[float]]:
    sizes = [int(setting.ratio), int(setting.causal), setting.prefix, *setting.q_grid, *setting.k_grid]
    return sizes, [setting.scale, setting.rel_scale, setting.dropout]


def _setting(sizes: Sequence[int], factors: Sequence[float]) -> Setting:
    middle = (len(sizes) + 3) // 2
    q_grid, k_grid = tuple(sizes[3:middle]), tuple(sizes[middle:])
    return Setting(q_grid, k_grid, bool(sizes[0]), sizes[2], factors[0], factors[1], bool(sizes[1]), factors[2])


def _flatten(positions: Positions) -> list[Tensor | None]:
    return [positions.content_bias, *positions.tables, *positions.position_biases, *positions.indices]


def _positions(operands: Sequence[Any]) -> Positions:
    axes = len(operands) // 3
    return Positions(operands[1 : 1 + axes], operands[1 + 2 * axes :], operands[0], operands[1 + axes : 1 + 2 * axes])


def _gradient_fakes(operands: Sequence[Any], needs: Sequence[bool], leading: int) -> list[Tensor]:
    """The first `leading` operands are (batch, heads, tokens, d), and their gradients follow their layouts."""
    return [
        layout.rows_like(operand, operand.shape[3]) if position < leading else operand.new_empty(operand.shape)
        for position, operand in enumerate(operands)
        if needs[position]
    ]


def _wanted(grads: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    return [grad for grad, needed in zip(grads, needs, strict=False) if needed and grad is not None]


def _spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining) if needed else None for needed in needs]


def _attention_results(
    operands: Sequence[Any], sizes: Any, factors: Any, backend: str, choose: Any = layout.choose
) -> list[Tensor]:
    """The output, and what the backward pass keeps: the softmax's statistics and, on a GPU, the terms and codes."""
    q, k, v, mask = operands[:4]
    batch, heads, queries, _ = q.shape
    rows, k_grid = layout.round_up(queries, 16), sizes[(len(sizes) + 3) // 2 :]
    statistics = 2 if backend == "numba" or (mask is not None and mask.dtype != torch.bool) else 1
    results = [
        layout.rows_like(q, v.shape[3]),
        q.new_empty((batch * heads, statistics, rows), dtype=checks.working_dtype(q)),
    ]
    if backend == "triton" and len(k_grid) > 1:
        chosen, dtype = choose(tuple(k_grid)), layout.term_dtype(q.dtype)
        results.append(q.new_empty((batch * heads, rows * chosen.columns), dtype=dtype))
        if not chosen.patches:
            results.append(q.new_empty((1 if dtype == q.dtype else 2, k.shape[2], chosen.columns), dtype=dtype))
    return results


def _replayable(operands: Sequence[Any], sizes: Sequence[int], backend: str) -> bool:
    """Whether the passes only allocate and launch, as they do on runs of keys with no operand to split or shift.

    A mask's gradient is the exception. Patches free memory on the way, and their kernels outlast the host anyway.
    """
    axes = (len(sizes) - 3) // 2
    if backend != "triton" or axes == 1 or operands[0].dtype.itemsize != 2:
        return False
    for bias in (operands[5], *operands[6 + axes : 6 + 2 * axes]):
        if bias is not None:
            return False
    return not layout.chosen(tuple(sizes[-axes:])).patches


def _forward_pass(operands: Sequence[Any], sizes: Any, factors: Any, backend: str) -> list[Tensor]:
    results = _attention_results(operands, sizes, factors, backend, layout.chosen)
    backends.kernels(__package__, backend).attention_forward(
        *operands[:5], _positions(operands[5:]), _setting(sizes, factors), *results
    )
    return results


def _backward_pass(tensors: Sequence[Any], needs: Any, sizes: Any, factors: Any, backend: str) -> list[Tensor]:
    """`tensors` holds the operands, the output's gradient and the results."""
    positions, (grad, *results) = _positions(tensors[5 : len(needs)]), tensors[len(needs) :]
    grads = backends.kernels(__package__, backend).attention_backward(
        *tensors[:5], positions, _setting(sizes, factors), grad, needs, *results
    )
    return _wanted(grads, needs)


@ops.register(_attention_results)
def relative_attention_forward(
    operands: Sequence[Tensor | None], sizes: Sequence[int], factors: Sequence[float], backend: str
) -> list[Tensor]:
    """The leading operands are q, k, v, the mask and the dropout seed."""
    arguments = operands, tuple(sizes), tuple(factors), backend
    if _replayable(operands, sizes, backend):
        return backends.kernels(__package__, backend).replay.run(_forward_pass, *arguments)
    return _forward_pass(*arguments)


@ops.register(lambda operands, results, grad, needs, *_: _gradient_fakes(operands, needs, 3))
def relative_attention_backward(
    operands: Sequence[Tensor | None],
    results: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
    sizes: Sequence[int],
    factors: Sequence[float],
    backend: str,
) -> list[Tensor]:
    """The gradients of the operands that `needs` marks."""
    arguments = (*operands, grad, *results), tuple(needs), tuple(sizes), tuple(factors), backend
    if not needs[3] and _replayable(operands, sizes, backend):
        return backends.kernels(__package__, backend).replay.run(_backward_pass, *arguments)
    return _backward_pass(*arguments)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: Setting, backend: str, *operands: Tensor | None) -> Tensor:
        (ctx.sizes, ctx.factors), ctx.backend, ctx.count = _numbers(setting), backend, len(operands)
        results = relative_attention_forward(operands, ctx.sizes, ctx.factors, backend)
        ctx.save_for_backward(*operands, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("relative_attention")
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, results = saved[: ctx.count], saved[ctx.count :]
        grads = relative_attention_backward(operands, results, grad, needs, ctx.sizes, ctx.factors, ctx.backend)
        return None, None, *_spread(grads, needs)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Positions,
    mask: Tensor | None,
    seed: Tensor | None,
    setting: Setting,
    backend: str,
) -> Tensor:
    return ops.apply(_Attention, setting, backend, q, k, v, mask, seed, *_flatten(positions))


def _logits_result(operands: Sequence[Any], *_: Any) -> Tensor:
    q, k = operands[:2]
    return q.new_empty((*q.shape[:3], k.shape[2]))


@ops.register(_logits_result)
def relative_logits_forward(
    operands: Sequence[Tensor | None], sizes: Sequence[int], factors: Sequence[float], backend: str
) -> Tensor:
    """The leading operands are q, k and the hidden pairs."""
    out = _logits_result(operands)
    kernels = backends.kernels(__package__, backend)
    kernels.logits_forward(*operands[:3], _positions(operands[3:]), _setting(sizes, factors), out)
    return out


@ops.register(lambda operands, grad, needs, *_: _gradient_fakes(operands, needs, 2))
def relative_logits_backward(
    operands: Sequence[Tensor | None],
    grad: Tensor,
    needs: Sequence[bool],
    sizes: Sequence[int],
    factors: Sequence[float],
    backend: str,
) -> list[Tensor]:
    kernels = backends.kernels(__package__, backend)
    grads = kernels.logits_backward(*operands[:2], _positions(operands[3:]), _setting(sizes, factors), grad, needs)
    return _wanted(grads, needs)


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: Setting, backend: str, *operands: Tensor | None) -> Tensor:
        (ctx.sizes, ctx.factors), ctx.backend = _numbers(setting), backend
        ctx.save_for_backward(*operands[:2], None, *operands[3:])
        return relative_logits_forward(operands, ctx.sizes, ctx.factors, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("relative_logits")
        needs = ctx.needs_input_grad[2:]
        grads = relative_logits_backward(ctx.saved_tensors, grad, needs, ctx.sizes, ctx.factors, ctx.backend)
        return None, None, *_spread(grads, needs)


def logits(q: Tensor, k: Tensor, positions: Positions, hidden: Tensor | None, setting: Setting, backend: str) -> Tensor:
    return ops.apply(_Logits, setting, backend, q, k, hidden, *_flatten(positions))


@ops.register(lambda logits, *_: logits.new_empty(logits.shape))
def add_relative_terms(
    logits: Tensor, terms: Sequence[Tensor], hidden: Tensor | None, sizes: Sequence[int], backend: str
) -> Tensor:
    out = logits.new_empty(logits.shape)
    backends.kernels(__package__, backend).add_terms(logits, terms, hidden, _setting(sizes, _NO_FACTORS), out)
    return out


_NO_FACTORS = (1.0, 1.0, 0.0)


def _sums_results(grad: Tensor, dtypes: Sequence[int], sizes: Sequence[int], *_: Any) -> list[Tensor]:
    setting = _setting(sizes, _NO_FACTORS)
    return [
        grad.new_empty((*grad.shape[:-1], table_rows(False, queries, keys)), dtype=checks.FLOATS[dtype])
        for queries, keys, dtype in zip(setting.q_grid, setting.k_grid, dtypes, strict=True)
        if dtype >= 0
    ]


@ops.register(_sums_results)
def sum_relative_terms(grad: Tensor, dtypes: Sequence[int], sizes: Sequence[int], backend: str) -> list[Tensor]:
    """The transpose of `add_relative_terms`. `dtypes` number each axis's in `checks.FLOATS`, or are -1 to skip it."""
    results = _sums_results(grad, dtypes, sizes)
    sums = _spread(results, [dtype >= 0 for dtype in dtypes])
    backends.kernels(__package__, backend).sum_terms(grad, sums, _setting(sizes, _NO_FACTORS))
    return results


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: Setting, backend: str, *tensors: Any) -> Tensor:
        hidden, logits, *terms = tensors
        ctx.setting, ctx.backend, ctx.dtypes = setting, backend, [checks.FLOATS.index(term.dtype) for term in terms]
        return add_relative_terms(logits, terms, hidden, _numbers(setting)[0], backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[4:]
        dtypes = [dtype if needed else -1 for dtype, needed in zip(ctx.dtypes, needs, strict=True)]
        if not any(needs):
            sums = []
        elif torch.is_grad_enabled() and not torch.compiler.is_compiling():
            sums = _Sum.apply(ctx.setting, ctx.backend, dtypes, grad)
        else:
            sums = sum_relative_terms(grad, dtypes, _numbers(ctx.setting)[0], ctx.backend)
        return None, None, None, grad if ctx.needs_input_grad[3] else None, *_spread(sums, needs)


class _Sum(torch.autograd.Function):
    """The backward pass of `_Add`, and the other way about."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, backend: str, dtypes: list[int], grad: Tensor) -> tuple[Tensor, ...]:
        ctx.setting, ctx.backend, ctx.dtypes, ctx.shape, ctx.dtype = setting, backend, dtypes, grad.shape, grad.dtype
        return tuple(sum_relative_terms(grad, dtypes, _numbers(setting)[0], backend))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        setting, zero = ctx.setting, grads[0].new_zeros((), dtype=ctx.dtype)
        given = _spread(grads, [dtype >= 0 for dtype in ctx.dtypes])
        terms = [
            zero.expand(*ctx.shape[:-1], table_rows(False, queries, keys)) if grad is None else grad
            for grad, queries, keys in zip(given, setting.q_grid, setting.k_grid, strict=True)
        ]
        return None, None, None, add(zero.expand(ctx.shape), terms, None, setting, ctx.backend)


def add(logits: Tensor, terms: Sequence[Tensor], hidden: Tensor | None, setting: Setting, backend: str) -> Tensor:
    return ops.apply(_Add, setting, backend, hidden, logits, *terms)
