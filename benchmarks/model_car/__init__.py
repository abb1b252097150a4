"""Compares Roadcraft with Donkeycar, on Donkeycar's tubs and in its pilot class."""
