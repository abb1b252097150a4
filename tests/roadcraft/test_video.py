import os
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from roadcraft.images import PictureError
from roadcraft.video import VideoFrame, VideoReader, is_video, open_video_writer

RED_BGR = (0, 0, 255)


def write_noise_video(path, size=(64, 48), frame_count=40, fps=10):
    width, height = size
    frames = np.random.default_rng(0).integers(0, 255, (frame_count, height, width, 3), np.uint8)
    with open_video_writer(path, size, fps) as write_frame:
        for frame in frames:
            write_frame(frame)
    return path


def encode_frames(path, frames, timestamps_ms, colorspace=None):
    """Writes PyAV frames at the given times, in the container that the suffix of `path` names."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, width=frames[0].width, height=frames[0].height)
        stream.codec_context.time_base = Fraction(1, 1000)
        if colorspace:
            stream.codec_context.colorspace = colorspace
        for frame, timestamp_ms in zip(frames, timestamps_ms, strict=True):
            frame.pts = timestamp_ms
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_written_video_is_streamable_h264_with_even_sides(tmp_path):
    path = write_noise_video(tmp_path / "Zoë 道.mp4", size=(65, 49), fps=29.97)
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert codec.name == "h264"
        assert codec.pix_fmt == "yuv420p"
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    reader = VideoReader(path)
    assert reader.size == (64, 48)
    assert reader.frame_count == 40
    assert [frame.seconds for frame in reader.read_frames()] == pytest.approx(np.arange(40) / 29.97)
    assert reader.read_error is None


@pytest.mark.parametrize("quarter_turns", range(4))
def test_frames_are_rotated_upright(tmp_path, quarter_turns):
    stored_frame = np.zeros((48, 64, 3), np.uint8)
    stored_frame[:16, :32] = RED_BGR
    path = tmp_path / "rotated.mp4"
    with open_video_writer(path, (64, 48), 10) as write_frame:
        write_frame(stored_frame)
    # The track header's display matrix, in fixed point, is how a phone records that it was held upright.
    cosine, sine = [(1, 0), (0, 1), (-1, 0), (0, -1)][quarter_turns]
    matrix = np.array([cosine, sine, 0, -sine, cosine]) * 2**16
    content = path.read_bytes()
    offset = content.index(b"tkhd") + 44
    path.write_bytes(content[:offset] + matrix.astype(">i4").tobytes() + content[offset + 20 :])

    expected = np.rot90(stored_frame, -quarter_turns)
    reader = VideoReader(path)
    [frame] = reader.read_frames()
    assert reader.size == (expected.shape[1], expected.shape[0])
    assert np.abs(frame.pixels.astype(int) - expected).mean() < 3


def test_variable_frame_times_are_relative_to_first_frame(tmp_path):
    frames = [av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8)) for _ in range(4)]
    path = encode_frames(tmp_path / "variable.mkv", frames, [1000, 1100, 1500, 1600])
    assert [frame.seconds for frame in VideoReader(path).read_frames()] == pytest.approx([0, 0.1, 0.5, 0.6])


def test_bt709_colors_are_decoded_with_their_own_matrix(tmp_path):
    red_yuv = np.full((3, 48, 64), np.reshape([63, 102, 240], (3, 1, 1)), np.uint8)
    frame = av.VideoFrame.from_ndarray(red_yuv, "yuv444p")
    path = encode_frames(tmp_path / "hd.mp4", [frame], [0], colorspace=av.video.reformatter.Colorspace.ITU709)
    [decoded_frame] = VideoReader(path).read_frames()
    assert decoded_frame.pixels[24, 32].tolist() == pytest.approx(RED_BGR, abs=4)


def test_truncated_video_sets_read_error(tmp_path):
    path = write_noise_video(tmp_path / "truncated.mp4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    reader = VideoReader(path)
    assert 10 < len(list(reader.read_frames())) < 30
    assert reader.read_error.endswith("of 4.0 s could be read")


@pytest.mark.parametrize("content", [b"", b"not a video"])
def test_file_without_frames_is_rejected(tmp_path, content):
    path = tmp_path / "invalid.mp4"
    path.write_bytes(content)
    with pytest.raises(PictureError, match="not a video"):
        VideoReader(path)


def encode_clip(path, codec="libx264", audio_seconds=0, first_timestamp=0, **container_options):
    """Writes 2 seconds of a moving texture at 25 fps. The MP4 muxer's edit list hides negative timestamps."""
    texture = np.random.default_rng(0).integers(0, 255, (64, 264, 3), np.uint8)
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25, {"cpu-used": "8", "usage": "realtime"}, width=64, height=64)
        audio_stream = container.add_stream("aac", 8000) if audio_seconds else None
        for index in range(50):
            frame = av.VideoFrame.from_ndarray(texture[:, 4 * index : 4 * index + 64].copy())
            frame.pts = first_timestamp + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio_stream:
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.int16), layout="mono")
            samples.sample_rate = 8000
            container.mux(audio_stream.encode(samples) + audio_stream.encode(None))
    return path


def read_video(path):
    """Returns the number of frames and the read error."""
    reader = VideoReader(path)
    return len(list(reader.read_frames())), reader.read_error


CLIPS = [
    ("a.mp4", {"movflags": "+faststart"}),
    ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ("a.mkv", {}),
    ("unknown-size.mkv", {"live": "1"}),
    ("a.avi", {"codec": "mpeg4"}),
    ("a.ts", {}),
    ("a.mts", {"mpegts_m2ts_mode": "1"}),
    ("av1.mkv", {"codec": "libaom-av1"}),
]


@pytest.mark.parametrize(("name", "options"), CLIPS)
def test_complete_video_with_longer_audio_is_valid(tmp_path, name, options):
    assert read_video(encode_clip(tmp_path / name, audio_seconds=5, **options)) == (50, None)


@pytest.mark.parametrize(("name", "options"), CLIPS)
def test_video_without_its_last_bytes_is_truncated(tmp_path, name, options):
    path = encode_clip(tmp_path / name, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 97 // 100])
    assert read_video(path)[1].startswith("truncated")


def test_video_trimmed_by_an_edit_list_is_valid(tmp_path):
    assert read_video(encode_clip(tmp_path / "trimmed.mp4", first_timestamp=-35)) == (15, None)


def test_data_after_the_last_box_is_not_truncation(tmp_path):
    path = encode_clip(tmp_path / "dashcam.mp4")
    path.write_bytes(path.read_bytes() + b"$GPRMC,123519,A,4807.038,N")
    assert read_video(path) == (50, None)


def test_corruption_inside_a_video_is_reported(tmp_path):
    path = write_noise_video(tmp_path / "a.mp4")
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(4000) + content[middle + 4000 :])
    assert read_video(path)[1] == "damaged: some frames are corrupt or missing"


def test_copy_keeps_pixel_aspect_and_timing(tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    timings = [(0, 0.04), (0.04, 0.5), (0.54, 0.013), (0.553, 2)]
    with open_video_writer(tmp_path / "a.mp4", (64, 48), 10, Fraction(4, 3), Fraction(1, 1000)) as write_frame:
        for seconds, duration_seconds in timings:
            write_frame(VideoFrame(seconds, pixels, duration_seconds))
    reader = VideoReader(tmp_path / "a.mp4")
    assert reader.pixel_aspect == Fraction(4, 3)
    assert [(frame.seconds, frame.duration_seconds) for frame in reader.read_frames()] == timings


def write_animation(path):
    frames = [Image.new("RGB", (64, 48), color) for color in ("blue", "lime", "red")]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=[40, 200, 50])
    return path


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif"])
def test_animation_is_read_as_video(tmp_path, suffix):
    path = write_animation(tmp_path / f"a{suffix}")
    frames = list(VideoReader(path).read_frames())
    assert is_video(path)
    assert [frame.seconds for frame in frames] == pytest.approx([0, 0.04, 0.24])
    assert frames[-1].pixels[24, 32].tolist() == pytest.approx(RED_BGR, abs=5)


def test_gif_of_one_frame_is_not_video(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.gif")
    assert not is_video(tmp_path / "a.gif")


def test_truncated_animation_sets_read_error(tmp_path):
    path = write_animation(tmp_path / "a.gif")
    path.write_bytes(path.read_bytes()[:-20])
    assert read_video(path) == (2, "truncated or damaged: only 0.0 s could be read")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode file names")
def test_name_need_not_be_utf8(tmp_path):
    assert read_video(write_noise_video(tmp_path / os.fsdecode(b"Stra\xdfe.mp4"))) == (40, None)
