"""The local model server, which implements TF Serving's gRPC and REST APIs."""
