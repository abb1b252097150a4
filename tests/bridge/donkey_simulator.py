"""A stand-in for the Donkey simulator's socket, which follows its parser and its locales. A test sends each frame."""

import base64
import json
import socket
from collections import deque


def format_message(locale="english", **fields):
    """Returns one line, whose numbers are bare and in `locale`."""

    def format_value(value):
        if not isinstance(value, float):
            return json.dumps(value)
        text = f"{value:.7G}" if abs(value) >= 0.1 or not value else f"{value:.1E}"
        text = text if locale == "english" else text.replace(".", ",")
        return text.replace("-", "\N{MINUS SIGN}") if locale == "swedish" else text

    return ("{" + ",".join(f'"{name}":{format_value(value)}' for name, value in fields.items()) + "}\n").encode()


def split_messages(data):
    """Cuts `data` at every "{" and keeps the pieces that end in "}". Every value must be a string."""
    messages = [json.loads("{" + piece) for piece in data.decode().split("{") if piece.endswith("}")]
    assert all(isinstance(value, str) for message in messages for value in message.values())
    return messages


class DonkeySimulator:
    """Reserves a port, which refuses connections until `accept_bridge` is called."""

    def __init__(self):
        self.locale = "english"
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.settimeout(60)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connection = None
        self._messages = deque()

    def accept_bridge(self):
        """Drops the current connection, if there is one, and waits for the next."""
        if self.connection:
            self.connection.close()
        self._listener.listen()
        self.connection, _ = self._listener.accept()
        self.connection.settimeout(60)
        self._messages.clear()

    def send_message(self, message_type, **fields):
        self.connection.sendall(format_message(self.locale, msg_type=message_type, **fields))

    def format_telemetry(self, frame=b"frame", **fields):
        defaults = {"speed": 0.5, "image": base64.b64encode(frame).decode(), "hit": "none", "cte": 0.0, "vel_z": 0.5}
        return format_message(self.locale, msg_type="telemetry", **defaults | fields)

    def receive_message(self):
        while not self._messages:
            data = self.connection.recv(2**16)
            assert data, "the bridge closed the connection"
            self._messages.extend(split_messages(data))
        return self._messages.popleft()

    def receive_control(self):
        """Returns the steering, throttle and brake of the next message."""
        message = self.receive_message()
        assert message["msg_type"] == "control"
        return tuple(float(message[name]) for name in ("steering", "throttle", "brake"))

    def exchange_frame(self, **fields):
        self.connection.sendall(self.format_telemetry(**fields))
        return self.receive_control()

    def close(self):
        self._listener.close()
        if self.connection:
            self.connection.close()
