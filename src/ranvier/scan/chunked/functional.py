"""Mamba-2's scan and gated linear attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks
from ranvier.runtime.sharding import shardable
from ranvier.scan import packing, sharding
from ranvier.scan.chunked import ops, reference
from ranvier.scan.chunked.problem import MOST_KEYS, Operands, Options, operand_dtype


@shardable(sharding.ssd)
def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """Mamba-2's scan, with the arguments of mamba-ssm's `mamba_chunk_scan_combined`.

        step = clamp(softplus(dt + dt_bias), *dt_limit)
        state[t] = exp(step * A) * state[t - 1] + step * outer(x[t], B[t])
        y[t] = (state[t] @ C[t] + D * x[t]) * silu(z[t])

    Args:
        x: (batch, length, heads, channels).
        dt: (batch, length, heads).
        A: (heads,), usually negative.
        B: (batch, length, groups, states). Head i reads group `i // (heads // groups)`.
        C: Shaped as `B`.
        chunk_size: Ignored: it never changes the result.
        D: (heads,) or (heads, channels).
        z: Shaped as `x`.
        dt_bias: (heads,).
        initial_states: (sequences, heads, channels, states). The sequences are the batch, unless packed.
        seq_idx: (batch, length) integers. The state restarts from zero wherever they change.
        cu_seqlens: Packs sequences into a batch of 1: their offsets, from 0 to the length.
        dt_softplus: Whether to take the softplus.
        dt_limit: The least and the greatest step.
        return_final_states: Also return the state after the last step of each sequence.
        return_varlen_states: The same, but it needs `cu_seqlens`.

    Returns:
        `y`, shaped and typed as `x`; or a tuple of `y` and, for each flag that is set, the final states in at least
        float32.
    """
    checks.tensor("x", x, ndim=4)
    device = x.device
    batch, length, heads, channels = x.shape
    checks.tensor("dt", dt, device=device, shape=(batch, length, heads))
    checks.tensor("A", A, device=device, shape=(heads,))
    states = _check_keys("B", B, "C", C, x)
    if chunk_size is not None and not isinstance(chunk_size, int):
        raise TypeError(f"chunk_size must be an int or None, got {type(chunk_size).__name__}; pass D by name")
    if D is not None:
        checks.tensor("D", D, device=device)
        if D.shape != ((heads,) if D.ndim == 1 else (heads, channels)):
            raise ValueError(f"D must have shape {(heads,)} or {(heads, channels)}, got {tuple(D.shape)}")
    if z is not None:
        checks.tensor("z", z, device=device, shape=x.shape)
    if dt_bias is not None:
        checks.tensor("dt_bias", dt_bias, device=device, shape=(heads,))
    sequences = packing.count_sequences(cu_seqlens, batch, device)
    if initial_states is not None:
        checks.tensor("initial_states", initial_states, device=device, shape=(sequences, heads, channels, states))
    if seq_idx is not None:
        checks.tensor("seq_idx", seq_idx, dtypes=checks.INTEGERS, device=device, shape=(batch, length))
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens")
    if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit must be a least and a greatest step, got {dt_limit!r}")

    copies = bool(return_final_states) + bool(return_varlen_states)
    results = chunked_scan(
        Operands(C, B, x, None, dt, A, dt_bias, D, z, initial_states),
        Options(1.0, bool(dt_softplus), float(dt_limit[0]), float(dt_limit[1]), copies > 0),
        cu_seqlens,
        seq_idx,
    )
    return (results[0], *results[1:] * copies) if copies else results[0]


@shardable(sharding.gated_linear_attention)
def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Causal linear attention with a decaying state (GLA, simple GLA, RetNet), in the layouts of fla.

        state[t] = exp(g[t]) * state[t - 1] + outer(k[t], v[t])
        o[t] = scale * q[t] @ state[t]

    Args:
        q: (batch, length, heads, keys). With fewer heads than `v`, each serves a run of neighbours.
        k: Shaped as `q`.
        v: (batch, length, heads, channels).
        g: The natural log of the gate: (heads,), (batch, length, heads) or (batch, length, heads, keys). It may be
            minus infinity. None keeps the state whole.
        scale: By default `keys ** -0.5`.
        initial_state: (sequences, heads, keys, channels). The sequences are the batch, unless packed.
        output_final_state: False returns None for the final state, and saves writing it.
        cu_seqlens: Packs sequences into a batch of 1: their offsets, from 0 to the length.

    Returns:
        `o`, shaped and typed as `v`, and the final state in at least float32.
    """
    checks.tensor("v", v, ndim=4)
    device = v.device
    batch, length, heads, channels = v.shape
    keys = _check_keys("k", k, "q", q, v)
    if g is not None:
        checks.tensor("g", g, device=device)
        shapes = ((heads,), (batch, length, heads), (batch, length, heads, keys))
        if g.shape != shapes[0 if g.ndim == 1 else 1 if g.ndim == 3 else 2]:
            raise ValueError(f"g must have one of the shapes {shapes}, got {tuple(g.shape)}")
    if scale is None:
        scale = max(keys, 1) ** -0.5
    elif not isinstance(scale, int | float):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    sequences = packing.count_sequences(cu_seqlens, batch, device)
    if initial_state is not None:
        checks.tensor("initial_state", initial_state, device=device, shape=(sequences, heads, keys, channels))
        initial_state = initial_state.mT

    log_gates, rates = (None, g) if g is None or g.ndim == 1 else (g, None)
    results = chunked_scan(
        Operands(q, k, v, log_gates, rates=rates, initial=initial_state),
        Options(float(scale), return_final=bool(output_final_state), keys_first=True),
        cu_seqlens,
    )
    return results[0], results[1] if output_final_state else None


def _check_keys(key_name: str, keys: Tensor, query_name: str, queries: Tensor, values: Tensor) -> int:
    checks.tensor(key_name, keys, device=values.device, ndim=4)
    batch, length, heads, _ = values.shape
    groups = keys.shape[2]
    if keys.shape[:2] != (batch, length) or (heads % groups if groups else heads):
        raise ValueError(
            f"{key_name} must have shape ({batch}, {length}, a divisor of the {heads} heads, any), "
            f"got {tuple(keys.shape)}"
        )
    checks.tensor(query_name, queries, device=values.device, shape=keys.shape)
    return keys.shape[3]


def chunked_scan(
    operands: Operands, options: Options, cu_seqlens: Tensor | None = None, labels: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The output, then the final state if asked, for operands that are already checked. See `problem`."""
    queries, keys, values = operands[:3]
    backend = backends.choose(values)
    if backend == "reference" or 0 in values.shape[2:] or 0 in keys.shape[2:]:
        return reference.run(operands, options, labels, cu_seqlens)
    if not queries.dtype == keys.dtype == values.dtype and values.dtype.itemsize == 2 and torch.is_autocast_enabled():
        # Norms and rotations leave queries and keys in float32 there, which would take every product with them.
        operands = operands._replace(queries=queries.to(values.dtype), keys=keys.to(values.dtype))
    groups, heads = keys.shape[2], values.shape[2]
    if operands.keyed and groups != heads:
        queries, keys = (x[:, :, :, None].expand(-1, -1, -1, heads // groups, -1).flatten(2, 3) for x in operands[:2])
        operands = operands._replace(queries=queries, keys=keys)
    width = MOST_KEYS[operand_dtype(operands).itemsize]
    if backend == "numba" or keys.shape[3] <= width:
        return ops.run(operands, options, labels, cu_seqlens, backend)

    # Keys never mix, so slices of them are scans of their own, and their outputs add up.
    parts = [
        ops.run(_slice_keys(operands, first, first + width), options, labels, cu_seqlens, backend)
        for first in range(0, keys.shape[3], width)
    ]
    output = torch.stack([part[0] for part in parts]).sum(0).to(values.dtype)
    if not options.return_final:
        return (output,)
    return output, torch.cat([part[1] for part in parts], 2 if options.keys_first else 3)


def _slice_keys(operands: Operands, first: int, beyond: int) -> Operands:
    def cut(tensor: Any) -> Any:
        return None if tensor is None else tensor[..., first:beyond]

    queries, keys, values, log_gates, step_sizes, rates, biases, skip, gates, initial = operands
    log_gates, skip = cut(log_gates) if operands.keyed else log_gates, None if first else skip
    return Operands(cut(queries), cut(keys), values, log_gates, step_sizes, rates, biases, skip, gates, cut(initial))
