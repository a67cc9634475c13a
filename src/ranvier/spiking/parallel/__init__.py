"""Parallel spiking neurons: a product over time and the firing, in one kernel each way."""
