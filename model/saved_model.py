"""Writes a network as a SavedModel that takes encoded images, and reads the weights back from one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from model.networks import get_feature_maps
from model.preprocessing import Preprocessing
from roadcraft.filesystem import write_atomically
from serving.integrity import WARMUP_FILENAME

Tensors = dict[str, tf.Tensor]
# Maps a request's encoded images, string [n], to the network's "prediction" and "layer_NN" tensors.
ServingFunction = Callable[[tf.Tensor], Tensors]
# For each signature name, the function from those tensors to the signature's outputs.
Signatures = dict[str, Callable[[Tensors], Tensors]]

_IMAGE_SPEC = tf.TensorSpec([None], tf.string, name="image")
_IS_WINDOWS = sys.platform == "win32"


def make_inference_function(network: keras.Model, preprocessing: Preprocessing) -> Callable[[tf.Tensor], Tensors]:
    """Returns a function from uncropped RGB, [n, height, width, 3] from 0 to 255, to "prediction" and "layer_NN"."""
    model = keras.Model(network.input, {"prediction": network.output["prediction"], **get_feature_maps(network)})
    return lambda pixels: model(preprocessing.normalize(preprocessing.crop_and_resize(pixels)), training=False)


def make_serving_function(network: keras.Model, preprocessing: Preprocessing) -> ServingFunction:
    """Returns a function that decodes a request, resizes each image to the network's input and runs `network`."""
    infer = make_inference_function(network, preprocessing)
    return lambda images: infer(preprocessing.decode_request(images))


def write_saved_model(
    directory: Path,
    model_name: str,
    network: keras.Model,
    preprocessing: Preprocessing,
    signatures: Signatures,
    serving_function: ServingFunction | None = None,
) -> None:
    """Writes a SavedModel with one TF Serving warmup request for each signature.

    Args:
        directory: The output directory, from `write_with_tensorflow`.
        model_name: The model name in the warmup requests.
        network: The model whose variables are saved.
        preprocessing: Determines the default `serving_function` and the size of the warmup image.
        signatures: The signatures to export. One that has no outputs is omitted.
        serving_function: Replaces the result of `make_serving_function`.
    """
    serve = serving_function or make_serving_function(network, preprocessing)

    # TF Serving does not check shapes against the signature, and an input of the wrong rank can abort it.
    @tf.function(input_signature=[tf.TensorSpec(None, tf.string)], autograph=False)
    def serve_request(image: tf.Tensor) -> Tensors:
        return serve(tf.ensure_shape(image, [None]))

    # Saving would trace a tf.function again, but reuses a concrete function.
    traced_request = serve_request.get_concrete_function()

    def make_endpoint(compute_outputs: Callable[[Tensors], Tensors]) -> ServingFunction:
        return tf.autograph.experimental.do_not_convert(lambda image: compute_outputs(traced_request(image)))

    # For a network without convolutions, the "activations" signature has no outputs.
    signature_names = [
        name
        for name, compute_outputs in signatures.items()
        if tf.function(make_endpoint(compute_outputs), autograph=False).get_concrete_function(_IMAGE_SPEC).outputs
    ]
    archive = keras.export.ExportArchive()
    archive.track(network)
    for name in signature_names:
        archive.add_endpoint(name, make_endpoint(signatures[name]), [_IMAGE_SPEC])
    archive.write_out(str(directory), verbose=False)
    _write_warmup_requests(directory / WARMUP_FILENAME, model_name, signature_names, preprocessing.image_size)


def _write_warmup_requests(path: Path, model_name: str, signature_names: list[str], size: tuple[int, int]) -> None:
    gray_image = tf.io.encode_jpeg(tf.fill([*size, 3], tf.constant(128, tf.uint8))).numpy()
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature_name in signature_names:
            request = predict_pb2.PredictRequest(
                model_spec={"name": model_name, "signature_name": signature_name},
                inputs={"image": tf.make_tensor_proto([gray_image])},
            )
            writer.write(prediction_log_pb2.PredictionLog(predict_log={"request": request}).SerializeToString())


def read_weights(export: Path) -> list[NDArray[Any]]:
    """Reads the floating-point variables of the SavedModel in `export`, without running its graph.

    Returns:
        The arrays in the order of the network's `variables`, without dropout's random generator states.
    """
    reader = tf.train.load_checkpoint(str(export / "variables" / "variables"))
    arrays = []
    for index in range(len(reader.get_variable_to_shape_map())):
        key = f"variables/{index}/.ATTRIBUTES/VARIABLE_VALUE"
        if reader.has_tensor(key):
            arrays.append(np.asarray(reader.get_tensor(key)))
    return [array for array in arrays if array.dtype.kind == "f"]


@contextmanager
def write_with_tensorflow(path: Path) -> Iterator[Path]:
    """Yields a staging path for TensorFlow to write a file or a directory to, which atomically replaces `path`.

    Raises:
        UserError: If TensorFlow or the operating system fails to write.
    """
    with write_atomically(path) as staging_path, _patch_directory_creation() if _IS_WINDOWS else nullcontext():
        try:
            yield staging_path
        except tf.errors.OpError as error:
            raise OSError(error.message.partition("\n")[0]) from None


@contextmanager
def _patch_directory_creation() -> Iterator[None]:
    """Replaces TensorFlow's private functions that create directories with Python's.

    On Windows, TensorFlow can write files anywhere but cannot create a directory under one with a non-ASCII name. Its
    IsDirectory makes the path absolute, so a relative path does not help, and then truncates each character to a byte.
    """
    from tensorflow.python.lib.io import file_io
    from tensorflow.python.saved_model import pywrap_saved_model

    def create_directory(directory: str | bytes) -> None:
        Path(tf.compat.as_str(directory)).mkdir(parents=True, exist_ok=True)

    original_create_dir = file_io.recursive_create_dir
    original_save = pywrap_saved_model.Save
    file_io.recursive_create_dir = create_directory
    # Despite its name, Save only creates the SavedModel's directory.
    pywrap_saved_model.Save = create_directory
    try:
        yield
    finally:
        file_io.recursive_create_dir = original_create_dir
        pywrap_saved_model.Save = original_save


def write_tensorboard_event(directory: Path, epoch: int, metrics: dict[str, float]) -> None:
    """Writes one epoch's `metrics` as a new event file. TensorBoard reads the files in the order of their names."""
    values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
    event = tf.compat.v1.Event(wall_time=time.time(), step=epoch, summary={"value": values})
    path = directory / f"events.out.tfevents.{time.time():.0f}.epoch-{epoch:05}"
    with write_with_tensorflow(path) as staging_path, tf.io.TFRecordWriter(str(staging_path)) as writer:
        writer.write(event.SerializeToString())
