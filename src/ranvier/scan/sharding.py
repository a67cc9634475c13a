"""Sharding rules. Scans are independent along the batch, heads and channels, and carry a state along time."""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import checks
from ranvier.runtime.sharding import TIME, Carry, Rule, insert, letters
from ranvier.scan.reference import step_sizes


def _rule(call: Any, arguments: dict[str, str], results: tuple[str, ...], carry: Carry) -> Rule:
    if call.cu_seqlens is None and getattr(call, "seq_idx", None) is None:
        return Rule(arguments, results, carry)
    # Packed sequences are found by their offsets in the whole.
    whole = str.maketrans(dict.fromkeys(TIME if call.cu_seqlens is None else TIME + "b", "."))
    return Rule(
        {name: axes.translate(whole) for name, axes in arguments.items()}, [axes.translate(whole) for axes in results]
    )


def _widened(gates: Tensor) -> Tensor:
    return gates.to(torch.promote_types(gates.dtype, torch.float32))


def _product(gates: Tensor, axis: int, length: int, logarithms: bool) -> Tensor:
    """The gates' product along `axis`, where they may be broadcast, keeping that axis."""
    gates = _widened(gates).expand(*gates.shape[:axis], length, *gates.shape[axis + 1 :])
    return gates.sum(axis, keepdim=True).exp() if logarithms else gates.prod(axis, keepdim=True)


def linear_scan(call: Any) -> Rule:
    rank = call.x.ndim
    dim = checks.axis("dim", call.dim, rank)
    state = "b" + letters(rank - 2) if dim else letters(rank - 1)
    axes = insert(state, dim, TIME)

    def decay(own: Any) -> Tensor:
        gates = own.a if isinstance(own.a, Tensor) else own.x.new_full((), own.a, dtype=_widened(own.x[:0]).dtype)
        gates = gates[(None,) * (rank - gates.ndim)]
        length = own.x.shape[dim] if gates.shape[dim] == 1 else gates.shape[dim]
        return _product(gates, dim, length, own.log_decay).squeeze(dim)

    return _rule(call, {"x": axes, "a": axes, "h0": state}, (axes, state), Carry("h0", {}, decay, call.reverse))


def causal_scan(call: Any) -> Rule:
    def decay(own: Any) -> Tensor:
        length = next((part.shape[1] for part in (own.x, own.A, own.B, own.C) if part.shape[1] != 1), 1)
        return _product(own.A, 1, length, own.log_decay)

    arguments = {"x": "bthd", "h0": "b.hd.", **dict.fromkeys("ABC", "bthd.")}
    return _rule(call, arguments, ("bthd", "b.hd."), Carry("h0", {}, decay, call.reverse))


def selective_scan(call: Any) -> Rule:
    def decay(own: Any) -> Tensor:
        dt = step_sizes(own.delta.mT, own.delta_bias, own.delta_softplus, checks.working_dtype(own.u, own.A))
        return (dt.sum(1)[..., None] * own.A).exp()

    arguments = {**dict.fromkeys(("u", "delta", "z"), "bdt"), "A": "d.", "D": "d", "delta_bias": "d"}
    for name, given in (("B", call.B), ("C", call.C)):
        arguments[name] = {2: "d.", 3: "b.t"}.get(given.ndim, "bd.t")
    carry = Carry("initial_state", {"return_last_state": True}, decay, call.reverse)
    return _rule(call, arguments | {"initial_state": "bd."}, ("bdt", "bd."), carry)


def ssd(call: Any) -> Rule:
    def decay(own: Any) -> Tensor:
        dt = step_sizes(own.dt, own.dt_bias, own.dt_softplus, checks.working_dtype(own.x, own.A))
        return (dt.clamp(*own.dt_limit).sum(1) * own.A).exp()[..., None, None]

    arguments = {"x": "bthd", "z": "bthd", "dt": "bth", "B": "bth.", "C": "bth.", "A": "h", "dt_bias": "h"}
    arguments |= {"D": "hd" if call.D is not None and call.D.ndim == 2 else "h", "seq_idx": "bt"}
    carry = Carry("initial_states", {"return_final_states": True}, decay)
    return _rule(call, arguments | {"initial_states": "bhd."}, ("bthd", "bhd.", "bhd."), carry)


def gated_linear_attention(call: Any) -> Rule:
    def decay(own: Any) -> Tensor:
        gates = own.v.new_zeros(1) if own.g is None else own.g
        gates = gates[None, None] if gates.ndim == 1 else gates
        total = _product(gates, 1, own.v.shape[1], True)[:, 0]
        return total[(..., *[None] * (4 - total.ndim))]

    arguments = {
        "q": "bth.",
        "k": "bth.",
        "v": "bthd",
        "g": "bth." if call.g is not None and call.g.ndim == 4 else "bth",
    }
    carry = Carry("initial_state", {"output_final_state": True}, decay)
    return _rule(call, arguments | {"initial_state": "bh.d"}, ("bthd", "bh.d"), carry)


def selective_state_update(call: Any) -> Rule:
    batch = "b" if call.state_batch_indices is None else "."
    channels = "hd" if call.state.ndim == 4 else "h"
    arguments = dict.fromkeys(("x", "dt", "z", "D", "dt_bias"), batch + channels)
    arguments |= dict.fromkeys(("state", "A"), batch + channels + ".")
    arguments |= {name: batch + ("h." if given.ndim == 3 else ".") for name, given in (("B", call.B), ("C", call.C))}
    return Rule(arguments, (batch + channels,), mutated="state")


def causal_conv1d(call: Any) -> Rule:
    batch = "b" if call.cu_seqlens is None else "."
    arguments = dict.fromkeys(("x", "initial_states"), batch + "d.") | {"weight": "d.", "bias": "d", "seq_idx": "b."}
    return Rule(arguments, (batch + "d.", batch + "d."))


def gated_rms_norm(call: Any) -> Rule:
    axes = letters(call.x.ndim - 1) + "."
    return Rule({"x": axes, "z": axes}, (axes,))
