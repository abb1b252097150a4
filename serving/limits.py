"""The limits of one request to a model server, and their error messages.

An export enforces them in its graph (`model.decoding`). The local server also enforces them from the images' headers,
because older exports do not, and splits a large request into chunks that take about a second each.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import simplejpeg

MAX_IMAGES = 1024
MAX_IMAGE_PIXELS = 64_000_000
# This allows 128 frames of 1920x1080.
MAX_REQUEST_PIXELS = 270_000_000
# A JPEG decoder passes over the entire image for each scan. Encoders write up to about a dozen.
MAX_SCANS = 100
# Resizing an image with a shorter side takes as much time and memory as resizing one with this side.
_MIN_COUNTED_SIDE = 128
# The largest batch that the sign client sends: 128 images of 512x512.
_MAX_SMALL_CHUNK_PIXELS = 128 * 512**2

JPEG_SCAN_MARKER = b"\xff\xda\x00"
JPEG_HEADER = b"\xff\xd8"
PNG_HEADER = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
# The width and the height follow PNG_HEADER, as big-endian 32-bit integers.
PNG_SIZE_BYTES = 8
_PNG_SIGNATURE_BYTES = 8
# A chunk has a length and a type before its data, and a checksum after it.
_PNG_CHUNK_OVERHEAD_BYTES = 12
_PNG_PIXEL_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by color type
# A PNG may have this many chunks, and one more for each row and each KiB.
_MIN_PNG_CHUNK_LIMIT = 1000
# Deflate expands data about a thousandfold at most, so this bounds the memory of one step.
_INFLATE_STEP_BYTES = 2**14
# A call into C holds the GIL. With this much data, it delays a steering request by a fraction of a millisecond.
GIL_STEP_BYTES = 2**17

# The value received is appended to the first three.
IMAGE_COUNT_MESSAGE = f"A request must hold 1 to {MAX_IMAGES} images; got"
IMAGE_PIXELS_MESSAGE = f"An image may have at most {MAX_IMAGE_PIXELS} pixels; its height and width are"
REQUEST_PIXELS_MESSAGE = (
    f"A request may have at most {MAX_REQUEST_PIXELS} pixels in all; send fewer images. These count as"
)
SCAN_COUNT_MESSAGE = f"A JPEG may have at most {MAX_SCANS} scans."
FORMAT_MESSAGE = "An image must be a JPEG or a PNG."
PNG_BYTES_MESSAGE = "A PNG has more data than its pixels need; save it again without metadata."
IMAGE_INDEX_MESSAGE = "The invalid image is at index"


class RequestChunk(NamedTuple):
    """Consecutive images of a request that the local server runs together."""

    indices: slice
    pixel_count: int

    @property
    def image_count(self) -> int:
        return self.indices.stop - self.indices.start

    @property
    def is_large(self) -> bool:
        """Whether the chunk has more pixels than any batch of the sign client."""
        return self.pixel_count > _MAX_SMALL_CHUNK_PIXELS


def count_pixels(
    height: Any, width: Any, decoded_size: tuple[int, int] = (0, 0), maximum: Callable[[Any, int], Any] = max
) -> Any:
    """Returns the number of pixels that an image counts toward MAX_REQUEST_PIXELS.

    Args:
        height: The height in the image's header, as an integer or as a tensor of several images' heights.
        width: The width, likewise.
        decoded_size: The height and width to which the image is resized, if known. No side counts as less.
        maximum: The elementwise maximum for the type of `height`, such as `tf.maximum`.
    """
    min_height, min_width = (max(side, _MIN_COUNTED_SIDE) for side in decoded_size)
    return maximum(height, min_height) * maximum(width, min_width)


def split_request(images: Sequence[bytes]) -> list[RequestChunk]:
    """Splits the encoded `images` into chunks that each hold one image or at most MAX_IMAGE_PIXELS pixels.

    Raises:
        ValueError: If the request exceeds a limit.
    """
    if not 0 < len(images) <= MAX_IMAGES:
        raise ValueError(f"{IMAGE_COUNT_MESSAGE} {len(images)}")
    chunks = []
    chunk_start = 0
    chunk_pixels = 0
    for index, image in enumerate(images):
        with name_invalid_image(index, len(images)):
            image_pixels = _count_encoded_pixels(image)
        if chunk_pixels and chunk_pixels + image_pixels > MAX_IMAGE_PIXELS:
            chunks.append(RequestChunk(slice(chunk_start, index), chunk_pixels))
            chunk_start = index
            chunk_pixels = 0
        chunk_pixels += image_pixels
    chunks.append(RequestChunk(slice(chunk_start, len(images)), chunk_pixels))
    total_pixels = sum(chunk.pixel_count for chunk in chunks)
    if total_pixels > MAX_REQUEST_PIXELS:
        raise ValueError(f"{REQUEST_PIXELS_MESSAGE} {total_pixels}")
    return chunks


def sanitize_images(images: Sequence[bytes], indices: slice) -> list[bytes]:
    """Returns `images[indices]` in a form whose decoding time is bounded by the pixel counts in their headers.

    TensorFlow's PNG decoder inflates all compressed metadata, which is removed, and all surplus pixel data.

    Raises:
        ValueError: If a PNG has surplus pixel data or too many chunks.
    """
    sanitized_images = []
    for index in range(len(images))[indices]:
        image = images[index]
        with name_invalid_image(index, len(images)):
            sanitized_images.append(_sanitize_png(image) if image.startswith(PNG_HEADER) else image)
    return sanitized_images


def count_occurrences(data: bytes, pattern: bytes) -> int:
    """Returns `data.count(pattern)` for a `pattern` that cannot overlap itself, without holding the GIL for long."""
    window_bytes = GIL_STEP_BYTES + len(pattern) - 1
    return sum(data.count(pattern, start, start + window_bytes) for start in range(0, len(data), GIL_STEP_BYTES))


@contextmanager
def name_invalid_image(index: int, image_count: int) -> Iterator[None]:
    """Appends `index` to the message of a ValueError, if the request has several images."""
    try:
        yield
    except ValueError as error:
        if image_count == 1:
            raise
        raise ValueError(f"{str(error).rstrip('.')}. {IMAGE_INDEX_MESSAGE} {index}") from None


def _read_png_size(png: bytes) -> tuple[int, int]:
    width_and_height = png[len(PNG_HEADER) : len(PNG_HEADER) + PNG_SIZE_BYTES]
    return int.from_bytes(width_and_height[4:]), int.from_bytes(width_and_height[:4])


def _sanitize_png(png: bytes) -> bytes:
    height, width = _read_png_size(png)
    max_chunk_count = _MIN_PNG_CHUNK_LIMIT + height + len(png) // 1024
    kept_chunks = [png[:_PNG_SIGNATURE_BYTES]]
    pixel_data = []
    offset = _PNG_SIGNATURE_BYTES
    for _ in range(max_chunk_count):
        chunk = png[offset : offset + _PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(png[offset : offset + 4])]
        offset += len(chunk)
        chunk_type = chunk[4:8]
        if chunk_type in _PNG_PIXEL_CHUNK_TYPES:
            kept_chunks.append(chunk)
        if chunk_type == b"IDAT":
            pixel_data.append(chunk[8:-4])
        if chunk_type == b"IEND" or offset == len(png):
            break
    else:
        raise ValueError(f"A PNG of this size may have at most {max_chunk_count} chunks")

    bit_depth, color_type = kept_chunks[1][8 + PNG_SIZE_BYTES :][:2].ljust(2, b"\0")
    row_bytes = 2 + width * min(bit_depth, 16) * _PNG_CHANNEL_COUNTS.get(color_type, 0) // 8
    # The margin is for interlacing, and for encoders that write a little too much.
    if _inflates_beyond(b"".join(pixel_data), max_bytes=2 * height * row_bytes + 1024):
        raise ValueError(PNG_BYTES_MESSAGE)
    return b"".join(kept_chunks)


def _inflates_beyond(compressed: bytes, max_bytes: int) -> bool:
    decompressor = zlib.decompressobj()
    remaining_bytes = max_bytes
    with suppress(zlib.error):  # The PNG decoder stops at the same error.
        for start in range(0, len(compressed), _INFLATE_STEP_BYTES):
            step = compressed[start : start + _INFLATE_STEP_BYTES]
            remaining_bytes -= len(decompressor.decompress(step, remaining_bytes + 1))
            if remaining_bytes < 0 or decompressor.eof:
                break
    return remaining_bytes < 0


def _count_encoded_pixels(image: bytes) -> int:
    """Applies `count_pixels` to the header of `image`, and raises ValueError if it exceeds a per-image limit."""
    if image.startswith(PNG_HEADER):
        height, width = _read_png_size(image)
    elif image.startswith(JPEG_HEADER):
        if count_occurrences(image, JPEG_SCAN_MARKER) > MAX_SCANS:
            raise ValueError(SCAN_COUNT_MESSAGE)
        try:
            height, width, *_ = simplejpeg.decode_jpeg_header(image, strict=False)
        except (ValueError, KeyError):
            return MAX_IMAGE_PIXELS  # The export decodes some rare JPEG variants that simplejpeg cannot read.
    else:
        return 0  # The export rejects other formats before it decodes anything.
    if height * width > MAX_IMAGE_PIXELS:
        raise ValueError(f"{IMAGE_PIXELS_MESSAGE} [{height} {width}]")
    return count_pixels(height, width)
