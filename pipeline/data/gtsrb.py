"""Class names and file name patterns of the German Traffic Sign Recognition Benchmark (Stallkamp et al. 2011).

The English names are the ones in common use, from Udacity's course.
"""

import re

DOWNLOAD_HINT = "get GTSRB with `python -m pipeline.fetch gtsrb`, then add --data=data/gtsrb"
FRAMES_PER_TRACK = 30
# TRACK_FRAME in the official download, CLASS_TRACK_FRAME on Kaggle.
FRAME_NAME = re.compile(r"(?:\d{5}_)?(\d{5})_\d{5}\.\w+")
TEST_NAME = re.compile(r"(?:Test|Images)[\\/]\d{5}\.\w+$")
_CLASS_FRAME_PATH = re.compile(r"(?:^|[\\/])000(\d\d)[\\/_]000\d\d_000[0-2]\d\.\w+$")

_HEAVY_VEHICLES = "vehicles over 3.5 metric tons"
CLASS_NAMES = (
    *(f"Speed limit ({speed}km/h)" for speed in (20, 30, 50, 60, 70, 80)),
    "End of speed limit (80km/h)",
    *(f"Speed limit ({speed}km/h)" for speed in (100, 120)),
    "No passing",
    f"No passing for {_HEAVY_VEHICLES}",
    "Right-of-way at the next intersection",
    "Priority road",
    "Yield",
    "Stop",
    "No vehicles",
    f"{_HEAVY_VEHICLES.capitalize()} prohibited",
    "No entry",
    "General caution",
    *(f"Dangerous curve to the {side}" for side in ("left", "right")),
    "Double curve",
    "Bumpy road",
    "Slippery road",
    "Road narrows on the right",
    "Road work",
    "Traffic signals",
    "Pedestrians",
    "Children crossing",
    "Bicycles crossing",
    "Beware of ice/snow",
    "Wild animals crossing",
    "End of all speed and passing limits",
    *(f"Turn {side} ahead" for side in ("right", "left")),
    "Ahead only",
    *(f"Go straight or {side}" for side in ("right", "left")),
    *(f"Keep {side}" for side in ("right", "left")),
    "Roundabout mandatory",
    "End of no passing",
    f"End of no passing by {_HEAVY_VEHICLES}",
)

_SYMMETRIC_CLASS_IDS = (11, 12, 13, 15, 17, 18, 22, 26, 30, 35)
_MIRRORED_ID_PAIRS = ((19, 20), (33, 34), (36, 37), (38, 39))
_ROTATION_AMBIGUOUS_CLASS_IDS = (12, 15, 17, 32, 38, 39, 40)

# Maps a class name to the class of its horizontally flipped image, for the classes where that is a valid sign.
MIRRORED_CLASSES = {
    **{
        CLASS_NAMES[source_id]: CLASS_NAMES[target_id]
        for pair in _MIRRORED_ID_PAIRS
        for source_id, target_id in (pair, pair[::-1])
    },
    **{CLASS_NAMES[class_id]: CLASS_NAMES[class_id] for class_id in _SYMMETRIC_CLASS_IDS},
}
# Rotated by 90 or 180 degrees, any other class may look like itself or like another sign.
UPRIGHT_ONLY_CLASSES = frozenset(CLASS_NAMES) - {CLASS_NAMES[class_id] for class_id in _ROTATION_AMBIGUOUS_CLASS_IDS}
# These have a red rim and a white face, which is amber in northern and eastern Europe.
RED_RIMMED_CLASSES = frozenset(CLASS_NAMES[:32]) - {CLASS_NAMES[class_id] for class_id in (6, 12, 14, 17)}


def is_gtsrb_frame(path: str, class_id: int) -> bool:
    """Returns whether `path` has the directory or file name that GTSRB gives a frame of class `class_id`."""
    match = _CLASS_FRAME_PATH.search(path)
    return match is not None and int(match[1]) == class_id
