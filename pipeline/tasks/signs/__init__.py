"""The traffic sign classification task."""
