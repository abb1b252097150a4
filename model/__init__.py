"""Keras networks, the preprocessing that training and serving share, and the model file formats."""

import sys
from pathlib import Path

# Importing roadcraft reserves our package names (see roadcraft.imports), and must not find a user's roadcraft.py.
sys.path.insert(0, str(Path(__file__).parents[1]))
import roadcraft  # noqa: F401

del sys.path[0]
