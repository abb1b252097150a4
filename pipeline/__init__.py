"""Reads recordings and image datasets, and trains, evaluates and reports on models."""

import sys
from pathlib import Path

# Importing roadcraft reserves our package names (see roadcraft.imports), and must not find a user's roadcraft.py.
sys.path.insert(0, str(Path(__file__).parents[1]))
import roadcraft  # noqa: F401

del sys.path[0]
