"""Serves the control protocol, as a WSGI application.

A watcher pulls the latest state, so nothing is queued for it and the pilots never wait for it.
"""

import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec

from bridge.pilot import Pilot
from roadcraft.control_protocol import (
    BridgeState,
    ControlRequest,
    DriverInput,
    ErrorReply,
    HandBack,
    Pause,
    PilotState,
    SetSpeed,
    TakeOver,
)

_MAX_REQUEST_BYTES = 1024
_FRAME_TIMEOUT_SECONDS = 0.25
_POLL_SECONDS = 0.01
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_QUERY = re.compile(r"after=([0-9]{1,18})")


def is_own_origin(origin: str | None, environ: dict[str, Any]) -> bool:
    """Returns whether `origin` is the bridge's own on loopback, which no web page has."""
    host = environ.get("HTTP_HOST", "")
    return bool(_LOOPBACK_HOST.fullmatch(host)) and origin == f"http://{host}"


class _RequestError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class ControlService:
    """Holds the pilots of all connections, and applies control requests to them.

    Args:
        simulator: The simulator's name, for watchers.
        model_name: The model's name, for watchers.
        target_speed: The target speed that new pilots have, or None if they have a fixed throttle.
        sleep: Sleeps without blocking the pilots.
    """

    def __init__(
        self, simulator: str, model_name: str, target_speed: float | None, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._simulator = simulator
        self._model_name = model_name
        self._target_speed = target_speed
        self._sleep = sleep
        self._pilots: list[Pilot] = []

    def add_pilot(self, pilot: Pilot) -> None:
        """Makes `pilot` available to watchers, and gives it the current target speed."""
        self._pilots.append(pilot)
        if self._target_speed is not None:
            pilot.set_target_speed(self._target_speed)

    def remove_pilot(self, pilot: Pilot) -> None:
        """Removes `pilot`, whose connection has closed."""
        self._pilots.remove(pilot)

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
        status = HTTPStatus.OK
        try:
            body = msgspec.json.encode(self._handle_http_request(environ))
        except _RequestError as error:
            status = error.status
            body = msgspec.json.encode(ErrorReply(str(error)))
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [body]

    def _handle_http_request(self, environ: dict[str, Any]) -> BridgeState:
        _validate_source(environ)
        method = environ["REQUEST_METHOD"]
        if method == "POST":
            self._apply_request(_read_request(environ))
            return self._get_state(includes_frame=False)
        if method != "GET":
            raise _RequestError(HTTPStatus.METHOD_NOT_ALLOWED, f"the method must be GET or POST; got {method!r}")
        if query := environ.get("QUERY_STRING"):
            match = _QUERY.fullmatch(query)
            if not match:
                raise _RequestError(HTTPStatus.BAD_REQUEST, f"the query must be after=FRAME_INDEX; got {query!r}")
            self._wait_for_frame(int(match[1]))
        return self._get_state(includes_frame=True)

    def _select_pilot(self) -> Pilot | None:
        """Returns the newest pilot, preferring those with frames and, among them, one that is taken over."""
        return max(
            reversed(self._pilots),
            key=lambda pilot: (pilot.state is not PilotState.IDLE, pilot.is_taken_over),
            default=None,
        )

    def _wait_for_frame(self, after_frame_index: int) -> None:
        for _ in range(round(_FRAME_TIMEOUT_SECONDS / _POLL_SECONDS)):
            pilot = self._select_pilot()
            if pilot and pilot.frame_index != after_frame_index:
                return
            self._sleep(_POLL_SECONDS)

    def _get_state(self, includes_frame: bool) -> BridgeState:
        pilot = self._select_pilot()
        car = pilot.get_car_state(includes_frame) if pilot else None
        return BridgeState(self._simulator, self._model_name, self._target_speed, car)

    def _apply_request(self, request: ControlRequest) -> None:
        selected_pilot = self._select_pilot()
        match request:
            case SetSpeed():
                self._target_speed = request.speed
                for pilot in self._pilots:
                    pilot.set_target_speed(request.speed)
            case TakeOver() if not selected_pilot:
                raise _RequestError(HTTPStatus.CONFLICT, "there is no car to take over: no simulator is connected")
            case TakeOver() if selected_pilot:
                selected_pilot.take_over()
            case DriverInput() if selected_pilot:
                selected_pilot.set_input(request)
            case Pause() if selected_pilot:
                selected_pilot.pause_takeover()
            case HandBack() if selected_pilot:
                selected_pilot.hand_back()


def _validate_source(environ: dict[str, Any]) -> None:
    """Rejects a web page's request, including one that reaches loopback through a foreign host name."""
    host = environ.get("HTTP_HOST", "")
    if not _LOOPBACK_HOST.fullmatch(host):
        raise _RequestError(HTTPStatus.FORBIDDEN, f"the Host header must be 127.0.0.1 or localhost; got {host!r}")
    origin = environ.get("HTTP_ORIGIN")
    # A browser omits Origin from some GET requests, such as an image's.
    is_cross_site = environ.get("HTTP_SEC_FETCH_SITE", "none") not in ("none", "same-origin")
    if is_cross_site or (origin is not None and not is_own_origin(origin, environ)):
        raise _RequestError(HTTPStatus.FORBIDDEN, f"requests from web pages are refused; got Origin {origin!r}")


def _read_request(environ: dict[str, Any]) -> ControlRequest:
    content_type = environ.get("CONTENT_TYPE", "")
    if content_type.partition(";")[0].strip().lower() != "application/json":
        message = f"Content-Type must be application/json; got {content_type!r}"
        raise _RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    length = environ.get("CONTENT_LENGTH") or ""
    if not re.fullmatch("[0-9]{1,9}", length) or int(length) > _MAX_REQUEST_BYTES:
        message = f"Content-Length must be at most {_MAX_REQUEST_BYTES}; got {length!r}"
        raise _RequestError(HTTPStatus.BAD_REQUEST, message)
    try:
        return msgspec.json.decode(environ["wsgi.input"].read(int(length)), type=ControlRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _RequestError(HTTPStatus.BAD_REQUEST, f"invalid control request: {error}") from None
