import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from model.preprocessing import Crop, Preprocessing
from model.sampling import make_grid, sample_bilinear
from tests.support import encode_image

SIGN_PREPROCESSING = Preprocessing((48, 48))
FRAME_PREPROCESSING = Preprocessing((24, 80), Crop((160, 320), (64, 136)))


def decode_in_graph(preprocessing, encoded):
    return tf.function(preprocessing.decode_and_resize, autograph=False)(tf.constant(encoded)).numpy()


@pytest.mark.parametrize(("image_format", "scale"), [("JPEG", 1), ("PNG", 1), ("JPEG", 2)])
def test_frame_is_cropped_and_keeps_rgb_order(image_format, scale):
    frame = Image.new("RGB", (320, 160), "blue")
    frame.paste("red", (0, 60, 320, 140))
    pixels = decode_in_graph(FRAME_PREPROCESSING, encode_image(frame.resize((320 * scale, 160 * scale)), image_format))
    assert pixels.shape == (24, 80, 3)
    assert np.abs(pixels - np.array([255, 0, 0])).max() < 30


@pytest.mark.parametrize("jpeg_options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
@pytest.mark.parametrize("preprocessing", [FRAME_PREPROCESSING, Preprocessing((66, 200), Crop((121, 321), (33, 121)))])
def test_training_and_serving_decode_identical_pixels(preprocessing, jpeg_options):
    noise = np.random.default_rng(0).integers(256, size=(*preprocessing.image_size, 3), dtype=np.uint8)
    encoded = encode_image(Image.fromarray(noise), "JPEG", **jpeg_options)
    [serving_pixels] = preprocessing.crop_and_resize(preprocessing.decode_request(tf.constant([encoded])))
    assert np.array_equal(decode_in_graph(preprocessing, encoded), serving_pixels)


def test_frame_with_another_aspect_ratio_is_rejected():
    with pytest.raises(tf.errors.InvalidArgumentError, match="the shape of 320x160"):
        decode_in_graph(FRAME_PREPROCESSING, encode_image(Image.new("RGB", (160, 120)), "JPEG"))


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (9, 30), 70), 70),
        (Image.new("I;16", (60, 60), 70 * 257), 70),
        (Image.new("RGBA", (60, 60), (70, 70, 70, 255)), 70),
        (Image.new("RGBA", (60, 60), (0, 0, 0, 0)), 255),
        (Image.new("LA", (60, 60), (70, 255)), 70),
        (Image.new("RGB", (60, 60), (70, 70, 70)).quantize(), 70),
        (Image.new("RGBA", (60, 60), (0, 0, 0, 0)).quantize(), 255),
        (Image.new("1", (60, 60), 0), 0),
    ],
)
def test_every_png_mode_decodes_to_rgb_on_white(image, expected):
    assert (decode_in_graph(SIGN_PREPROCESSING, encode_image(image)) == expected).all()


def test_downscaling_is_antialiased():
    stripes = Image.fromarray(np.tile(np.uint8([0, 0, 255]), (960, 320)))
    assert np.abs(decode_in_graph(SIGN_PREPROCESSING, encode_image(stripes)).astype(int) - 85).max() < 8


@pytest.mark.slow
def test_export_checks_the_pixel_limit_from_the_header(sign_model):
    image = Image.new("RGB", (8, 8))
    # Only the headers declare 10,000 x 10,000 pixels.
    png = bytearray(encode_image(image))
    png[16:24] = struct.pack(">II", 10_000, 10_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = encode_image(image, "JPEG").replace(b"\x08\x00\x08\x00\x08\x03", b"\x08\x27\x10\x27\x10\x03")
    for encoded in (bytes(png), jpeg):
        with pytest.raises(tf.errors.InvalidArgumentError, match="at most 64000000 pixels"):
            sign_model.loaded_model.predict([encoded])


def test_bilinear_sampling_at_and_between_pixel_centers():
    images = tf.reshape(tf.range(16.0), [1, 4, 4, 1])
    x, y = make_grid((4, 4))
    assert sample_bilinear(images, x, y).numpy() == pytest.approx(images.numpy(), abs=0.01)
    assert sample_bilinear(images, x + 0.25, y).numpy()[0, 1, 1, 0] == pytest.approx(5.5)
