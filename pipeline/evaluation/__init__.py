"""Evaluation code for any task: running an export as TF Serving does, and shared metrics."""
