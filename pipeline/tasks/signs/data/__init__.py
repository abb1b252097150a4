"""Readers of labeled traffic sign images."""
