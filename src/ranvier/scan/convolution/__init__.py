"""The short causal convolution, one filter a channel, that comes before a state-space model's scan."""
