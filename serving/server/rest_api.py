"""TF Serving's REST API: predict, model status, model metadata and Prometheus metrics."""

import asyncio
import json
import logging
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import numpy as np
import tensorflow as tf
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format
from grpc import StatusCode
from tensorflow_serving.apis import model_pb2

from roadcraft.errors import UserError
from serving.client import DEFAULT_SIGNATURE, MAX_MESSAGE_BYTES, ServingError
from serving.server import json_tensors
from serving.server.core import ServerCore
from serving.server.metrics import METRICS_PATH
from serving.server.scheduler import REQUEST_THREAD_COUNT

_NAME_PATTERN = r"/(?P<name>[^/:]+)"
_VERSION_PATTERN = r"(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?"
# By HTTP method. Each is matched against the path before it is percent-decoded.
_PATH_PATTERNS = {
    "POST": re.compile(rf"(?ai)/v1/models{_NAME_PATTERN}{_VERSION_PATTERN}:(?P<api>classify|regress|predict)"),
    "GET": re.compile(rf"(?ai)/v1/models(?:{_NAME_PATTERN})?{_VERSION_PATTERN}(?:/(?P<resource>metadata))?"),
}
# Any other code is an internal server error.
_HTTP_STATUSES = {
    StatusCode.CANCELLED: 499,
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    StatusCode.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
_SHUTDOWN_GRACE_SECONDS = 1


class RestServer:
    """An HTTP server for `core` that is bound to `host` and `port`, and answers within a `with` block.

    Attributes:
        port: The bound port, which differs from the argument if that is 0.

    Raises:
        UserError: If the address cannot be bound.
    """

    def __init__(self, core: ServerCore, host: str, port: int) -> None:
        self._core = core
        # gRPC takes an IPv6 address in brackets.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host.strip("[]"), port), family=family)
        except OSError:
            raise UserError(f"cannot listen on {host}:{port} (--rest_api_port); is the port in use?") from None
        self.port: int = self._socket.getsockname()[1]
        self._executor = ThreadPoolExecutor(REQUEST_THREAD_COUNT)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve_until_stopped()))

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join()

    async def _serve_until_stopped(self) -> None:
        app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        app.router.add_get(METRICS_PATH, self._handle_metrics)
        app.router.add_route("*", "/{version:[vV]1}/{path:(?s:.*)}", self._handle_api_request)
        logging.getLogger("aiohttp.server").addFilter(_is_server_error)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_GRACE_SECONDS)
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        await asyncio.to_thread(self._stop_event.wait)
        await runner.cleanup()

    async def _handle_metrics(self, _request: web.Request) -> web.Response:
        return web.Response(text=self._core.metrics.format_page())

    async def _handle_api_request(self, request: web.Request) -> web.Response:
        try:
            if (request.content_length or 0) > MAX_MESSAGE_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_MESSAGE_BYTES, request.content_length or 0)
            body = await request.read()
        except web.HTTPRequestEntityTooLarge as error:
            return _make_error_response(error.status, f"A request body may have at most {MAX_MESSAGE_BYTES} bytes")
        except (web.RequestPayloadError, ConnectionError) as error:
            return _make_error_response(HTTPStatus.BAD_REQUEST, f"Cannot read the request body: {error}")

        def is_active() -> bool:
            transport = request.transport
            return transport is not None and not transport.is_closing()

        try:
            text = await asyncio.get_running_loop().run_in_executor(
                self._executor, self._process_request, request.method, request.rel_url.raw_path, body, is_active
            )
        except ServingError as error:
            return _make_error_response(_HTTP_STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR), str(error))
        return _make_json_response(HTTPStatus.OK, text)

    def _process_request(self, method: str, path: str, body: bytes, is_active: Callable[[], bool]) -> str:
        match = _PATH_PATTERNS[method].fullmatch(path) if method in _PATH_PATTERNS else None
        parts = {key: unquote(value) for key, value in match.groupdict().items() if value} if match else {}
        api = parts.get("api", "")
        with self._core.track_request(parts.get("name", ""), api, "REST"):
            if api in ("classify", "regress"):
                raise ValueError(f"This server has no :{api} API; use :predict")
            if not match or api not in ("", "predict"):
                raise ValueError(f"Malformed request: {method} {path}")
            model_spec = _build_model_spec(parts)
            if api == "predict":
                return self._predict(model_spec, body, is_active)
            if parts.get("resource") != "metadata":
                return json.dumps(_convert_message(self._core.get_status(model_spec)), indent=1)
            metadata = _convert_message(self._core.get_metadata(model_spec))
            del metadata["metadata"]["signature_def"]["@type"]
            return json.dumps(metadata, indent=1)

    def _predict(self, model_spec: Any, body: bytes, is_active: Callable[[], bool]) -> str:
        document = json_tensors.parse_document(body)
        servable = self._core.get_servable(model_spec)
        signature = document.get("signature_name") or DEFAULT_SIGNATURE
        signature_def = servable.model.signatures.get(signature)
        if signature_def is None:
            raise ValueError(f'Serving signature name: "{signature}" not found in signature def')
        if not signature_def.inputs:
            raise ValueError(f"Failed to get input map for signature: {signature}")
        dtypes = {name: np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype) for name, info in signature_def.inputs.items()}
        outputs = self._core.predict(servable, signature, json_tensors.read_inputs(document, dtypes), is_active)
        # A session returns a scalar output as a number or as bytes.
        arrays = {name: np.asarray(values) for name, values in outputs.items()}
        return json_tensors.format_outputs(arrays, is_row_format="instances" in document)


def _is_server_error(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for a malformed request too, although its client has received the error."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _build_model_spec(path_parts: dict[str, str]) -> Any:
    if "name" not in path_parts:
        raise ValueError("Missing model name in request.")
    model_spec = model_pb2.ModelSpec(name=path_parts["name"], version_label=path_parts.get("label"))
    if version := path_parts.get("version"):
        try:
            model_spec.version.value = int(version)
        except ValueError:
            raise ValueError(f"Failed to convert version: {version} to numeric.") from None
    return model_spec


def _convert_message(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _make_json_response(status: int, text: str) -> web.Response:
    return web.Response(status=status, body=f"{text}\n".encode(), content_type="application/json")


def _make_error_response(status: int, message: str) -> web.Response:
    return _make_json_response(status, json.dumps({"error": message}))
