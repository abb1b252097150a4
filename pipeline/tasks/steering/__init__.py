"""Steering a vehicle from camera frames."""
