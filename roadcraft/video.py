"""Reads the frames of a video or an animation, and writes frames as an H.264 MP4 that browsers can play."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
import simplejpeg

from roadcraft.images import BgrImage, PictureError, is_animation, read_animation_frames

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .mts .wmv .flv .3gp".split())  # noqa: SIM905

_DEFAULT_FPS = 30.0
_MAX_FPS = 1000
_MAX_FPS_DENOMINATOR = 10_000
_MIN_TIME_BASE = Fraction(1, 90_000)
# A valid file's packets may end this much earlier than the duration in its header.
_DURATION_TOLERANCE_SECONDS = 1
_ANIMATION_TIME_BASE = Fraction(1, 1000)
# Browsers show a frame for the default duration if its own is under the minimum.
_MIN_ANIMATION_FRAME_MS = 11
_DEFAULT_ANIMATION_FRAME_MS = 100
# The size of an MPEG-TS packet and the offset of its sync byte, in .ts files and in camcorders' .mts files.
_TS_PACKET_LAYOUTS = ((188, 0), (192, 4))
_TS_SYNC_BYTE = b"\x47"
_EBML_SIGNATURE = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
# Detection on a 4K frame would take four times as long, to find signs that later frames show larger anyway.
_MAX_ENCODED_PIXELS = 1920 * 1080
_JPEG_QUALITY = 92
_ROTATE_CODES = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}


class VideoFrame(NamedTuple):
    """An upright frame, its time from the start of the video, and its duration, which is 0 if unknown."""

    seconds: float
    pixels: BgrImage
    duration_seconds: float = 0

    def encode_jpeg(self, pixel_aspect: Fraction = Fraction(1)) -> bytes:
        """Encodes the frame for a detection request, with square pixels and at most as many as 1080p has."""
        pixels: Any = self.pixels
        height, width, _ = pixels.shape
        display_width = width * float(pixel_aspect)
        scale = min(1, (_MAX_ENCODED_PIXELS / (height * display_width)) ** 0.5)
        size = (max(1, round(display_width * scale)), max(1, round(height * scale)))
        if size != (width, height):
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), _JPEG_QUALITY, "BGR", "420", fastdct=True)


def is_video(path: Path) -> bool:
    """Returns whether `path` has a video's suffix or is an animated image."""
    return path.suffix.lower() in VIDEO_SUFFIXES or (path.is_file() and is_animation(path))


class FrameConverter:
    """Converts the PyAV frames of one stream to upright BGR arrays of the size of `first_frame`.

    Attributes:
        pixel_aspect: The displayed width of a pixel of an upright frame, divided by its height.
    """

    def __init__(self, first_frame: Any, stored_pixel_aspect: Fraction) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter: Any = VideoReformatter()
        self._width = first_frame.width
        self._height = first_frame.height
        self._rotate_code = _ROTATE_CODES.get(first_frame.rotation % 360)
        is_transposed = self._rotate_code in (cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_90_COUNTERCLOCKWISE)
        self.pixel_aspect = 1 / stored_pixel_aspect if is_transposed else stored_pixel_aspect

    def convert_to_upright_bgr(self, frame: Any) -> BgrImage:
        bgr_frame = self._reformatter.reformat(
            frame,
            # The resolution may change within a stream.
            width=self._width,
            height=self._height,
            format="bgr24",
            # PyAV applies the frame's own color matrix and range only if the destination's differ from them.
            dst_colorspace="ITU601",
            src_color_range=frame.color_range,
        )
        pixels: Any = bgr_frame.to_ndarray()
        return np.ascontiguousarray(pixels) if self._rotate_code is None else cv2.rotate(pixels, self._rotate_code)


class VideoReader:
    """Reads a video or an animation once. The constructor raises PictureError if it has no decodable frame.

    Attributes:
        size: The (width, height) of an upright frame.
        pixel_aspect: The displayed width of a pixel of an upright frame, divided by its height.
        fps: The average frame rate or, for an animation, that of its first frame.
        time_base: The unit of the file's timestamps, in seconds.
        frame_count: The number of frames according to the header, or 0 if unknown.
        read_error: Set once `read_frames` has finished, if the file was truncated or corrupt.
    """

    def __init__(self, path: str | Path) -> None:
        import av  # Imported on first use, because it is slow to load and most commands handle no video.

        # The path is absolute, so that FFmpeg cannot interpret a file name as a protocol.
        self._path = Path(path).expanduser().absolute()
        if not self._path.is_file():
            raise PictureError("no such file")
        self.pixel_aspect = Fraction(1)
        self.frame_count = 0
        self.read_error: str | None = None
        self._start_seconds = 0.0
        self._is_truncated = False
        self._has_corrupt_frames = False
        self._decoded_frames = self._decode_animation() if is_animation(self._path) else self._decode_video()
        try:
            self._first_frame = next(self._decoded_frames)
        except (av.FFmpegError, IndexError, StopIteration):
            cause = "truncated: no frame could be read" if _is_shorter_than_declared(self._path) else None
            raise PictureError(cause or "not a video that can be read; convert it to H.264 MP4") from None
        self._converter = FrameConverter(self._first_frame, self.pixel_aspect)
        self.pixel_aspect = self._converter.pixel_aspect
        height, width, _ = self._converter.convert_to_upright_bgr(self._first_frame).shape
        self.size = (width, height)

    def _decode_video(self) -> Iterator[Any]:
        """Sets the attributes that the header gives, and yields every decodable PyAV frame."""
        import av

        with av.open(str(self._path), metadata_errors="replace") as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            fps = float(stream.average_rate or stream.guessed_rate or 0)
            self.fps = fps if 0 < fps < _MAX_FPS else _DEFAULT_FPS
            self.time_base = stream.time_base or _MIN_TIME_BASE
            self.pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
            self._start_seconds = float((stream.start_time or 0) * self.time_base)
            duration_seconds = (container.duration or 0) / av.time_base
            self.frame_count = max(0, stream.frames or round(duration_seconds * self.fps))

            has_decoded_frame = False
            # The final None drains the decoder.
            for packet in chain(self._demux_packets(container, stream, duration_seconds), [None]):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    # A valid stream may begin with packets that refer to a keyframe from before its start.
                    self._has_corrupt_frames |= has_decoded_frame
                    continue
                for frame in frames:
                    has_decoded_frame = True
                    self._has_corrupt_frames |= frame.is_corrupt
                    frame.time_base = self.time_base
                    yield frame

    def _demux_packets(self, container: Any, stream: Any, duration_seconds: float) -> Iterator[Any]:
        """Yields the packets of `stream`, and then sets `_is_truncated`."""
        import av

        end_seconds = 0.0
        is_last_packet_partial = False
        try:
            # The header's duration is that of the longest stream, which may be the audio.
            for packet in container.demux():
                if not packet.size:
                    continue
                is_last_packet_partial = packet.is_corrupt
                end_timestamp = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                end_seconds = max(end_seconds, float(end_timestamp * (packet.time_base or 0)))
                if packet.stream_index == stream.index:
                    yield packet
        except av.FFmpegError:
            self._has_corrupt_frames = True
        has_early_end = end_seconds + 1 / self.fps + _DURATION_TOLERANCE_SECONDS < duration_seconds
        self._is_truncated = is_last_packet_partial or has_early_end or _is_shorter_than_declared(self._path)

    def _decode_animation(self) -> Iterator[Any]:
        """Like `_decode_video`, but with Pillow, because FFmpeg reads no animated WebP and ignores truncation."""
        import av

        self.time_base = _ANIMATION_TIME_BASE
        elapsed_ms = 0
        try:
            for image, duration_ms in read_animation_frames(self._path):
                frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
                frame.time_base = self.time_base
                frame.pts = elapsed_ms
                frame.duration = (
                    round(duration_ms) if duration_ms >= _MIN_ANIMATION_FRAME_MS else _DEFAULT_ANIMATION_FRAME_MS
                )
                if not elapsed_ms:
                    self.fps = float(1 / (frame.duration * self.time_base))
                elapsed_ms += frame.duration
                yield frame
        except PictureError:
            if not elapsed_ms:
                raise
            self._is_truncated = True

    def read_frames(self) -> Iterator[VideoFrame]:
        """Yields the frames with strictly increasing times, and then sets `read_error` if any were lost."""
        seconds = -1 / self.fps
        for frame in chain([self._first_frame], self._decoded_frames):
            timestamp = (frame.time or 0) - self._start_seconds
            seconds = timestamp if timestamp > seconds else seconds + 1 / self.fps
            duration_seconds = float((frame.duration or 0) * self.time_base)
            yield VideoFrame(seconds, self._converter.convert_to_upright_bgr(frame), duration_seconds)
        if self._is_truncated:
            total_seconds = self.frame_count / self.fps
            total = f" of {total_seconds:.1f} s" if round(total_seconds, 1) > round(seconds, 1) else ""
            self.read_error = f"truncated or damaged: only {seconds:.1f} s{total} could be read"
        elif self._has_corrupt_frames:
            self.read_error = "damaged: some frames are corrupt or missing"


def _is_shorter_than_declared(path: Path) -> bool:
    """Returns whether the file ends inside an AVI, Matroska, MP4 or MPEG-TS structure, which FFmpeg tolerates."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(1024)
        if header.startswith(b"RIFF"):
            return file_size < 8 + int.from_bytes(header[4:8], "little", signed=True)  # -1 is an unknown size.
        if header.startswith(_EBML_SIGNATURE):
            return file_size < _read_matroska_end(file, file_size)
        for packet_size, sync_offset in _TS_PACKET_LAYOUTS:
            if header[sync_offset::packet_size].startswith(4 * _TS_SYNC_BYTE):
                return file_size % packet_size != 0
        return file_size < _read_mp4_end(file, file_size)


def _read_matroska_end(file: BinaryIO, file_size: int) -> int:
    """Returns the offset at which the last element ends, or 0 if that is unknown."""
    offset = 0
    while offset < file_size:
        file.seek(offset)
        header = file.read(16).ljust(16, b"\x80")
        # An ID and a size are variable-length integers, whose first set bit gives their length.
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            return 0
        unknown_size = 2 ** (7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        if size != unknown_size:  # Otherwise the next iteration reads the element's first child.
            offset += size
            if header.startswith(_MATROSKA_SEGMENT_ID):
                break
    return offset


def _read_mp4_end(file: BinaryIO, file_size: int) -> int:
    """Returns the offset at which the last box of media data or metadata ends. Cameras append data that is no box."""
    offset = 0
    end_offset = 0
    while offset < file_size:
        file.seek(offset)
        header = file.read(16)
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8:
            break
        offset += size
        if header[4:8] in (b"mdat", b"moof", b"moov"):
            end_offset = offset
    return end_offset


@contextmanager
def open_video_writer(
    path: Path,
    size: tuple[int, int],
    fps: float,
    pixel_aspect: Fraction = Fraction(1),
    time_base: Fraction | None = None,
    encoder_options: Mapping[str, str] | None = None,
) -> Iterator[Callable[[BgrImage | VideoFrame], None]]:
    """Yields a function that appends a frame to an MP4 file. A `VideoFrame` keeps its time and its duration.

    Args:
        path: The file to write, in place.
        size: The (width, height) of the frames. An odd side is cropped by one pixel, as H.264 requires.
        fps: The frame rate of frames that have no time.
        pixel_aspect: The displayed width of a pixel, divided by its height.
        time_base: The unit of timestamps, in seconds. The default is 1 / `fps`.
        encoder_options: FFmpeg's options for libx264, in place of the default rate control.

    Raises:
        OSError: If the file cannot be written.
    """
    import av

    width, height = (side - side % 2 for side in size)
    frame_rate = Fraction(fps).limit_denominator(_MAX_FPS_DENOMINATOR)
    tick_seconds = max(time_base or 1 / frame_rate, _MIN_TIME_BASE)
    last_timestamp = -1
    end_timestamp = 0
    durations: dict[int, int] = {}  # of the frames in the encoder, by timestamp
    try:
        with av.open(str(path.absolute()), "w", "mp4", container_options={"movflags": "+faststart"}) as container:
            stream = container.add_stream(
                "libx264", frame_rate, {"preset": "ultrafast", **(encoder_options or {"crf": "27"})}
            )
            stream.width = width
            stream.height = height
            stream.pix_fmt = "yuv420p"
            stream.codec_context.sample_aspect_ratio = pixel_aspect
            stream.codec_context.time_base = tick_seconds
            stream.thread_type = "FRAME"  # Encodes in the background while the caller renders the next frame.
            container.start_encoding()

            def mux_packets(packets: list[Any]) -> None:
                for packet in packets:
                    # The muxer uses only the last packet's duration, which the encoder does not copy from its frame.
                    packet.duration = durations.pop(packet.pts)
                    container.mux(packet)

            def write_frame(frame: BgrImage | VideoFrame) -> None:
                nonlocal last_timestamp, end_timestamp
                if not isinstance(frame, VideoFrame):
                    frame = VideoFrame(float(end_timestamp * tick_seconds), frame)
                yuv_planes: Any = cv2.cvtColor(frame.pixels[:height, :width], cv2.COLOR_BGR2YUV_I420)
                yuv_frame = av.VideoFrame.from_numpy_buffer(yuv_planes, "yuv420p")
                last_timestamp = max(last_timestamp + 1, round(frame.seconds / tick_seconds))
                yuv_frame.pts = last_timestamp
                durations[last_timestamp] = max(1, round((frame.duration_seconds or 1 / fps) / tick_seconds))
                end_timestamp = last_timestamp + durations[last_timestamp]
                mux_packets(stream.encode(yuv_frame))

            yield write_frame
            mux_packets(stream.encode(None))
    except av.FFmpegError as error:
        raise OSError(error.strerror) from None
