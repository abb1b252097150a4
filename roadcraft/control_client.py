"""A blocking client of the bridge's control protocol."""

import http.client

import msgspec

from roadcraft.control_protocol import CONTROL_PATH, BridgeState, ControlRequest, ErrorReply
from roadcraft.errors import UserError


class BridgeUnavailableError(UserError):
    """No bridge answered with the control protocol."""


class ControlClient:
    """One persistent connection to the bridge on the loopback `port`, which reopens after an error.

    It is not thread-safe. Use one client to watch and another to send, so that input never waits for a frame.
    """

    def __init__(self, port: int, timeout_seconds: float = 5) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_seconds)

    def get_state(self, after_frame_index: int | None = None) -> BridgeState:
        """Returns the latest state. Given `after_frame_index`, the bridge first waits briefly for another frame."""
        query = "" if after_frame_index is None else f"?after={after_frame_index}"
        return self._fetch_state("GET", CONTROL_PATH + query)

    def send_request(self, request: ControlRequest) -> BridgeState:
        """Returns the state after `request`, without its frame. Raises UserError if the bridge rejects it."""
        return self._fetch_state("POST", CONTROL_PATH, msgspec.json.encode(request))

    def _fetch_state(self, method: str, path: str, body: bytes | None = None) -> BridgeState:
        try:
            self._connection.request(method, path, body, {"Content-Type": "application/json"})
            response = self._connection.getresponse()
            content = response.read()
            if response.status != http.HTTPStatus.OK:
                raise UserError(msgspec.json.decode(content, type=ErrorReply).error)
            return msgspec.json.decode(content, type=BridgeState)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            self.close()
            address = f"{self._connection.host}:{self._connection.port}"
            raise BridgeUnavailableError(f"no bridge answers control requests at {address} ({error})") from None

    def close(self) -> None:
        """Closes the connection."""
        self._connection.close()
