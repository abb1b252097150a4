"""Tests the request limits in a new export's graph, and in the local server, which also serves older exports."""

import io
import struct
import zlib

import cv2
import grpc
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import predict_pb2

from model.decoding import validate_request
from model.preprocessing import Crop, Preprocessing
from roadcraft.images import load_thumbnail
from serving.client import ServingError
from serving.limits import sanitize_images, split_request
from serving.server.core import ServerCore
from serving.server.grpc_api import ModelServicer
from serving.server.scheduler import Servable
from serving.server.watcher import ModelWatcher
from tests.support import assert_within_budget, draw_no_entry_sign, encode_image, render_frame

PNG = encode_image(Image.new("RGB", (8, 8)), "PNG")
JPEG = encode_image(Image.new("RGB", (8, 8)), "JPEG")
REQUEST_SIGNATURE = [tf.TensorSpec([None], tf.string)]


@tf.function(input_signature=REQUEST_SIGNATURE, autograph=False)
def validate_in_graph(images):
    return validate_request(images, (48, 48))


parametrize_validators = pytest.mark.parametrize(
    "validate", [validate_in_graph, split_request], ids=["export", "server"]
)


def make_png(width, height):
    """Returns a PNG that has this size only in its header, so a validator that decoded it would fail."""
    return PNG[:16] + struct.pack(">II", width, height) + PNG[24:]


def make_jpeg(width, height):
    return JPEG.replace(b"\x08\x00\x08\x00\x08\x03", struct.pack(">BHHB", 8, height, width, 3))


def make_jpeg_with_scans(scan_count):
    scan = JPEG[JPEG.index(b"\xff\xda") : -2]
    return JPEG[:-2] + scan * (scan_count - 1) + JPEG[-2:]


@parametrize_validators
@pytest.mark.parametrize(
    ("valid_request", "invalid_request", "message"),
    [
        ([PNG] * 1024, [PNG] * 1025, "1 to 1024 images"),
        ([make_jpeg(1920, 1080)] * 130, [make_jpeg(1920, 1080)] * 131, "270000000 pixels in all"),
        ([make_png(512, 512)] * 1024, [make_png(514, 514)] * 1024, "in all"),
        (
            [make_png(9000, 6000), make_jpeg(6000, 9000)] * 2 + [make_png(9000, 6000)],
            [make_png(8000, 8000)] * 1024,
            "in all",
        ),
        ([make_png(400_000, 1)] * 5, [make_png(400_000, 1)] * 6, "in all"),
        ([PNG, make_jpeg_with_scans(100)], [PNG, make_jpeg_with_scans(101)], "100 scans"),
    ],
    ids=["count", "frames", "thumbnails", "large", "narrow", "scans"],
)
def test_limit_boundaries(validate, valid_request, invalid_request, message):
    validate(valid_request)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        validate(invalid_request)


@parametrize_validators
def test_png_pixels_are_not_counted_as_jpeg_scans(validate):
    pixels = np.tile(np.uint8([0xFF, 0xDA, 0]), (20, 20, 1))
    uncompressed = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
    png = cv2.imencode(".png", pixels[..., ::-1], uncompressed)[1].tobytes()
    assert png.count(b"\xff\xda\x00") > 100
    validate([png])


@pytest.mark.slow
@pytest.mark.parametrize("crop", [None, Crop((160, 320), (64, 136))])
def test_request_is_decoded_exactly_as_in_training(crop):
    preprocessing = Preprocessing((24, 80), crop)
    png = encode_image(draw_no_entry_sign().resize((320, 160)))
    large_jpeg = encode_image(draw_no_entry_sign().resize((640, 320)), "JPEG")
    decode_request = tf.function(preprocessing.decode_request, REQUEST_SIGNATURE, autograph=False)
    for images in ([render_frame(-1), render_frame(1)], [png, render_frame(), large_jpeg], [png]):
        expected = [preprocessing.decode_and_resize(tf.constant(image)) for image in images]
        assert np.array_equal(preprocessing.crop_and_resize(decode_request(images)), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="in all"):
        decode_request([make_jpeg(8000, 4000)] * 9)


def test_small_frames_count_as_their_decoded_size():
    preprocessing = Preprocessing((66, 200), Crop((1080, 1920), (400, 900)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="in all"):
        preprocessing.decode_request(tf.constant([make_png(16, 9)] * 131))


def test_server_passes_undecodable_bytes_to_the_export():
    assert len(split_request([b"not an image", b""] * 64)) == 1


def test_typical_requests_are_one_chunk():
    assert len(split_request([render_frame()] * 1024)) == 1
    assert len(split_request([make_png(512, 512)] * 128)) == 1


class FakeContext:
    """A gRPC servicer context whose client disconnects after `max_active_checks` calls of `is_active`."""

    def __init__(self, max_active_checks=1000):
        self.check_count = 0
        self._max_active_checks = max_active_checks

    def is_active(self):
        self.check_count += 1
        return self.check_count <= self._max_active_checks

    def abort(self, code, message):
        raise ServingError(code, message)


def call_predict(model, images, context):
    watcher = ModelWatcher(model.path)
    watcher.servables = {("signs", 1): Servable("signs", 1, model.loaded_model)}
    servicer = ModelServicer(ServerCore(watcher))
    request = predict_pb2.PredictRequest(
        model_spec={"name": "signs", "signature_name": "ranking"}, inputs={"image": tf.make_tensor_proto(images)}
    )
    return {name: tf.make_ndarray(tensor) for name, tensor in servicer.Predict(request, context).outputs.items()}


@pytest.fixture
def sign_images(monkeypatch):
    """Six images, which the server splits into three chunks."""
    monkeypatch.setattr("serving.limits.MAX_IMAGE_PIXELS", 2 * 128**2)
    return [encode_image(draw_no_entry_sign().rotate(15 * index)) for index in range(6)]


@pytest.mark.slow
def test_chunk_outputs_are_concatenated_in_order(sign_model, sign_images):
    context = FakeContext()
    outputs = call_predict(sign_model, sign_images, context)
    expected = sign_model.loaded_model.predict(sign_images, "ranking")
    assert context.check_count == 3
    assert outputs["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert list(outputs["class_names"]) == list(expected["class_names"])
    assert outputs["sure_above"] == expected["sure_above"]


@pytest.mark.slow
def test_shard_outputs_are_concatenated_in_order(sign_model, sign_images, monkeypatch):
    monkeypatch.setattr("serving.server.scheduler.CPU_COUNT", 3)
    monkeypatch.setattr("serving.limits.MAX_IMAGE_PIXELS", 10**8)
    context = FakeContext()
    outputs = call_predict(sign_model, sign_images * 11, context)
    expected = sign_model.loaded_model.predict(sign_images, "ranking")
    assert context.check_count == 3
    assert outputs["probabilities"] == pytest.approx(np.tile(expected["probabilities"], (11, 1)), abs=1e-5)
    assert list(outputs["class_names"]) == list(expected["class_names"])


@pytest.mark.slow
@pytest.mark.parametrize("max_active_checks", [0, 1])
def test_remaining_chunks_are_skipped_after_the_client_disconnects(sign_model, sign_images, max_active_checks):
    context = FakeContext(max_active_checks)
    with pytest.raises(ServingError) as raised:
        call_predict(sign_model, sign_images, context)
    assert raised.value.code == grpc.StatusCode.CANCELLED
    assert context.check_count == max_active_checks + 1


@pytest.mark.slow
def test_server_rejects_an_oversized_request_before_running_the_export(sign_model):
    with pytest.raises(ServingError, match="in all") as raised:
        call_predict(sign_model, [make_png(8000, 8000)] * 1024, FakeContext())
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT


def make_png_chunk(chunk_type, data):
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def insert_png_chunks(chunks):
    """Returns `PNG` with `chunks` after its header."""
    return PNG[:33] + chunks + PNG[33:]


def make_surplus_png(megabytes):
    """Returns a black PNG of 8x8 pixels whose pixel data inflates to `megabytes` MiB."""
    compressor = zlib.compressobj()
    first, repeated = (compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return PNG[:33] + make_png_chunk(b"IDAT", first + repeated * (megabytes - 1)) + PNG[-12:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_image", "message"),
    [
        (lambda: make_surplus_png(1), "more data than its pixels need"),
        (lambda: make_surplus_png(4000), "more data than its pixels need"),
        (lambda: insert_png_chunks(make_png_chunk(b"IDAT", b"") * 500_000), "chunks"),
    ],
    ids=["1 MiB", "4 GiB", "chunks"],
)
def test_server_refuses_crafted_png_in_bounded_memory_and_time(sign_model, make_image, message):
    images = [PNG, make_image()]
    with (
        assert_within_budget(max_seconds=1, max_bytes=40 * 2**20),
        pytest.raises(ServingError, match=f"{message}.* at index 1$"),
    ):
        call_predict(sign_model, images, FakeContext())


def test_export_refuses_oversized_png_before_decoding():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)more data than its pixels need.*index\] \[\[1\]"):
        validate_in_graph([JPEG, make_surplus_png(4000)])


def test_client_encodes_oversized_png_again_in_bounded_memory_and_time():
    png = make_surplus_png(4000)
    with assert_within_budget(max_seconds=1, max_bytes=20 * 2**20):
        thumbnail = load_thumbnail(png)
    assert len(thumbnail) < 1000
    assert Image.open(io.BytesIO(thumbnail)).size == (8, 8)


def test_server_removes_compressed_metadata():
    text_chunk = make_png_chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(2**20)))
    assert sanitize_images([insert_png_chunks(text_chunk * 500)], slice(0, 1)) == [PNG]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "I;16", "RGB", "RGBA"])
@pytest.mark.parametrize("size", [(1, 900), (900, 1), (300, 200)])
def test_server_leaves_ordinary_png_unchanged(mode, size):
    png = encode_image(Image.new(mode, size))
    assert sanitize_images([png], slice(0, 1)) == [png]


@pytest.mark.slow
@pytest.mark.parametrize("invalid_image", [b"text", b"", PNG[:20], PNG[:45], JPEG[:200], make_png(9000, 9000)], ids=len)
def test_server_error_gives_index_of_invalid_image(sign_model, sign_images, invalid_image):
    sign_images[3] = invalid_image
    with pytest.raises(ServingError, match=r"\. The invalid image is at index 3$") as raised:
        call_predict(sign_model, sign_images, FakeContext())
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_export_error_gives_index_of_unknown_format():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"JPEG or a PNG.*index\] \[\[2\]"):
        validate_in_graph([JPEG, PNG, b"GIF89a"])
