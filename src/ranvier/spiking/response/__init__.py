"""The spike-response form of a neuron, and filtering along time.

One kernel sums a sequence's past against a vector of taps. The past is the input's for `psp`, the neuron's own spikes
for `spike_response`, and the gradient's future for their backward passes. A second kernel gives the taps' gradient.
"""
