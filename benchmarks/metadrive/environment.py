"""Installs MetaDrive in a separate virtual environment, since it needs Python 3.11 and an older NumPy than ours."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

REQUIREMENTS_PATH = Path(__file__).with_name("requirements.txt")
_DEBIAN_PACKAGES = "xvfb xauth libgl1 libgl1-mesa-dri libglx-mesa0"


class MetaDriveError(RuntimeError):
    """MetaDrive could not be installed or started, or its process has exited."""


def find_xvfb_run() -> str:
    """Returns the path of `xvfb-run`, or raises MetaDriveError if it is not on PATH."""
    executable = shutil.which("xvfb-run")
    if executable is None:
        raise MetaDriveError(f"MetaDrive needs xvfb-run and Mesa. On Debian: apt-get install {_DEBIAN_PACKAGES}")
    return executable


def install_metadrive(directory: Path) -> Path:
    """Installs MetaDrive in `directory` unless it is up to date, and returns the path of that environment's Python.

    Raises:
        MetaDriveError: If `directory` contains unrelated files, a system dependency is missing, or pip fails.
    """
    find_xvfb_run()
    directory = directory.absolute()
    python = directory / "bin" / "python"
    marker_path = directory / "installed-requirements.txt"
    if directory.exists() and not marker_path.exists() and any(directory.iterdir()):
        raise MetaDriveError(f"{directory} is not a MetaDrive environment; pass a new or empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    requirements = REQUIREMENTS_PATH.read_text()
    with marker_path.open("a+") as marker_file:
        fcntl.flock(marker_file, fcntl.LOCK_EX)  # Several benchmarks may start concurrently.
        if marker_path.read_text() != requirements or not python.exists():
            # The marker file stays empty until the end, so an interrupted installation is repeated.
            marker_file.truncate(0)
            _run_install_step(_find_python(), "-m", "venv", directory)
            _run_install_step(python, "-I", "-m", "pip", "install", "--quiet", "--no-deps", "-r", REQUIREMENTS_PATH)
            _run_install_step(python, "-I", "-c", "import metadrive")
            marker_file.write(requirements)
    return python


def _find_python() -> str:
    python = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    if python is None:
        raise MetaDriveError("MetaDrive needs Python 3.11, but python3.11 is not on PATH")
    return python


def _run_install_step(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode:
        raise MetaDriveError(f"installing MetaDrive failed at `{' '.join(map(str, command))}`:\n{result.stdout}")
