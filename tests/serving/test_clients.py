import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from roadcraft.cli import format_command
from roadcraft.errors import UserError
from roadcraft.images import PictureError, load_thumbnail
from serving import classify, messages
from serving.client import Client, _read_tensor_values
from serving.signs import SignClient, find_image_files
from tests.support import NO_ENTRY, ROOT, draw_no_entry_sign, encode_image, render_frame, run_module

GRASS_COLOR = (90, 120, 70)


@pytest.fixture
def rotated_exif():
    """EXIF data that tells a viewer to rotate the image 90 degrees clockwise."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@pytest.mark.slow
def test_clients_and_bridge_do_not_import_tensorflow():
    code = "import sys, bridge.__main__, serving.classify, serving.versions; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    "address",
    [
        "http://localhost:8500",
        "grpc://localhost:8500",
        "localhost:8500/v1/models",
        "localhost",
        "8500",
        "localhost:85000",
        "",
    ],
)
def test_malformed_address_is_rejected(address):
    with pytest.raises(UserError, match="address is HOST:PORT"):
        Client(address)


@pytest.mark.parametrize("address", ["localhost:8500", "[::1]:8500", "dns:///localhost:8500", "ipv4:127.0.0.1:8500"])
def test_grpc_target_is_accepted_unchanged(address):
    with Client(address) as client:  # No connection is opened before the first request.
        assert client.server == address


@pytest.mark.parametrize("values", [np.float32([0.5, -1]), np.int64([3, 2**40])])
def test_values_are_read_from_tensor_content(values):
    official_tensor = tf.make_tensor_proto(values)
    assert official_tensor.tensor_content
    tensor = messages.PredictResponse().outputs.add().value
    tensor.ParseFromString(official_tensor.SerializeToString())
    assert _read_tensor_values(tensor) == values.tolist()


def test_image_over_the_pixel_limit_is_rejected_from_its_header():
    with pytest.raises(PictureError, match="megapixels"):
        load_thumbnail(b"P6 12000 12000 255 ")


def test_image_search_lists_files_before_subdirectories_and_skips_hidden_ones(tmp_path):
    expected = [tmp_path / name for name in ("b.PNG", "z.jpg", "a/y.png", "a/b/x.png", "c/w.png")]
    ignored = [tmp_path / name for name in ("notes.txt", ".hidden.png", ".cache/a.png", "__MACOSX/a.png")]
    for path in (*expected, *ignored):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert list(find_image_files([str(tmp_path)])) == expected


@pytest.mark.slow
def test_sign_client_accepts_common_formats_and_modes(server, rotated_exif):
    sign = draw_no_entry_sign()
    gray_16_bit = Image.fromarray(np.asarray(sign.convert("L")).astype(np.uint16) * 257)
    images = [
        *(encode_image(sign, image_format) for image_format in ("PPM", "WEBP", "BMP", "GIF", "TIFF")),
        encode_image(sign.rotate(90), "JPEG", exif=rotated_exif),
        encode_image(sign.rotate(90), "PNG", exif=rotated_exif),
        encode_image(sign.convert("CMYK"), "JPEG"),
        encode_image(sign.convert("RGBA")),
        encode_image(gray_16_bit),
        encode_image(gray_16_bit.resize((900, 900))),
        encode_image(draw_no_entry_sign(3000), "JPEG"),
    ]
    with SignClient(server) as client:
        assert [result.best.class_id for result in client.classify_many(images)] == [NO_ENTRY] * len(images)


@pytest.mark.slow
def test_clients_accept_bytes_paths_pil_images_and_arrays(server, tmp_path):
    image = draw_no_entry_sign()
    path = tmp_path / "sign.png"
    path.write_bytes(encode_image(image))
    inputs = [path.read_bytes(), path, image, np.asarray(image)]
    with SignClient(server) as client:
        assert len(set(client.classify_many(inputs))) == 1
        assert client.predict("signs", inputs).outputs["class_id"] == [NO_ENTRY] * 4


@pytest.mark.slow
def test_image_that_only_the_server_rejects_does_not_fail_its_batch(server, monkeypatch):
    monkeypatch.setattr("serving.signs.load_thumbnail", lambda image: image)
    valid = encode_image(draw_no_entry_sign())
    with SignClient(server) as client:
        results = list(client.classify_many([valid, valid, b"invalid", valid, valid]))
    assert [isinstance(result, PictureError) for result in results] == [False, False, True, False, False]


@pytest.mark.slow
def test_classify_reports_an_invalid_file_and_classifies_the_others(server, tmp_path):
    sign_path = tmp_path / "more/sign.png"
    sign_path.parent.mkdir()
    draw_no_entry_sign().save(sign_path)
    (tmp_path / "corrupt.jpg").write_bytes(render_frame()[:900])
    Image.new("RGB", (50, 50), GRASS_COLOR).save(tmp_path / "grass.png")
    result = run_module("serving.classify", f"--server={server}", "--json", tmp_path)
    corrupt, grass, sign = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 1
    assert "damaged" in corrupt["error"]
    assert grass["sure"] is False
    assert sign["path"] == str(sign_path)
    assert sign["class_id"] == NO_ENTRY
    assert sign["label"] == "No entry"
    assert sign["sure"] is True
    assert "grass.png: not sure" in run_module("serving.classify", f"--server={server}", tmp_path).stdout


@pytest.mark.slow
def test_classify_reports_exif_rotation_and_suggests_detect_for_a_scene(server, rotated_exif, tmp_path, capsys):
    draw_no_entry_sign().rotate(90).save(tmp_path / "phone.jpg", exif=rotated_exif)
    draw_no_entry_sign(900).save(tmp_path / "poster.jpg")
    for filename, side in (("grass.png", 50), ("the street.png", 900)):
        Image.new("RGB", (side, side), GRASS_COLOR).save(tmp_path / filename)
    classify.main(classify.ClassifyConfig(server, json=True, paths=(str(tmp_path),)))
    output = capsys.readouterr()
    assert [json.loads(line)["turned"] for line in output.out.splitlines()] == [False, True, False, False]
    command = format_command("serving.detect", f"--server={server}", tmp_path / "the street.png")
    assert output.err.endswith(f"full scene:\n  {command}\n")
    classify.main(classify.ClassifyConfig(server, paths=(str(tmp_path / "phone.jpg"),)))
    assert "phone.jpg: No entry\n  Rotated by its EXIF orientation" in capsys.readouterr().out


@pytest.mark.slow
def test_classify_without_a_server_explains_how_to_start_one(tmp_path):
    draw_no_entry_sign().save(tmp_path / "sign.png")
    with socket.socket() as bound_socket:  # It reserves the port and never listens.
        bound_socket.bind(("127.0.0.1", 0))
        result = run_module("serving.classify", f"--server=127.0.0.1:{bound_socket.getsockname()[1]}", tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "serving.local" in result.stderr
