"""Runs any per-neuron step function over time, fused, with a derived backward.

`runtime.trace` records the step as a graph, and `runtime.program` differentiates it and writes both directions as
element-wise source. `gpu` and `cpu` hold the one time loop a back end that the source is plugged into. `ops.run` is
the way in.
"""
