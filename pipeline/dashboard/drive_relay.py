"""Relays the bridge's control protocol over a WebSocket.

The page sends the protocol's requests, and `{"type": "watch"}` for each state that it is ready to draw. Nothing is
queued for a slow page. No input is ever repeated here, so a page that freezes runs into the bridge's input timeout.

The server sends "state" or "unavailable" for each "watch", "handed_back" once a takeover is on disk, "released" for
input that has no effect, and "error" for a request that failed.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from pipeline.dashboard.camera import serialize_view
from pipeline.dashboard.services import Service
from pipeline.tasks.steering.calibration.rig import Rig
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import (
    BridgeState,
    CarState,
    ControlRequest,
    DriverInput,
    HandBack,
    Pause,
    PilotState,
    TakeOver,
)
from roadcraft.errors import UserError
from serving.card import SteeringCard, narrow_card, read_card

_MAX_MESSAGE_BYTES = 1024
# A simulator may send 60 frames a second. Each one that is watched costs the bridge a request.
_MIN_STATE_INTERVAL_SECONDS = 0.04
_RETRY_INTERVAL_SECONDS = 0.25


class _Watch(msgspec.Struct, tag="watch", tag_field="type"):
    """Requests the next state."""


class _BridgeConnection:
    """Makes blocking calls to `bridge` on one thread, in the order of their submission."""

    def __init__(self, bridge: Service) -> None:
        self._bridge = bridge
        self._client: ControlClient | None = None
        self._executor = ThreadPoolExecutor(1)

    def submit_call(self, function: Callable[[ControlClient], BridgeState]) -> asyncio.Future[BridgeState]:
        return asyncio.wrap_future(self._executor.submit(self._call_with_client, function))

    def close(self, final_request: ControlRequest | None = None) -> None:
        """Closes the connection in the background, after the pending calls and `final_request`."""
        if final_request:
            self._executor.submit(self._call_with_client, lambda client: client.send_request(final_request))
        self._executor.submit(lambda: self._client.close() if self._client else None)
        self._executor.shutdown(wait=False)

    def _call_with_client(self, function: Callable[[ControlClient], BridgeState]) -> BridgeState:
        if not self._bridge.is_listening:
            raise UserError(self._bridge.error or "the bridge is starting")
        self._client = self._client or ControlClient(self._bridge.port)
        return function(self._client)


class DriveRelay:
    """Serves any number of pages. Only the one that took over last can steer.

    Args:
        bridge: The bridge's service.
        export_directory: Where the driving model's card is, for the rig that projects its path.
    """

    def __init__(self, bridge: Service, export_directory: Path) -> None:
        self._bridge = bridge
        self._export_directory = export_directory
        self._sockets: set[web.WebSocketResponse] = set()
        self._driver_socket: web.WebSocketResponse | None = None

    async def serve_page(self, request: web.Request) -> web.WebSocketResponse:
        """Serves one page until its socket closes, and then pauses its takeover, if it has one."""
        socket = web.WebSocketResponse(max_msg_size=_MAX_MESSAGE_BYTES, compress=False, timeout=1)
        await socket.prepare(request)
        self._sockets.add(socket)
        connection = _BridgeConnection(self._bridge)
        watch_requested = asyncio.Event()
        watch_task = asyncio.create_task(self._send_states(socket, watch_requested))
        try:
            async for message in socket:
                if message.type is WSMsgType.TEXT:
                    await self._handle_message(message.data, socket, connection, watch_requested)
        except ConnectionError:
            pass
        finally:
            self._sockets.remove(socket)
            watch_task.cancel()
            connection.close(Pause() if socket is self._driver_socket else None)
        return socket

    async def close_sockets(self) -> None:
        """Disconnects every page."""
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY, drain=False) for socket in self._sockets))

    async def _handle_message(
        self, text: str, socket: web.WebSocketResponse, connection: _BridgeConnection, watch_requested: asyncio.Event
    ) -> None:
        try:
            request = msgspec.json.decode(text, type=ControlRequest | _Watch)
            if isinstance(request, _Watch):
                watch_requested.set()
                return
            if isinstance(request, TakeOver):
                self._driver_socket = socket
            elif isinstance(request, DriverInput | Pause) and socket is not self._driver_socket:
                await socket.send_json({"type": "released"})  # Another page has taken over or handed back.
                return
            elif isinstance(request, HandBack):
                self._driver_socket = None
            state = await connection.submit_call(lambda client: client.send_request(request))
            if isinstance(request, HandBack):
                await socket.send_json({"type": "handed_back", **msgspec.to_builtins(state)})
            elif isinstance(request, DriverInput) and _has_no_takeover(state.car):
                await socket.send_json({"type": "released"})  # The car is a new one, or another client handed back.
        except (msgspec.DecodeError, UserError) as error:
            await socket.send_json({"type": "error", "error": str(error)})

    async def _send_states(self, socket: web.WebSocketResponse, watch_requested: asyncio.Event) -> None:
        connection = _BridgeConnection(self._bridge)
        frame_index = None

        def get_next_state(client: ControlClient) -> BridgeState:
            return client.get_state(frame_index)

        try:
            with suppress(ConnectionError):
                while await watch_requested.wait():
                    watch_requested.clear()
                    next_time = time.monotonic() + _MIN_STATE_INTERVAL_SECONDS
                    try:
                        state = await connection.submit_call(get_next_state)
                    except UserError as error:
                        await socket.send_json({"type": "unavailable", "error": str(error)})
                        await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
                        continue
                    is_new_frame = state.car is not None and state.car.frame_index != frame_index
                    frame_index = state.car.frame_index if state.car else 0
                    await socket.send_json(self._serialize_state(state, is_new_frame, socket))
                    await asyncio.sleep(next_time - time.monotonic())
        finally:
            connection.close()

    def _serialize_state(self, state: BridgeState, is_new_frame: bool, socket: web.WebSocketResponse) -> dict[str, Any]:
        view = None
        if car := state.car:
            view = self._serialize_view(car, state.model_name) if is_new_frame and car.frame else None
            state = msgspec.structs.replace(state, car=msgspec.structs.replace(car, frame=b""))
        has_other_driver = self._driver_socket in self._sockets - {socket}
        return {"type": "state", "view": view, "has_other_driver": has_other_driver, **msgspec.to_builtins(state)}

    def _serialize_view(self, car: CarState, model_name: str) -> dict[str, Any]:
        rig = _read_rig(self._export_directory / model_name / str(car.model_version))
        driver_steering = car.steering if car.pilot_state is PilotState.TAKEOVER else None
        return serialize_view(car.frame, rig, driver_steering, car.model_steering, car.path)


def _has_no_takeover(car: CarState | None) -> bool:
    return not car or not car.takeover_count or car.pilot_state is PilotState.DRIVING


@lru_cache(16)
def _read_rig(export: Path) -> Rig | None:
    """Returns None if there is no such steering export, as when an attached server has another directory."""
    try:
        return Rig.from_json(narrow_card(read_card(export), SteeringCard).rig)
    except UserError:
        return None
