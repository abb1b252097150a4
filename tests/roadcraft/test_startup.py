import ctypes
import importlib.util
import os
import shutil
import sys
from unittest.mock import Mock

import pytest
import tensorflow as tf

from pipeline.training.distribution import Distribution
from roadcraft.tensorflow_setup import import_tensorflow
from tests.support import run_module


def test_cusolver_from_gpu_extra_is_preloaded(tmp_path, monkeypatch):
    library = tmp_path / "nvidia/cusolver/lib/libcusolver.so.11"
    library.parent.mkdir(parents=True)
    library.write_bytes(b"corrupt, which must not stop training on the CPU")
    monkeypatch.syspath_prepend(tmp_path)
    load_library = Mock(wraps=ctypes.CDLL)
    monkeypatch.setattr(ctypes, "CDLL", load_library)
    import_tensorflow()
    assert load_library.call_args_list[0].args == (str(library),)


@pytest.mark.parametrize(
    ("system", "driver_path", "device_type", "expected_suffix"),
    [
        ("linux", "nvidia-smi", "CPU", "shows what it lacks."),
        ("win32", "nvidia-smi", "CPU", "inside WSL 2."),
        ("linux", "nvidia-smi", "GPU", "in float32."),
        ("linux", None, "CPU", "in float32."),
    ],
)
def test_distribution_summary_reports_unused_gpu(monkeypatch, system, driver_path, device_type, expected_suffix):
    distribution = Distribution(tf.distribute.get_strategy(), "float32", device_type)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda _: driver_path)
    monkeypatch.setattr(sys, "platform", system)
    assert str(distribution).endswith(expected_suffix)


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
def test_cpu_count_respects_container_limit(tmp_path, monkeypatch):
    limit_file = tmp_path / "cpu.max"
    limit_file.write_text("250000 100000")
    original_exists = os.path.exists
    original_open = open

    def redirect_path(path):
        return limit_file if path == "/sys/fs/cgroup/cpu.max" else path

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os.path, "exists", lambda path: original_exists(redirect_path(path)))
    monkeypatch.setattr(
        "builtins.open", lambda path, *args, **kwargs: original_open(redirect_path(path), *args, **kwargs)
    )
    spec = importlib.util.find_spec("roadcraft.concurrency")
    uncached_module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(uncached_module)
    assert uncached_module.CPU_COUNT == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unused_libraries"),
    [
        ("serving.classify", {"av", "chardet", "cv2", "loky"}),
        ("bridge", {"PIL", "av", "chardet", "cv2", "loky", "numpy"}),
    ],
)
def test_command_starts_without_importing_unused_libraries(module, unused_libraries):
    result = run_module(module, "--help", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "roadcraft.cli" in imported_modules
    assert imported_modules & unused_libraries == set()
