"""The scene task: detecting and classifying the traffic signs in full images."""
