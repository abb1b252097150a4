"""Image validation, decoding and encoding outside the TensorFlow graph, shared by training and the clients.

`load_thumbnail` and `load_full_image` convert any supported input to an upright JPEG or PNG that an export can decode,
for classification and for detection respectively. `decode_bgr`, `read_bgr` and `encode_jpeg` handle camera frames in
OpenCV's channel order. They import OpenCV on first use, because it is slow to load and the clients do not need it.
"""

import contextlib
import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 200 * 10**6
# A larger image is downscaled to this many pixels before detection.
MAX_DETECTION_PIXELS = 3840 * 2160
# HEIC is listed so that a phone's images are reported as unreadable instead of being skipped.
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .ppm .pgm .webp .bmp .gif .tif .tiff .avif .heic".split())  # noqa: SIM905
LFS_POINTER = b"version https://git-lfs"
LFS_POINTER_CAUSE = "only a Git LFS pointer; fetch the real file with `git lfs pull`"

_SUPPORTED_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
# MPO and TIFF files may hold several images too, but those are not frames.
_ANIMATION_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_PNG_MODES = ("RGB", "RGBA", "L", "LA", "P", "I;16")
_JPEG_SIGNATURE = b"\xff\xd8"
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, LookupError, RuntimeError, struct.error)
_TRANSPOSING_EXIF_ORIENTATIONS = range(2, 9)
_UINT16_TO_UINT8_DIVISOR = 257
_MAX_JPEG_SIDE = 65_500
# Far above any network's input size, so downscaling to it loses nothing and keeps requests small.
_MAX_THUMBNAIL_SIDE = 512
# Up to this size a network may resolve single pixels, so PNG is used. Above it, JPEG takes a tenth of the bytes.
_MAX_LOSSLESS_PIXELS = 256 * 256
# Larger images are decoded one at a time, so that peak memory does not grow with the CPU count.
_MAX_CONCURRENT_DECODE_PIXELS = 16_000_000
_LARGE_DECODE_LOCK = threading.Lock()

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class RgbArray(Protocol):
    """An array of shape [height, width, 3], with values from 0 to 255 or floats from 0 to 1."""

    def __array__(self) -> Any: ...


ImageInput = str | os.PathLike[str] | bytes | Image.Image | RgbArray
BgrImage = NDArray[np.uint8]


class PictureError(Exception):
    """An image or video is unusable. The message gives the cause, and the caller adds the file name."""


class EncodedImage(NamedTuple):
    """An image prepared for detection.

    Attributes:
        encoded: An upright JPEG or PNG, possibly downscaled.
        size: The original's upright (width, height), before any downscaling.
        exif_transposed: Whether the original was rotated or mirrored according to its EXIF orientation.
    """

    encoded: bytes
    size: tuple[int, int]
    exif_transposed: bool = False

    @property
    def encoded_size(self) -> tuple[int, int]:
        """The (width, height) of `encoded`."""
        return Image.open(io.BytesIO(self.encoded)).size

    def decode(self) -> Image.Image:
        """Returns the image as RGB, with any transparency composited on white."""
        return _convert_to_rgb(Image.open(io.BytesIO(self.encoded)))


def read_image_bytes(path: str | Path) -> bytes:
    """Returns the content of the file at `path`. Raises PictureError if it is unreadable or over `MAX_FILE_BYTES`."""
    try:
        # This makes few system calls. At each one, threads that read many small files contend for the GIL.
        with open(path, "rb", io.DEFAULT_BUFFER_SIZE) as file:  # noqa: PTH123
            byte_count = os.fstat(file.fileno()).st_size
            if byte_count > MAX_FILE_BYTES:
                raise PictureError(f"over the limit of {MAX_FILE_BYTES // 10**6} MB")
            return file.read(byte_count)
    except OSError as error:
        raise PictureError(str(error.strerror).lower()) from None


def to_image_bytes(source: ImageInput) -> bytes:
    """Returns `source` as the bytes of an image file. A PIL image or an array is encoded losslessly, as PNG."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return read_image_bytes(Path(source).expanduser())
    try:
        image = ImageOps.exif_transpose(source) if isinstance(source, Image.Image) else _convert_array(source)
        return encode_png(image if image.mode in _PNG_MODES else image.convert("RGB"))
    except _DECODING_ERRORS as error:
        raise PictureError(f"damaged: {error}") from None


def _convert_array(pixels: RgbArray) -> Image.Image:
    array = np.asarray(pixels)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_image_shape = array.size > 0 and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
    if array.dtype.kind not in "uif" or not has_image_shape:
        raise PictureError(
            f"not a path, bytes, a PIL image or [height, width, 3] of RGB, but {array.dtype} {array.shape}"
        )
    if not 0 <= array.min() <= array.max() <= 255:
        raise PictureError(f"pixels must be from 0 to 255, or floats from 0 to 1; got {array.min()} to {array.max()}")
    scale = 255.0 if array.dtype.kind == "f" and array.max() <= 1 else 1.0
    return Image.fromarray(np.round(array * scale).astype(np.uint8))


def _make_format_error(content: bytes, default_message: str) -> PictureError:
    if not content:
        return PictureError("empty")
    return PictureError(LFS_POINTER_CAUSE if content.startswith(LFS_POINTER) else default_message)


def compute_max_png_bytes(pixel_count: Any) -> Any:
    """Returns the largest size of a PNG that an export decodes: 16-bit RGBA without compression, and some metadata."""
    return 9 * pixel_count + 2**17


def verify_image(content: bytes) -> tuple[int, int]:
    """Checks a JPEG or PNG for corruption, which lenient decoders conceal, and returns its (width, height).

    Raises:
        PictureError: If `content` is corrupt or in another format.
    """
    try:
        if content.startswith(_JPEG_SIGNATURE):
            height, width, *_ = simplejpeg.decode_jpeg_header(content)
            if width * height <= MAX_PIXELS:
                simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
            return width, height
        image = Image.open(io.BytesIO(content), formats=["PNG"])
        image.verify()
        return image.size
    except UnidentifiedImageError:
        raise _make_format_error(content, "not a JPEG or PNG") from None
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise PictureError(f"damaged: {error}") from None


def load_thumbnail(
    source: ImageInput, get_max_side: Callable[[tuple[int, int]], int] = lambda size: _MAX_THUMBNAIL_SIDE
) -> bytes:
    """Returns `source` as an upright JPEG or PNG of limited size. Bytes that already qualify are returned as they are.

    Args:
        source: The image.
        get_max_side: Maps the image's (width, height) to the maximum side length of the result, in pixels.

    Raises:
        PictureError: If `source` is unreadable, corrupt, in an unsupported format or over `MAX_PIXELS`.
    """
    content = to_image_bytes(source)
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_SUPPORTED_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        max_side = get_max_side(image.size)
        needs_transpose = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        # An export's decoder supports an alpha channel, but not a transparent color key.
        has_color_key = "transparency" in image.info
        is_oversized_png = image.format == "PNG" and len(content) > compute_max_png_bytes(image.width * image.height)
        if max(image.size) <= max_side and not (needs_transpose or has_color_key or is_oversized_png):
            # Anything but a valid JPEG or PNG is decoded, or rejected, below.
            with contextlib.suppress(PictureError, *_DECODING_ERRORS):
                if image.format == "PNG":
                    image.verify()
                else:
                    verify_image(content)
                return content
            if image.format == "PNG":  # Pillow cannot decode an image after verifying it.
                image = Image.open(io.BytesIO(content), formats=["PNG"])
        image.draft(None, (max_side, max_side))
        is_large = image.width * image.height > _MAX_CONCURRENT_DECODE_PIXELS
        with _LARGE_DECODE_LOCK if is_large else contextlib.nullcontext():
            return encode_thumbnail(image, max_side)
    except Image.DecompressionBombError:
        raise PictureError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        message = f"not an image in a supported format ({', '.join(_SUPPORTED_FORMATS)})"
        raise _make_format_error(content, message) from None
    except _DECODING_ERRORS as error:
        raise PictureError(f"damaged: {error}") from None


def load_full_image(source: ImageInput, *, downscale: bool = True) -> EncodedImage:
    """Loads `source` at the resolution that detecting small signs needs.

    Args:
        source: The image.
        downscale: Whether to limit it to `MAX_DETECTION_PIXELS`. Boxes detected in a downscaled image must be scaled
            back to the result's `size`.

    Raises:
        PictureError: If `source` is unusable, as for `load_thumbnail`.
    """
    content = to_image_bytes(source)
    encoded = load_thumbnail(content, _get_max_detection_side if downscale else max)
    original = Image.open(io.BytesIO(content))
    upright = Image.open(io.BytesIO(encoded))
    long_side, short_side = sorted(original.size, reverse=True)
    size = (long_side, short_side) if upright.width > upright.height else (short_side, long_side)
    return EncodedImage(encoded, size, has_exif_orientation(original))


def _get_max_detection_side(size: tuple[int, int]) -> int:
    scale = min(1, math.sqrt(MAX_DETECTION_PIXELS / math.prod(size)))
    return min(_MAX_JPEG_SIDE, int(max(size) * scale))


def has_exif_orientation(image: Image.Image) -> bool:
    """Returns whether the EXIF orientation of `image` rotates or mirrors it."""
    # Pillow decodes an entire PNG to look for EXIF data that is not in its header.
    may_have_exif = image.format != "PNG" or "exif" in image.info
    return may_have_exif and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_EXIF_ORIENTATIONS


def is_animation(source: Path | bytes) -> bool:
    """Returns whether `source`, a path or a file's content, is a GIF, WebP, PNG or AVIF with several frames."""
    # This saves opening the most common files.
    if source.startswith(_JPEG_SIGNATURE) if isinstance(source, bytes) else source.suffix.lower() in (".jpg", ".jpeg"):
        return False
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(file, formats=_ANIMATION_FORMATS) as image:
            return getattr(image, "is_animated", False)
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        return False


def read_animation_frames(path: Path) -> Iterator[tuple[Image.Image, float]]:
    """Yields each frame of an animation as RGB, with the duration in milliseconds that the file gives it, or 0.

    Raises:
        PictureError: If a frame is corrupt or over `MAX_PIXELS`.
    """
    try:
        with Image.open(path, formats=_ANIMATION_FORMATS) as animation:
            for frame in ImageSequence.Iterator(animation):
                if frame.width * frame.height > MAX_PIXELS:
                    raise PictureError(f"over the limit of {MAX_PIXELS // 10**6} megapixels")
                yield _convert_to_rgb(frame), frame.info.get("duration", 0)
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise PictureError(f"damaged: {error}") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    image = _scale_to_8_bits(image)
    return _composite_on_white(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    return image.point(lambda value: value / _UINT16_TO_UINT8_DIVISOR) if image.mode.startswith("I") else image


def _composite_on_white(rgba_image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", rgba_image.size, "white"), rgba_image).convert("RGB")


def encode_thumbnail(image: Image.Image, max_side: int = _MAX_THUMBNAIL_SIDE) -> bytes:
    """Encodes `image` upright, within `max_side` pixels and composited on white. It may modify `image` in place."""
    image = _scale_to_8_bits(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    image.thumbnail((max_side, max_side))
    ImageOps.exif_transpose(image, in_place=True)
    if mode == "RGBA":
        image = _composite_on_white(image)
    image.info.clear()
    if image.width * image.height <= _MAX_LOSSLESS_PIXELS:
        return encode_png(image)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    """Encodes `image` as an uncompressed PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


@contextlib.contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Runs each OpenCV call in its calling thread, within the block or the decorated function.

    OpenCV's workers spin after each call. On small images, that takes the cores from callers that run in parallel.
    """
    import cv2

    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def decode_bgr(encoded: bytes, size: tuple[int, int] | None = None) -> BgrImage:
    """Decodes an image to shape [height, width, 3], resized to `size`, a (height, width), if that is given."""
    import cv2

    frame: Any = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    return resize_bgr(frame, size) if size else frame


def resize_bgr(frame: BgrImage, size: tuple[int, int]) -> BgrImage:
    """Returns `frame` at `size`, a (height, width), by area averaging. It is not copied if it has that size."""
    import cv2

    return frame if frame.shape[:2] == size else np.asarray(cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA))


def read_bgr(path: str | Path, size: tuple[int, int]) -> BgrImage:
    """Reads and decodes the image at `path`, resized to `size`, a (height, width)."""
    return decode_bgr(read_image_bytes(path), size)


def encode_jpeg(frame: BgrImage, quality: int = 90) -> bytes:
    """Encodes `frame` as a JPEG of the given `quality`, from 0 to 100."""
    import cv2

    _, encoded = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()
