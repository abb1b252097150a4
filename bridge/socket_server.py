"""The socket.io server, adapted to the simulator's older protocol, and the event loop under it.

All use of eventlet is in this module, and nothing is monkey-patched.
"""

import contextlib
import logging
import os
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs

import socketio
from prometheus_client import make_wsgi_app
from socketio import packet

from bridge.control_service import ControlService, is_own_origin
from bridge.pilot import Pilot
from bridge.status import StatusReporter
from roadcraft.control_protocol import CONTROL_PATH, PilotState
from roadcraft.errors import UserError
from roadcraft.signals import StopRequest

# eventlet's own DNS resolver is slow to import and not used.
os.environ.setdefault("EVENTLET_NO_GREENDNS", "yes")
with warnings.catch_warnings(action="ignore"):
    import eventlet
    from engineio.async_drivers.eventlet import WebSocketWSGI
    from eventlet import tpool, websocket, wsgi
    from eventlet.green import socket as green_socket

MAX_MESSAGE_BYTES = 4 * 2**20
# This bounds the number of fragments in a message, since even an empty one takes time and memory.
_MIN_COUNTED_PIECE_BYTES = 256
_RECEIVE_BUFFER_BYTES = 2**16
_LISTEN_BACKLOG = 512

_BRAKING_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.05
_TIME_SLICE_SECONDS = 0.0005
# With a shorter delay, a simulator that is merely slow to start would permanently have one more frame in flight.
_INITIAL_EVENT_DELAY_SECONDS = 1
_IDLE_TIMEOUT_SECONDS = 30

_PONG_OPCODE = 0xA
# Engine.IO packet types. The digit after a message's type is its socket.io packet type.
_PING_PACKET = "2"
_PONG_PACKET = "3"
_MESSAGE_PACKET = "4"
_CONNECT_PACKET = "40"

_SILENT_LOGGER = logging.Logger("socket.io", logging.CRITICAL)


def run_in_thread(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a blocking `function` on a native thread, so that other connections proceed, and returns its result."""
    return tpool.execute(function, *args, **kwargs)


def run_in_background(function: Callable[[], None]) -> None:
    """Starts `function` on the event loop, without waiting for it."""
    eventlet.spawn_n(function)


def sleep_cooperatively(seconds: float) -> None:
    """Sleeps while the other connections proceed."""
    eventlet.sleep(seconds)


def open_connection(host: str, port: int, timeout_seconds: float) -> Any:
    """Returns a TCP socket whose blocking calls let the other connections proceed."""
    address = run_in_thread(socket.gethostbyname, host)
    connection = green_socket.socket()
    try:
        connection.settimeout(timeout_seconds)
        connection.connect((address, port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError:
        connection.close()
        raise
    return connection


def create_http_app(reporter: StatusReporter, control: ControlService) -> Callable[..., Any]:
    """Returns the WSGI application of the control protocol and, on every other path, the metrics."""
    metrics_app = make_wsgi_app(reporter.registry)

    def route_request(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
        app = control if environ["PATH_INFO"] == CONTROL_PATH else metrics_app
        return app(environ, start_response)

    return route_request


def start_http_server(app: Callable[..., Any], host: str, port: int) -> int:
    """Serves the WSGI `app` on the event loop, and returns the bound port."""
    try:
        listener = eventlet.listen((host, port), backlog=_LISTEN_BACKLOG, reuse_addr=os.name != "nt", reuse_port=False)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}; is another bridge running?") from None
    tpool.QUIET = True

    def handle_request(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
        eventlet.sleep()  # Yields, so that a flood of HTTP requests cannot starve the other connections.
        return app(environ, start_response)

    eventlet.spawn(wsgi.server, listener, handle_request, log=_SILENT_LOGGER, log_output=False, debug=False)
    return listener.getsockname()[1]


class _BufferedSocket:
    """Buffers reads from `connection`, and calls `on_buffer_empty` before each read that may block."""

    def __init__(self, connection: Any, on_buffer_empty: Callable[[], None]) -> None:
        self._connection = connection
        self._on_buffer_empty = on_buffer_empty
        self._buffer = memoryview(b"")

    def recv(self, byte_count: int) -> bytes:
        if not self._buffer:
            self._on_buffer_empty()
            self._buffer = memoryview(self._connection.recv(_RECEIVE_BUFFER_BYTES))
        data = bytes(self._buffer[:byte_count])
        self._buffer = self._buffer[byte_count:]
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)


class _SimulatorWebSocket(websocket.RFC6455WebSocket):
    """Translates the simulator's protocol to socket.io 5. A socket.io 5 client's messages pass through unchanged."""

    def __init__(self, original: Any) -> None:
        original.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(
            _BufferedSocket(original.socket, self._acknowledge_fragment),
            original.environ,
            original.version,
            original.protocol,
            client=False,
            extensions=original.extensions,
            max_frame_length=MAX_MESSAGE_BYTES,
        )
        self._partial_message_bytes = 0
        self._counted_piece_count = 0
        # Only a socket.io 5 client arrives with a session ID, having started with HTTP polling.
        self._is_modern_client = "sid" in parse_qs(self.environ.get("QUERY_STRING", ""))
        self._has_connected = self._is_modern_client
        self._pending_message: str | None = None
        self._time_slice_end = 0.0
        self._idle_since: float | None = None
        eventlet.spawn_after(_INITIAL_EVENT_DELAY_SECONDS, self._send_initial_event)

    def _send_initial_event(self) -> None:
        # A simulator that missed its own "open" event sends no frame until it receives an event.
        if not self._has_connected and not self.websocket_closed:
            with contextlib.suppress(OSError):
                self.send('42["manual",{}]')

    def _yield_to_event_loop(self) -> None:
        # eventlet switches only when a socket would block, which that of a flooding client never does.
        if time.perf_counter() > self._time_slice_end:
            eventlet.sleep()
            # Backpressure: this lock is held while the client is not reading its replies, which would accumulate.
            with self._sendlock:
                self._time_slice_end = time.perf_counter() + _TIME_SLICE_SECONDS

    def _acknowledge_fragment(self) -> None:
        # The simulator delays a message's later fragments until TCP acknowledges the first, which takes 40 ms unless
        # data flows the other way. A pong provides that data, on any operating system and through any proxy.
        if self._partial_message_bytes:
            self.send(b"", control_code=_PONG_OPCODE)

    def _recv_frame(self, message: Any = None) -> Any:
        self._yield_to_event_loop()
        if message:
            # eventlet appends a piece to `message.data` for each read of the socket, so a fragment may add several.
            new_pieces = message.data[self._counted_piece_count :]
            self._counted_piece_count += len(new_pieces)
            self._partial_message_bytes += sum(max(len(piece), _MIN_COUNTED_PIECE_BYTES) for piece in new_pieces)
        else:
            self._counted_piece_count = 0
            self._partial_message_bytes = 0
        # eventlet closes the connection if a fragment's header declares more than this, before it reads the payload.
        self.max_frame_length = MAX_MESSAGE_BYTES - self._partial_message_bytes
        return super()._recv_frame(message)

    @staticmethod
    def _apply_mask(data: bytes, mask: tuple[int, ...], length: int | None = None, offset: int = 0) -> bytes:
        # eventlet unmasks byte by byte, which takes longer than the model's prediction.
        repeated_mask = bytes(mask) * (len(data) // 4 + 2)
        key = repeated_mask[offset % 4 :][: len(data)]
        return (int.from_bytes(data) ^ int.from_bytes(key)).to_bytes(len(data))

    def wait(self) -> Any:
        """Returns the next message, or None to close a connection that has been idle for `_IDLE_TIMEOUT_SECONDS`.

        On returning to its menu, the simulator abandons a socket that keeps answering pings. A simulator that is only
        paused reconnects.
        """
        if self._idle_since is None:
            self._idle_since = time.perf_counter()
        timeout = max(0, self._idle_since + _IDLE_TIMEOUT_SECONDS - time.perf_counter())
        with eventlet.Timeout(None if self._is_modern_client else timeout, exception=False):
            return self._receive_message()
        return None

    def _receive_message(self) -> Any:
        message = self._pending_message or super().wait()
        self._pending_message = None
        # In the older protocol the client sends the pings, not the server.
        while message == _PING_PACKET:
            self.send(_PONG_PACKET)
            message = super().wait()
        if not (isinstance(message, str) and message.startswith(_MESSAGE_PACKET)):
            return message
        self._idle_since = None
        if not self._has_connected:
            self._has_connected = True
            self._is_modern_client = message.startswith(_CONNECT_PACKET)
            if not self._is_modern_client:
                # The simulator never sends CONNECT, and socket.io 5 ignores all events until it has received one.
                self._pending_message = message
                return _CONNECT_PACKET
        return message


class _WebSocketApp(WebSocketWSGI):
    def _handle_hybi_request(self, environ: dict[str, Any]) -> _SimulatorWebSocket:
        return _SimulatorWebSocket(super()._handle_hybi_request(environ))


class _TolerantPacket(packet.Packet):
    """Decodes a malformed packet as invalid telemetry, because the simulator waits for a reply to every message."""

    packet_type: int
    data: Any

    def decode(self, encoded_packet: Any) -> int:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            super().decode(encoded_packet)
            has_event_name = isinstance(self.data, list) and self.data and isinstance(self.data[0], str)
            is_valid_event = self.packet_type == packet.EVENT and has_event_name
            if is_valid_event or self.packet_type in (packet.CONNECT, packet.DISCONNECT):
                return 0  # The number of binary attachments to expect.
        return super().decode('2["telemetry","malformed"]')


class SimulatorServer(socketio.Server):
    """Accepts simulator connections, and serves the control protocol and Prometheus metrics on the same port.

    Args:
        create_pilot: Creates the pilot for a new connection.
        reporter: Receives messages and holds the metrics.
        stop_request: Ends `serve` once it is set.
        control: Serves the control protocol.
    """

    def __init__(
        self,
        create_pilot: Callable[[], Pilot],
        reporter: StatusReporter,
        stop_request: StopRequest,
        control: ControlService,
    ) -> None:
        super().__init__(
            async_mode="eventlet",
            async_handlers=False,  # Replies must be in the order of their frames.
            cors_allowed_origins=is_own_origin,  # The simulator sends no origin.
            max_http_buffer_size=MAX_MESSAGE_BYTES,
            serializer=_TolerantPacket,
            logger=_SILENT_LOGGER,
            engineio_logger=_SILENT_LOGGER,
        )
        self.eio._async = self.eio._async | {"websocket": _WebSocketApp}
        self._create_pilot = create_pilot
        self._reporter = reporter
        self._stop_request = stop_request
        self._control = control
        self._pilots: dict[str, Pilot] = {}
        reporter.simulator_gauge.set_function(self._count_active_simulators)
        self.on("connect", self._on_connect)
        self.on("disconnect", self._on_disconnect)
        self.on("telemetry", self._on_telemetry)

    def _count_active_simulators(self) -> int:
        return sum(pilot.state is not PilotState.IDLE for pilot in self._pilots.values())

    def _on_connect(self, session_id: str, *_: object) -> bool:
        if self._stop_request.is_requested:
            return False
        self._pilots[session_id] = self._create_pilot()
        self._control.add_pilot(self._pilots[session_id])
        self._reporter.log_message("Simulator connected.")
        return True

    def _on_disconnect(self, session_id: str, *_: object) -> None:
        pilot = self._pilots.pop(session_id)
        self._control.remove_pilot(pilot)
        pilot.close()

    def _on_telemetry(self, session_id: str, payload: object = None, *_: object) -> None:
        # The simulator sends its next frame only after the reply to this one.
        pilot = self._pilots[session_id]
        if payload is None or payload == {}:
            pilot.enter_manual_mode()
            self.emit("manual", {}, to=session_id)
        else:
            self.emit("steer", pilot.handle_telemetry(payload).to_payload(), to=session_id)

    def serve(self, host: str, port: int) -> None:
        """Serves on `host` and `port` until a stop is requested. It stops the cars on exit, even after an exception."""
        app = socketio.WSGIApp(self, create_http_app(self._reporter, self._control))
        bound_port = start_http_server(app, host, port)
        self._reporter.log_message(f"Waiting for the simulator's autonomous mode. Listening on {host}:{bound_port}")
        try:
            while not self._stop_request.is_requested:
                eventlet.sleep(_POLL_SECONDS)
                self._reporter.refresh_status_line()
                for pilot in self._pilots.values():
                    pilot.check_idle_timeout()
        finally:
            self._stop_request.request_stop()
            self._stop_cars()

    def _is_any_car_braking(self) -> bool:
        return any(pilot.get_brake_command().throttle for pilot in self._pilots.values())

    def _stop_cars(self) -> None:
        for session_id, pilot in list(self._pilots.items()):
            pilot.set_state(PilotState.STOPPING)
            self.emit("steer", pilot.get_brake_command().to_payload(), to=session_id)
        deadline = time.perf_counter() + _BRAKING_TIMEOUT_SECONDS
        while self._is_any_car_braking() and time.perf_counter() < deadline:
            eventlet.sleep(_POLL_SECONDS)
        # The car keeps its last command indefinitely, and a brake left on would become reverse.
        for session_id, pilot in list(self._pilots.items()):
            self.emit("steer", pilot.get_brake_command()._replace(throttle=0).to_payload(), to=session_id)
            self.disconnect(session_id)
        eventlet.sleep(2 * _POLL_SECONDS)  # Lets the last messages be sent.
