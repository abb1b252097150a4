"""Compares the tracker with ByteTrack on real video."""
