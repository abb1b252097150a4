"""The serving baseline: recipe C's network, run with `model.predict` behind the local server's gRPC services."""

import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from roadcraft.tensorflow_setup import import_tensorflow

_INPUT_SIDE = 32
_CLASS_COUNT = 43


def _preprocess_image(encoded: bytes) -> NDArray[Any]:
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert image is not None, f"cannot decode an image of {len(encoded)} bytes"
    return cv2.resize(image, (_INPUT_SIDE, _INPUT_SIDE))


def main() -> None:
    import_tensorflow()
    import tensorflow as tf
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

    from model import networks
    from serving.server.core import ServerCore
    from serving.server.grpc_api import GrpcServer
    from serving.server.scheduler import Servable
    from serving.server.watcher import ModelWatcher

    # The network is untrained, because the values of its weights do not affect its speed.
    network_config = networks.NetworkConfig("six_convolutions", (_INPUT_SIDE, _INPUT_SIDE, 1), _CLASS_COUNT)
    network = networks.build_builtin_network(network_config)

    def classify_images(inputs: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        batch = np.array([_preprocess_image(image) for image in inputs["image"]], np.float32)[..., None] / 255
        return {"class_id": network.predict(batch, batch_size=128, verbose=0)["prediction"].argmax(axis=1)}

    signature = SignatureDef(
        inputs={"image": {"dtype": tf.string.as_datatype_enum}},
        outputs={"class_id": {"dtype": tf.int64.as_datatype_enum}},
    )

    class KerasCore(ServerCore):
        def predict(self, servable: Servable, signature: str, inputs: Any, is_active: object) -> Any:
            return classify_images(inputs)

    # The gRPC API reads only the signatures of a loaded model.
    model: Any = SimpleNamespace(signatures={"serving_default": signature})
    watcher = ModelWatcher(Path())
    watcher.servables = {("signs", 1): Servable("signs", 1, model)}
    server = GrpcServer(KerasCore(watcher), "127.0.0.1", 0)
    with server:
        print(f"Listening on 127.0.0.1:{server.port}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
