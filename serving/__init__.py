"""The versioned model repository, the gRPC clients and the local model server."""

import os
import sys
from pathlib import Path

# Importing roadcraft reserves our package names (see roadcraft.imports), and must not find a user's roadcraft.py.
sys.path.insert(0, str(Path(__file__).parents[1]))
import roadcraft  # noqa: F401

del sys.path[0]

# gRPC reads this once, when it is first imported. Its log lines would duplicate our error messages.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
