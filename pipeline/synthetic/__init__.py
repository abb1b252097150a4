"""Renders synthetic traffic signs and backgrounds, for the classifier and the detector."""
