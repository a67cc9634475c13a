"""Layers of Hugging Face transformers."""
