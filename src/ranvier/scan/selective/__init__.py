"""The scan of Mamba-1, and the decoding step of Mamba-1 and Mamba-2."""
