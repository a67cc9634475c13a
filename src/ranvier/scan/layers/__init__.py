"""Layers built on the scans."""
