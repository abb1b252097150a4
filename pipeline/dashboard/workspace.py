"""The directories that the dashboard may read and write, and the IDs by which the page refers to their contents.

No request contains a path. A handler looks an ID up in a listing, so it can reach only what is listed.
"""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from roadcraft.errors import UserError

_ID_LENGTH = 16


class NotFoundError(UserError):
    """A request has an ID that is in no listing."""


def compute_id(path: str | Path) -> str:
    """Returns the ID of `path`, which is safe in a URL whatever characters the path has."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:_ID_LENGTH]


@dataclass(frozen=True)
class Workspace:
    """The paths in the dashboard's flags, as the user spelled them.

    Attributes:
        run_directory: The value of --run_dir.
        export_directory: The value of --export_dir.
        record_directory: The value of --record_dir.
        data_paths: The items of --data.
    """

    run_directory: Path
    export_directory: Path
    record_directory: Path
    data_paths: tuple[Path, ...] = ()

    @property
    def corrections_directory(self) -> Path:
        """Where the bridge saves takeovers. With the default --record_dir, it is the bridge's own default."""
        return self.record_directory / "corrections"

    @cached_property
    def _roots(self) -> list[Path]:
        # A table's images and marks are beside it.
        data_directories = [path if path.is_dir() else path.parent for path in self.data_paths]
        directories = (self.run_directory, self.export_directory, self.record_directory, *data_directories)
        return [directory.resolve() for directory in directories]

    def contains(self, path: str | Path) -> bool:
        """Returns whether `path` is under one of the directories once its symbolic links are resolved."""
        resolved_path = Path(os.path.realpath(path))  # Path.resolve raises for a loop of links.
        return any(resolved_path.is_relative_to(root) for root in self._roots)

    def validate_path(self, path: str | Path) -> None:
        """Raises UserError unless the workspace contains `path`."""
        if not self.contains(path):
            raise UserError(
                f"{path} is a link to a path outside the dashboard's directories; add its target to --data to use it"
            )
