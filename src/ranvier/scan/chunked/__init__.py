"""Scans whose gate does not vary over a head's channels, so that a chunk of steps is a few matrix products."""
