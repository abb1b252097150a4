"""Checks that the pinned dependencies install on every platform that the README lists, not only on this one."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from tests.support import ROOT

pytestmark = pytest.mark.slow

# The oldest supported release of each platform.
PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin"]
MIN_MACOS_VERSION = "13.0"
PYTHON_VERSIONS = ["3.11.0", "3.12.0", "3.13.0"]


def run_uv_pip(flags, *arguments):
    result = subprocess.run(
        [find_uv_bin(), "pip", *flags.split(), *arguments, "--only-binary=:all:", f"--python={sys.executable}"],
        cwd=ROOT,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": MIN_MACOS_VERSION, "UV_HTTP_RETRIES": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    if "client error (Connect)" in result.stderr:
        pytest.skip("no package index is reachable")
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def lock_file(tmp_path_factory):
    """One resolution for all platforms, listing every wheel of each package. Only this queries the package index."""
    path = tmp_path_factory.mktemp("lock") / "pylock.toml"
    flags = f"compile pyproject.toml --all-extras -c constraints.txt --universal --python-version={PYTHON_VERSIONS[0]}"
    run_uv_pip(flags, "-o", path)
    return path


def test_every_dependency_is_pinned(lock_file):
    required_names = {package["name"] for package in tomllib.loads(lock_file.read_text("utf-8"))["packages"]}
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    pinned_names = {canonicalize_name(line.split("==")[0]) for line in constraints}
    # No test runs the CUDA libraries, so TensorFlow's own bounds determine their versions.
    assert {name for name in required_names - pinned_names if not name.startswith("nvidia-")} == set()


@pytest.mark.parametrize("python_version", PYTHON_VERSIONS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_pin_has_a_wheel(lock_file, tmp_path, platform, python_version):
    flags = f"sync --dry-run --offline --python-platform={platform} --python-version={python_version}"
    assert "+ tensorflow==" in run_uv_pip(flags, f"--target={tmp_path}", lock_file)
