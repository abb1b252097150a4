"""Prevents a user's own model.py or serving.py from being imported, and so executed, in place of our packages.

Python searches the current directory, or the running script's directory, first. Each of our packages therefore imports
`roadcraft` before anything else. The package that `python -m` names is resolved even earlier; roadcraft.pth covers it.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType

PACKAGE_NAMES = ("bridge", "model", "pipeline", "roadcraft", "serving")
PACKAGE_ROOT = Path(__file__).parents[1]


class _PackageFinder:
    """Resolves each of `PACKAGE_NAMES` in `PACKAGE_ROOT`, whatever precedes that in `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(PACKAGE_ROOT)]) if name in PACKAGE_NAMES else None


def _rename_user_module(name: str) -> None:
    """Renames an imported module to `user_NAME`, so that its functions and classes can still be looked up by name."""
    new_name = f"user_{name}"
    module = sys.modules.pop(name)
    sys.modules[new_name] = module
    for value in vars(module).values():
        if isinstance(value, FunctionType | type) and value.__module__ == name:
            value.__module__ = new_name


def reserve_package_names() -> None:
    """Makes every later import of one of `PACKAGE_NAMES` resolve to our package."""
    sys.meta_path.insert(0, _PackageFinder())
    for name in PACKAGE_NAMES:
        if name in sys.modules and not hasattr(sys.modules[name], "__path__"):
            _rename_user_module(name)
    # argv[0] is "-m" only while Python loads a command's package. A user's random.py or keras.py would break the
    # command too, so the current directory moves to the end of the search path.
    if sys.argv[:1] == ["-m"] and Path.cwd() != PACKAGE_ROOT:
        sys.path.sort(key=lambda entry: Path(entry) == Path.cwd())
