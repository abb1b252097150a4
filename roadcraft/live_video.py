"""Reads a camera or a network stream, and skips the frames that arrive while the caller is busy."""

import errno
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from roadcraft.images import BgrImage, PictureError
from roadcraft.video import FrameConverter, VideoFrame

_URL_PATTERN = re.compile(r"(?P<scheme>[a-zA-Z][\w+.-]+)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.DOTALL)
_STREAM_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
_CAMERA_INDEX_PATTERN = re.compile(r"[0-9]{1,2}")
_STREAM_TIMEOUT_SECONDS = 10
# By default, FFmpeg buffers several seconds of a stream to measure its frame rate, and RTSP loses packets over UDP.
_STREAM_OPTIONS = {"analyzeduration": "200000", "fpsprobesize": "0", "rtsp_flags": "prefer_tcp"}
# A wait without a timeout cannot be interrupted by Ctrl-C on Windows.
_POLL_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 1

# Returns a frame's pixels. A skipped frame is never converted.
_PixelLoader = Callable[[], BgrImage]


def is_live_source(source: str) -> bool:
    """Returns whether `source` is a URL, a camera's device file, or a camera's index that is not also a file's name."""
    if _URL_PATTERN.fullmatch(source):
        return True
    path = Path(source)
    return path.is_char_device() or (bool(_CAMERA_INDEX_PATTERN.fullmatch(source)) and not path.exists())


def format_source_name(source: str) -> str:
    """Returns a name for `source` without credentials, which cameras also take in a URL's path and query."""
    match = _URL_PATTERN.fullmatch(source)
    if not match:
        return f"camera {source}"
    # With a later "@", the authority may be the start of a password that contains "/", "?" or "#".
    host = "..." if "@" in match["rest"] else match["authority"].rpartition("@")[2]
    return f"{match['scheme']}://{host}"


class LiveVideoReader:
    """Decodes a camera or a stream on a background thread, and keeps only the newest frame.

    Args:
        source: A camera's index or device file, or a stream's URL.

    Attributes:
        size: The (width, height) of an upright frame.
        pixel_aspect: The displayed width of a pixel, divided by its height.
        frame_count: The number of frames received so far, including the skipped ones.
        read_error: Set once `read_frames` has finished, unless the stream ended normally.

    Raises:
        PictureError: If `source` delivers no frame. No message contains its URL.
    """

    def __init__(self, source: str) -> None:
        self.pixel_aspect = Fraction(1)
        self.frame_count = 1
        self.read_error: str | None = None
        self._is_closed = threading.Event()
        self._condition = threading.Condition()
        self._has_ended = False
        loaders = self._decode_stream(source) if _URL_PATTERN.fullmatch(source) else _capture_camera(source)
        # The source is opened on this thread, because macOS asks for camera access only on the main thread.
        load_pixels = next(loaders, None)
        if load_pixels is None:
            raise PictureError("the stream ended before its first frame")
        height, width, _ = load_pixels().shape
        self.size = (width, height)
        self._start_time = time.perf_counter()
        self._newest_frame: tuple[float, _PixelLoader] | None = (0, load_pixels)
        self._thread = threading.Thread(target=self._receive_frames, args=(loaders,), daemon=True)
        self._thread.start()

    def read_frames(self) -> Iterator[VideoFrame]:
        """Yields the newest frame that has not been yielded yet, with its time of arrival, until the source ends."""
        while True:
            with self._condition:
                while not (self._newest_frame or self._has_ended):
                    self._condition.wait(_POLL_SECONDS)
                if not self._newest_frame:
                    return
                seconds, load_pixels = self._newest_frame
                self._newest_frame = None
            yield VideoFrame(seconds, load_pixels())

    def close(self) -> None:
        """Releases the source, which ends `read_frames`."""
        self._is_closed.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _receive_frames(self, loaders: Generator[_PixelLoader]) -> None:
        try:
            with closing(loaders):
                for load_pixels in loaders:
                    if self._is_closed.is_set():
                        break
                    with self._condition:
                        self._newest_frame = (time.perf_counter() - self._start_time, load_pixels)
                        self.frame_count += 1
                        self._condition.notify()
        except (PictureError, cv2.error) as error:
            self.read_error = str(error)
        finally:
            with self._condition:
                self._has_ended = True
                self._condition.notify()

    def _decode_stream(self, url: str) -> Generator[_PixelLoader]:
        import av  # Imported on first use, because it is slow to load.

        scheme, _, location = url.partition(":")
        if scheme.lower() not in _STREAM_SCHEMES:
            raise PictureError(f"a stream's scheme must be one of {', '.join(_STREAM_SCHEMES)}; got {scheme!r}")
        try:
            with av.open(
                f"{scheme.lower()}:{location}",
                container_options=_STREAM_OPTIONS,
                timeout=_STREAM_TIMEOUT_SECONDS,
                metadata_errors="replace",
            ) as container:
                if not container.streams.video:
                    raise PictureError("the stream has no video")
                stream = container.streams.video[0]
                # A file or an HLS segment arrives at once, so nearly all of its frames would be skipped.
                needs_pacing = bool(container.duration) or container.format.name == "hls"
                converter = None
                for frame in _decode_valid_frames(container, stream):
                    seconds = frame.time or 0
                    if converter is None:
                        converter = FrameConverter(frame, stream.sample_aspect_ratio or Fraction(1))
                        self.pixel_aspect = converter.pixel_aspect
                        time_offset = time.perf_counter() - seconds
                    if needs_pacing:
                        delay = time_offset + seconds - time.perf_counter()
                        if abs(delay) > _STREAM_TIMEOUT_SECONDS:  # The timestamps have a discontinuity.
                            time_offset -= delay
                        else:
                            self._is_closed.wait(delay)
                    yield partial(converter.convert_to_upright_bgr, frame)
        # PyAV's own messages contain the URL.
        except av.ExitError:
            raise PictureError(f"the stream sent no frame for {_STREAM_TIMEOUT_SECONDS} s") from None
        except av.FFmpegError as error:
            if isinstance(error, av.InvalidDataError) or error.errno == errno.EIO:
                raise PictureError(
                    "no video stream was found; check the host, and give the stream's own URL, not its web page's"
                ) from None
            raise PictureError(f"the stream cannot be read: {error.strerror}") from None


def _decode_valid_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Skips undecodable packets, which follow packet loss and precede the first keyframe."""
    import av

    try:
        for packet in container.demux(stream):
            with suppress(av.InvalidDataError):
                yield from packet.decode()
    except av.FFmpegError as error:
        # An HTTP response without a length ends when the server closes the connection, which FFmpeg reports as EIO.
        if error.errno != errno.EIO:
            raise


def _capture_camera(source: str) -> Generator[_PixelLoader]:
    """Uses OpenCV, which numbers the cameras on Windows, macOS and Linux alike. FFmpeg needs their names."""
    capture = cv2.VideoCapture(int(source)) if source.isdecimal() else cv2.VideoCapture(source, cv2.CAP_V4L2)
    try:
        cause = "cannot be opened; check that it is connected, not in use, and that this terminal may access it"
        while True:
            has_frame, pixels = capture.read()
            if not has_frame:
                raise PictureError(cause)
            cause = "the camera stopped sending frames"
            yield partial(np.asarray, pixels, np.uint8)
    finally:
        capture.release()
