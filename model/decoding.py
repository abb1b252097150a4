"""Decodes JPEG and PNG bytes inside the graph, after checking the sizes that their headers declare.

Every size in this module is a height and a width, in pixels. `serving.limits` defines the limits.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from roadcraft.images import MAX_DETECTION_PIXELS, compute_max_png_bytes
from serving import limits

# The maximum difference between a frame's width and the width that the camera's aspect ratio implies.
_ASPECT_TOLERANCE_PIXELS = 24


def read_declared_size(encoded: tf.Tensor) -> tf.Tensor:
    """Returns the height and width in the header of one JPEG or PNG, as int32 [2]."""
    return tf.cond(
        _is_png(encoded), lambda: tf.reshape(_read_png_sizes(encoded), [2]), lambda: _read_jpeg_size(encoded)
    )


def validate_request(images: tf.Tensor, decoded_size: tuple[int, int]) -> tf.Tensor:
    """Asserts that a request is within the limits on its image count, its pixels, its JPEG scans and its PNG bytes.

    Args:
        images: The encoded images, string [n].
        decoded_size: The size to which each image will be decoded. A smaller image counts as this size.

    Returns:
        The declared size of each image, as int32 [n, 2], with a control dependency on the assertions.
    """
    image_count = tf.size(images)
    is_count_valid = (image_count > 0) & (image_count <= limits.MAX_IMAGES)
    is_jpeg = tf.strings.substr(images, 0, len(limits.JPEG_HEADER)) == limits.JPEG_HEADER
    assertions = [
        tf.debugging.Assert(is_count_valid, [limits.IMAGE_COUNT_MESSAGE, image_count]),
        _assert_each_image(is_jpeg | _is_png(images), limits.FORMAT_MESSAGE),
    ]
    with tf.control_dependencies(assertions):
        images = tf.identity(images)

    # Reading headers one at a time is slow, and only JPEGs require it.
    jpeg_indices = tf.where(is_jpeg)
    jpegs = tf.gather_nd(images, jpeg_indices)
    size_spec = tf.TensorSpec([2], tf.int32)
    jpeg_sizes = tf.map_fn(_read_jpeg_size, jpegs, fn_output_signature=size_spec, parallel_iterations=1)
    declared_sizes = tf.tensor_scatter_nd_update(_read_png_sizes(images), jpeg_indices, jpeg_sizes)

    heights, widths = tf.unstack(tf.cast(declared_sizes, tf.float64), num=2, axis=1)
    pixel_count = tf.reduce_sum(limits.count_pixels(heights, widths, decoded_size, tf.maximum))
    # The sparse result has as many columns as the image with the most scans has chunks, which is its scans plus 1.
    chunks = tf.raw_ops.StringSplitV2(input=jpegs, sep=limits.JPEG_SCAN_MARKER, maxsplit=limits.MAX_SCANS + 1)
    # The decoder inflates surplus data and metadata, which a graph cannot measure, so their compressed size is limited.
    is_byte_count_valid = tf.cast(tf.strings.length(images), tf.float64) <= compute_max_png_bytes(heights * widths)
    assertions = [
        _assert_each_image(is_jpeg | is_byte_count_valid, limits.PNG_BYTES_MESSAGE),
        tf.debugging.Assert(pixel_count <= limits.MAX_REQUEST_PIXELS, [limits.REQUEST_PIXELS_MESSAGE, pixel_count]),
        tf.debugging.Assert(chunks.shape[1] <= limits.MAX_SCANS + 1, [limits.SCAN_COUNT_MESSAGE]),
    ]
    with tf.control_dependencies(assertions):
        return tf.identity(declared_sizes)


def decode_image(encoded: tf.Tensor, declared_size: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Decodes a JPEG or PNG to uint8 RGB and resizes it to `size` with antialiasing. Transparency becomes white."""

    def decode_png() -> tf.Tensor:
        # With channels=4, the decoder would make a PNG with a small palette transparent.
        image = _resize_image(tf.io.decode_png(encoded, channels=0), size)
        rgb = tf.cond(tf.shape(image)[-1] == 3, lambda: image, lambda: _composite_on_white(image))
        return tf.ensure_shape(rgb, [*image.shape[:2], 3])

    def decode_jpeg() -> tf.Tensor:
        return _resize_image(tf.io.decode_jpeg(encoded, channels=3), size)

    is_within_limit = tf.abs(tf.reduce_prod(tf.cast(declared_size, tf.float64))) <= limits.MAX_IMAGE_PIXELS
    with tf.control_dependencies([tf.debugging.Assert(is_within_limit, [limits.IMAGE_PIXELS_MESSAGE, declared_size])]):
        image = tf.cond(_is_png(encoded), decode_png, decode_jpeg)
    return tf.saturate_cast(image + 0.5, tf.uint8)


def decode_images(images: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Validates a request and applies `decode_image` to each of its `images`: uint8 [n, *size, 3]."""
    declared_sizes = validate_request(images, size)
    return _map_decoder(lambda image, declared_size: decode_image(image, declared_size, size), images, declared_sizes)


def decode_scene(encoded: tf.Tensor, declared_size: tf.Tensor) -> tf.Tensor:
    """Decodes an image to uint8 RGB at `declared_size`, downscaled uniformly if it exceeds MAX_DETECTION_PIXELS."""
    sides = tf.cast(declared_size, tf.float32)
    scale = tf.minimum(1.0, tf.sqrt(MAX_DETECTION_PIXELS / tf.abs(tf.reduce_prod(sides))))
    return tf.cond(
        _is_png(encoded) | (scale < 1),
        lambda: decode_image(encoded, declared_size, tf.maximum(tf.cast(sides * scale, tf.int32), 1)),
        lambda: tf.io.decode_jpeg(encoded, channels=3),
    )


def decode_frame(
    encoded: tf.Tensor,
    declared_size: tf.Tensor,
    frame_size: tuple[int, int],
    downscale_factor: int,
    rows: slice = slice(None),
) -> tf.Tensor:
    """Decodes a camera frame to uint8 RGB. A JPEG of `frame_size` is scaled and cropped in the decoder, for speed.

    Args:
        encoded: A JPEG or PNG of any size with the aspect ratio of `frame_size`.
        declared_size: The size in the header of `encoded`.
        frame_size: The size of the camera's frames.
        downscale_factor: The ratio of `frame_size` to the decoded size.
        rows: The rows to keep, at the decoded size.
    """
    height, width = frame_size
    decoded_size = compute_decoded_size(frame_size, downscale_factor)
    first_row, end_row, _ = rows.indices(decoded_size[0])

    def decode_directly() -> tf.Tensor:
        crop_window = [first_row, 0, end_row - first_row, decoded_size[1]]
        return tf.raw_ops.DecodeAndCropJpeg(
            contents=encoded, crop_window=crop_window, channels=3, ratio=downscale_factor
        )

    def decode_and_resize() -> tf.Tensor:
        # The crop is defined in rows, so it would select different content from a frame of another aspect ratio.
        sides = tf.cast(declared_size, tf.float32)
        has_same_aspect = tf.abs(sides[1] - sides[0] * (width / height)) <= _ASPECT_TOLERANCE_PIXELS
        message = [f"A frame must have the shape of {width}x{height}; its height and width are", declared_size]
        with tf.control_dependencies([tf.debugging.Assert(has_same_aspect, message)]):
            return decode_image(tf.identity(encoded), declared_size, decoded_size)[first_row:end_row]

    frame = tf.cond(_is_jpeg_of_size(encoded, declared_size, frame_size), decode_directly, decode_and_resize)
    return tf.ensure_shape(frame, (end_row - first_row, decoded_size[1], 3))


def decode_frames(images: tf.Tensor, frame_size: tuple[int, int], downscale_factor: int) -> tf.Tensor:
    """Validates a request and applies `decode_frame` to each of its `images`: uint8 [n, height, width, 3]."""

    def decode_jpeg(image: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_jpeg(image, channels=3, ratio=downscale_factor)

    def decode_any_format(image: tf.Tensor, declared_size: tf.Tensor) -> tf.Tensor:
        return decode_frame(image, declared_size, frame_size, downscale_factor)

    declared_sizes = validate_request(images, frame_size)
    # One branch for the batch is faster than one for each image.
    frames = tf.cond(
        _is_jpeg_of_size(images, declared_sizes, frame_size),
        lambda: _map_decoder(decode_jpeg, images),
        lambda: _map_decoder(decode_any_format, images, declared_sizes),
    )
    return tf.ensure_shape(frames, (None, *compute_decoded_size(frame_size, downscale_factor), 3))


def compute_decoded_size(frame_size: tuple[int, int], downscale_factor: int) -> tuple[int, int]:
    """Returns the size to which the JPEG decoder scales a frame."""
    return math.ceil(frame_size[0] / downscale_factor), math.ceil(frame_size[1] / downscale_factor)


def _assert_each_image(is_valid: tf.Tensor, message: str) -> tf.Operation:
    """Asserts `is_valid`, bool [n], with an error that gives the index of an invalid image."""
    data = [tf.constant(message), tf.constant(limits.IMAGE_INDEX_MESSAGE), tf.where(~is_valid)]
    # Unlike tf.debugging.Assert, the raw op adds no conditional to the graph.
    return tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=data, summarize=1)


def _is_png(encoded: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(encoded, 0, len(limits.PNG_HEADER)) == limits.PNG_HEADER


def _is_jpeg_of_size(encoded: tf.Tensor, declared_size: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Returns one boolean. For a batch, it is true only if every image matches."""
    return tf.reduce_all(declared_size == size) & ~tf.reduce_any(_is_png(encoded))


def _read_png_sizes(encoded: tf.Tensor) -> tf.Tensor:
    size_offset = len(limits.PNG_HEADER)
    size_end = size_offset + limits.PNG_SIZE_BYTES
    padded = tf.strings.substr(encoded, 0, size_end) + bytes(size_end)
    width_and_height = tf.strings.substr(padded, size_offset, limits.PNG_SIZE_BYTES)
    return tf.io.decode_raw(width_and_height, tf.int32, little_endian=False)[..., ::-1]


def _read_jpeg_size(encoded: tf.Tensor) -> tf.Tensor:
    return tf.image.extract_jpeg_shape(encoded)[:2]


def _resize_image(image: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    # Upscaling needs no antialiasing, and the kernel without it is much faster.
    is_upscaling = tf.reduce_all(tf.shape(image)[:2] <= size)
    return tf.cond(
        is_upscaling, lambda: tf.image.resize(image, size), lambda: tf.image.resize(image, size, antialias=True)
    )


def _composite_on_white(image: tf.Tensor) -> tf.Tensor:
    """Converts gray, gray with alpha, or RGBA to RGB."""
    channel_count = tf.shape(image)[-1]
    color = tf.gather(image, tf.where(channel_count < 3, 0, tf.range(3)), axis=-1)
    return 255 + (color - 255) * tf.where(channel_count % 2 == 0, image[..., -1:] / 255, 1.0)


def _map_decoder(decode: Callable[..., tf.Tensor], *batches: tf.Tensor) -> tf.Tensor:
    return tf.map_fn(lambda arguments: decode(*arguments), batches, fn_output_signature=tf.uint8, parallel_iterations=4)
