"""Runs a traced step whose first output is fed back, through a weight matrix, into its first input.

Sequences are (time, row, neuron). The state lives in memory, in a `trail` with a slot for each step (or two slots in
turn, for inference), so a kernel can visit the neurons of a step tile by tile and backward needs no replay.
"""
