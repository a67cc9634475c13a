"""Sharding rules: neurons are independent along every axis but time."""

from typing import Any

from ranvier.runtime.sharding import Rule, insert, letters


def neuron(call: Any) -> Rule:
    step = letters(call.x.ndim - 1)
    if call.recurrent is not None:
        step = step[:-1] + "."
    sequence = insert(step, call.time_dim, ".")
    arguments = dict.fromkeys(vars(call), step) | {"x": sequence, "lengths": step[:1], "recurrent": ""}
    return Rule(arguments, (sequence, step, sequence, sequence, sequence))


def response(call: Any) -> Rule:
    """For `leaky`, `psp` and `spike_response`."""
    name, first = next(iter(vars(call).items()))
    step = letters(first.ndim - 1)
    sequence = insert(step, call.time_dim, ".")
    return Rule(
        dict.fromkeys(vars(call), step) | {name: sequence, "kernel": "", "refractory": ""}, (sequence, sequence)
    )


def parallel(call: Any) -> Rule:
    sequence = insert(letters(call.x.ndim - 1), call.time_dim, ".")
    return Rule({"x": sequence, "weight": "", "bias": ""}, (sequence,))
