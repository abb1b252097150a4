"""A client that detects traffic signs in images and videos through a model server. It does not import TensorFlow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from roadcraft.boxes import Detections
from roadcraft.concurrency import map_streaming
from roadcraft.images import EncodedImage, ImageInput, PictureError, is_animation, load_full_image, to_image_bytes
from roadcraft.live_video import LiveVideoReader
from roadcraft.video import VideoFrame, VideoReader
from serving.client import DEFAULT_SERVER, Client, RequestTimeoutError, ServingError
from serving.tracking import UNKNOWN_CLASS_ID, UNKNOWN_LABEL, DetectedSign, TrackedSign, Tracker

# Confidences are calibrated, so a detection above this is more likely correct than not.
DEFAULT_MIN_CONFIDENCE = 0.5


def unpack_detections(outputs: Mapping[str, Any], image_index: int = 0) -> tuple[Detections, Any]:
    """Returns one image's rows of a scene model's `outputs` without the padding, and their sign confidences."""

    def get_rows(name: str, *row_shape: int) -> Any:
        padded = np.reshape(outputs[name], (len(outputs["count"]), -1, *row_shape))
        return padded[image_index, : outputs["count"][image_index]]

    detections = Detections(get_rows("box", 4), get_rows("class_id"), get_rows("confidence"))
    # Exports of releases up to 0.2.0 have no sign confidence, so they report no sign of an unknown kind.
    return detections, get_rows("sign_confidence") if "sign_confidence" in outputs else detections.confidences


def apply_threshold(
    detections: Detections, sign_confidences: Any, threshold: float, min_sign_confidence: float | None = None
) -> Detections:
    """Returns the signs among a scene model's `detections` at `threshold`, by descending confidence.

    A row keeps its class if its confidence is at least `threshold`. Otherwise, if its sign confidence is, it is a sign
    of an unknown kind: its class id is `UNKNOWN_CLASS_ID`, and its confidence is its sign confidence.

    Args:
        detections: The rows of one image, without padding.
        sign_confidences: [rows], the probability that each box holds a sign of any kind.
        threshold: The confidence threshold.
        min_sign_confidence: A lower threshold for signs of an unknown kind, with which a tracker continues its tracks.
    """
    is_classified = detections.confidences >= threshold
    signs = Detections(
        detections.boxes,
        np.where(is_classified, detections.class_ids, UNKNOWN_CLASS_ID),
        np.where(is_classified, detections.confidences, sign_confidences),
    ).filter_by_confidence(threshold if min_sign_confidence is None else min_sign_confidence)
    return signs.select_rows(np.argsort(-signs.confidences, kind="stable"))


@dataclass(frozen=True)
class Detection:
    """The result for one image.

    Attributes:
        signs: The detected signs, by descending confidence.
        size: The width and height of the upright image.
        turned: Whether the image was transposed according to its EXIF orientation.
    """

    signs: tuple[DetectedSign, ...]
    size: tuple[int, int]
    turned: bool


class SceneClient(Client):
    """A client of the scene model `model_name`. Each method's `least_confidence` is `apply_threshold`'s threshold."""

    def __init__(self, server: str = DEFAULT_SERVER, model_name: str = "scenes") -> None:
        super().__init__(server)
        self.model_name = model_name

    def detect(self, picture: ImageInput, least_confidence: float = DEFAULT_MIN_CONFIDENCE) -> Detection:
        """Detects the signs in one image: a path, a file's bytes, a PIL image or an RGB array.

        Raises:
            PictureError: If the image is invalid or animated.
        """
        content = to_image_bytes(picture)
        if is_animation(content):
            raise PictureError("an animation, not a still image; use detect_video, or give it its format's suffix")
        image = load_full_image(content)
        return Detection(self._request_signs(image, least_confidence), image.size, image.exif_transposed)

    def detect_many(
        self, pictures: Iterable[ImageInput], least_confidence: float = DEFAULT_MIN_CONFIDENCE
    ) -> Iterator[Detection | PictureError]:
        """Yields a result for each image, in order. An image that is invalid or times out yields its error."""

        def try_detect(image: ImageInput) -> Detection | PictureError:
            try:
                return self.detect(image, least_confidence)
            except PictureError as error:
                return error
            except RequestTimeoutError as error:
                return PictureError(error)

        return map_streaming(try_detect, pictures)

    def detect_video(
        self,
        video: str | Path | VideoReader | LiveVideoReader,
        least_confidence: float = DEFAULT_MIN_CONFIDENCE,
        on_frame: Callable[[VideoFrame, list[DetectedSign]], object] = lambda frame, signs: None,
    ) -> Iterator[TrackedSign]:
        """Tracks the signs in a video, and yields each one once, after it has left the view.

        Args:
            video: The video's path, an unread `VideoReader`, or the `LiveVideoReader` of a camera or a stream.
            least_confidence: The confidence threshold.
            on_frame: Called with each frame and its visible signs, as classified up to that frame.

        Raises:
            PictureError: If the video is invalid or a frame times out, after the signs until then have been yielded.
            KeyboardInterrupt: Likewise after the signs until then, since Ctrl-C is how a live source is ended.
        """
        reader = video if isinstance(video, VideoReader | LiveVideoReader) else VideoReader(video)
        tracker = Tracker(least_confidence)
        # Live frames are requested one at a time, because a queued frame would no longer be the newest.
        map_frames: Callable[..., Iterator[Any]] = map if isinstance(reader, LiveVideoReader) else map_streaming

        def detect_frame(frame: VideoFrame) -> tuple[VideoFrame, tuple[DetectedSign, ...]]:
            image = EncodedImage(frame.encode_jpeg(reader.pixel_aspect), reader.size)
            return frame, self._request_signs(image, least_confidence, tracker.min_tracking_confidence)

        seconds = 0.0
        try:
            for frame, signs in map_frames(detect_frame, reader.read_frames()):
                seconds = frame.seconds
                yield from tracker.update_tracks(seconds, signs)
                on_frame(frame, tracker.get_visible_signs())
            cause = reader.read_error
        except (PictureError, RequestTimeoutError) as error:
            cause = f"stopped after {seconds:.1f} s of the video: {error}"
        except (KeyboardInterrupt, ServingError):
            yield from tracker.flush_tracks()
            raise
        yield from tracker.flush_tracks()
        if cause:
            raise PictureError(cause)

    def _request_signs(
        self, image: EncodedImage, threshold: float, min_sign_confidence: float | None = None
    ) -> tuple[DetectedSign, ...]:
        try:
            outputs = self._predict_with_retry(self.model_name, [image.encoded]).outputs
        except ServingError as error:
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise PictureError(error) from None
            raise
        labels = dict(zip(outputs["class_id"], outputs["label"], strict=True))
        labels[UNKNOWN_CLASS_ID] = UNKNOWN_LABEL.encode()
        detections = apply_threshold(*unpack_detections(outputs), threshold, min_sign_confidence)
        boxes, class_ids, confidences = detections.rescale_boxes(image.encoded_size, image.size)
        rows = zip(boxes.round().astype(int).tolist(), class_ids.tolist(), confidences.tolist(), strict=True)
        return tuple(
            DetectedSign(tuple(box), class_id, labels[class_id].decode(), confidence)
            for box, class_id, confidence in rows
        )
