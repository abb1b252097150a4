"""The driving baseline, after Udacity's drive.py: a stock socket.io server that calls `model.predict` per frame."""

import base64
import io
import warnings
from typing import Any

import numpy as np
import socketio
from PIL import Image

from benchmarks.peers.generator import build_network, preprocess_image
from roadcraft.tensorflow_setup import import_tensorflow


class AutoConnectServer(socketio.Server):
    """Connects each client to the default namespace unasked, like python-socketio 4, which the stock script pins."""

    def _handle_eio_connect(self, eio_sid: str, environ: dict[str, Any]) -> None:
        super()._handle_eio_connect(eio_sid, environ)
        self._handle_connect(eio_sid, "/", None)


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        import eventlet.wsgi
    import_tensorflow()
    model = build_network()
    server = AutoConnectServer(async_mode="eventlet")

    @server.on("telemetry")
    def handle_telemetry(session_id: str, telemetry: dict[str, str]) -> None:
        image = np.asarray(Image.open(io.BytesIO(base64.b64decode(telemetry["image"]))))
        steering = float(model.predict(preprocess_image(image)[None], verbose=0)[0, 0])
        server.emit("steer", {"steering_angle": str(steering), "throttle": "0.2"}, to=session_id)

    listener = eventlet.listen(("127.0.0.1", 0))
    print(f"Listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    eventlet.wsgi.server(listener, socketio.WSGIApp(server), log_output=False)


if __name__ == "__main__":
    main()
