"""Assigns track ids with the ByteTrack of Roboflow's `trackers` package.

Run, in a virtual environment that has it: python bytetrack.py

The input is a JSON list of jobs, each with `options` for the tracker and `frames` of (seconds, boxes, confidences). The
output has, for each frame of each job, the track id of each box, which is -1 if the box has no confirmed track.
"""

import json
import sys

import numpy as np
import supervision
from trackers import ByteTrackTracker
from trackers.utils.iou import BIoU


def assign_track_ids(options: dict, frames: list) -> list[list[int]]:
    tracker = ByteTrackTracker(iou=BIoU(options.pop("buffer_ratio", 0)), **options)
    frame_track_ids = []
    for seconds, boxes, confidences in frames:
        detections = supervision.Detections(
            np.reshape(boxes, (-1, 4)).astype(float),
            confidence=np.array(confidences, float),
            data={"index": np.arange(len(boxes))},
        )
        tracked = tracker.update(detections, timestamp=seconds)
        track_ids = np.full(len(boxes), -1)
        if len(tracked):
            track_ids[tracked.data["index"]] = tracked.tracker_id
        frame_track_ids.append(track_ids.tolist())
    return frame_track_ids


if __name__ == "__main__":
    print(json.dumps([assign_track_ids(**job) for job in json.load(sys.stdin)]))
