"""Single-file models: writes exports for other runtimes, and reads external models."""
