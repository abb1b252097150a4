"""The dashboard: a local web page for driving, correcting, inspecting recordings and managing models."""
