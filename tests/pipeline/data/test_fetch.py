import hashlib
import http.server
import shutil
import threading
import zipfile

import pytest

from pipeline.data.download import DATASETS, download_dataset
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.errors import UserError
from tests.pipeline.tasks.signs.test_data import write_official_layout
from tests.support import run_module

pytestmark = pytest.mark.slow


@pytest.fixture
def file_server(tmp_path):
    """An HTTP server for its `directory`, which sends half of each file while `truncates_responses` is set."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=server.directory)

        def copyfile(self, source, target):
            content = source.read()
            target.write(content[: len(content) // 2] if server.truncates_responses else content)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.directory = tmp_path / "site"
        server.truncates_responses = False
        server.base_url = f"http://127.0.0.1:{server.server_port}"
        server.directory.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_download_is_atomic(file_server, laps, tmp_path):
    shutil.copytree(laps, tmp_path / "zip/data")
    shutil.copytree(laps, tmp_path / "zip/__MACOSX/data")
    shutil.make_archive(file_server.directory / "data", "zip", tmp_path / "zip")
    flags = ("udacity", f"--mirror={file_server.base_url}", f"--data_dir={tmp_path / 'data'}")
    file_server.truncates_responses = True
    assert "could not download" in run_module("pipeline.fetch", *flags).stderr
    assert not (tmp_path / "data/udacity").exists()
    file_server.truncates_responses = False
    assert run_module("pipeline.fetch", *flags).returncode == 0
    assert len(read_recordings([str(tmp_path / "data/udacity")])) == len(read_recordings([str(laps)]))
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["udacity"]


def test_download_verifies_checksums(file_server, tmp_path):
    root = write_official_layout(tmp_path / "official")
    dataset = DATASETS["gtsrb"]._replace(base_url=file_server.base_url)
    patterns = ("GTSRB/Final_Training/**/*", "GTSRB/Final_Test/**/*", "*.csv")
    for name, pattern in zip(dataset.checksums, patterns, strict=True):
        with zipfile.ZipFile(file_server.directory / name, "w") as archive:
            for path in root.glob(pattern):
                archive.write(path, path.relative_to(root))
    with pytest.raises(UserError, match="checksum"):
        download_dataset(dataset, tmp_path / "gtsrb")
    checksums = {
        name: "md5:" + hashlib.md5((file_server.directory / name).read_bytes()).hexdigest()
        for name in dataset.checksums
    }
    download_dataset(dataset._replace(checksums=checksums), tmp_path / "gtsrb")
    assert [len(read_signs([str(tmp_path / "gtsrb")], [split])) for split in ("train", "test")] == [12, 2]


def test_connection_error_suggests_manual_download(file_server, tmp_path):
    file_server.shutdown()
    file_server.server_close()
    with pytest.raises(UserError, match="offline"):
        download_dataset(DATASETS["udacity"]._replace(base_url=file_server.base_url), tmp_path / "udacity")
