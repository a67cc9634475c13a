"""The five-axis scan, for any broadcast pattern."""
