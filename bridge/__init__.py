"""Connects the simulator's socket.io telemetry to a model served over gRPC."""
