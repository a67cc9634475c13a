"""Runs networks.

`timeline` works out, on the host and with no data, what a presentation does; `program` binds those steps to tensors
and replays them; `reference`, `gpu` and `cpu` carry them out on weights stored as `layout` describes.
"""
