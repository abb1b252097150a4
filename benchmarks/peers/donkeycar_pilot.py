"""Reads one hex-encoded JPEG per line, and prints the steering of Donkeycar's `tflite_linear` pilot for each.

Run, in Donkeycar's virtual environment: python donkeycar_pilot.py MODEL.tflite
"""

import io
import sys

import numpy as np
from donkeycar.parts.interpreter import TfLite
from donkeycar.parts.keras import KerasLinear
from PIL import Image


def main(model_path: str) -> None:
    pilot = KerasLinear(interpreter=TfLite())
    pilot.load(model_path)
    for line in sys.stdin:
        frame = np.asarray(Image.open(io.BytesIO(bytes.fromhex(line))))
        steering, _ = pilot.run(frame)
        print("steering", float(steering), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
