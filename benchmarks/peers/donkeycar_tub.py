"""Writes a Donkeycar tub from a JSON list of [image path, steering, throttle, timestamp in seconds] rows.

Run, in Donkeycar's virtual environment: python donkeycar_tub.py TUB HEIGHT WIDTH < rows.json
"""

import json
import sys
from unittest import mock

import numpy as np
from donkeycar.parts.tub_v2 import Tub
from PIL import Image


def main(tub_directory: str, height: str, width: str) -> None:
    tub = Tub(tub_directory, ["cam/image_array", "user/angle", "user/throttle"], ["image_array", "float", "float"])
    for image_path, steering, throttle, timestamp in json.load(sys.stdin):
        frame = np.asarray(Image.open(image_path).resize((int(width), int(height))))
        with mock.patch("time.time", return_value=timestamp):
            tub.write_record({"cam/image_array": frame, "user/angle": steering, "user/throttle": throttle})
    tub.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
