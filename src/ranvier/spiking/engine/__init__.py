"""Runs any per-neuron step function over time, fused, with a derived backward.

`trace` records the step as a graph, `program` differentiates it and writes both directions as element-wise source,
and `gpu` and `cpu` hold the one time loop a back end that the source is plugged into. `ops.run` is the way in.
"""
