"""Measures the camera and the vehicle of a recording from its frames."""
