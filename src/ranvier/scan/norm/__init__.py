"""The gated RMS norm that comes after Mamba-2's scan."""
