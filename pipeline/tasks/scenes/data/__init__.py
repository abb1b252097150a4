"""Readers of object detection data sets."""
