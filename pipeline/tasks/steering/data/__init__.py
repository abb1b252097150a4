"""Readers of driving recordings: delimited logs and Donkeycar tubs."""
