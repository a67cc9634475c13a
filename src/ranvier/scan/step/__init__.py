"""The decoding step of Mamba-1 and Mamba-2."""
