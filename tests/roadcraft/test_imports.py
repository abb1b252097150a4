"""A student's directory often contains a model.py, and executing it may overwrite their trained model."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

PACKAGE_NAMES = ["bridge", "model", "pipeline", "roadcraft", "serving"]

STUDENT_MODEL = """
print("ran model.py")

def build(input_shape, outputs):
    raise RuntimeError("called the student's function")
"""
TRAINING_SCRIPT = """
import sys
from model import build
from pipeline import api

try:
    api.train(sys.argv[1], task="signs", network=build)
except api.UserError as error:
    print(error)
"""


@pytest.fixture
def student_directory(tmp_path):
    directory = tmp_path / "student"
    directory.mkdir()
    return directory


@pytest.fixture
def run_python(tmp_path, student_directory):
    """Runs Python in the student's directory, with roadcraft.pth processed as it is in an installation."""
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text(
        f"import site; site.addpackage({str(ROOT)!r}, 'roadcraft.pth', set())", "utf-8"
    )

    def run_with_scripts(script_names, *arguments):
        for name in script_names:
            (student_directory / f"{name}.py").write_text(f"print('ran {name}.py')")
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=student_directory,
            env=os.environ | {"PYTHONPATH": f"{site_directory}{os.pathsep}{ROOT}"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_with_scripts


@pytest.mark.parametrize("module", ["pipeline.train", "serving.versions", "bridge"])
@pytest.mark.parametrize("shadows_command_package", [False, True])
def test_command_executes_no_script_from_current_directory(run_python, module, shadows_command_package):
    script_names = [name for name in PACKAGE_NAMES if shadows_command_package or not module.startswith(name)]
    output = run_python([*script_names, "absl", "random"], "-m", module, "--help")
    assert "--flagfile" in output
    assert ".py\n" not in output


@pytest.mark.parametrize("first_package", PACKAGE_NAMES)
def test_importing_one_package_reserves_all_package_names(run_python, first_package):
    script = f"import {first_package}, {', '.join(PACKAGE_NAMES)}, helpers"
    assert run_python([*set(PACKAGE_NAMES) - {first_package}, "helpers"], "-c", script) == "ran helpers.py\n"


def test_script_keeps_model_module_that_it_imported_first(run_python):
    script = "import model as mine, pipeline, model; print(mine.__file__[-8:], model.__file__[-11:])"
    assert run_python(["model"], "-c", script) == "ran model.py\nmodel.py __init__.py\n"


def test_train_calls_function_imported_from_student_model(run_python, student_directory, shapes):
    (student_directory / "model.py").write_text(STUDENT_MODEL)
    output = run_python([], "-c", TRAINING_SCRIPT, shapes)
    assert "called the student's function" in output
    assert output.count("ran model.py") == 1


def test_student_commands_are_unaffected(run_python):
    assert run_python(["model", "pipeline"], "-m", "model") == "ran model.py\n"
    assert run_python([], "-c", "import pipeline") == "ran pipeline.py\n"
