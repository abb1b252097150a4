"""Tests the verdict as a prediction: evaluates each model on a recording, and then drives it on unseen roads."""
