"""The element-wise scan."""
