"""Task-independent utilities for reading data sets. No module in this package imports TensorFlow."""
