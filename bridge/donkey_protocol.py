"""The Donkey simulator's messages: JSON with the numbers of its machine's locale in, and flat string fields out."""

import json
import math
import re
from typing import Any

from bridge.telemetry import ControlCommand

# A string, which is left as it is, or a bare value with a decimal comma or a locale's minus sign. A comma that
# separates fields is followed by a quote, never by a digit.
_STRING_OR_NUMBER = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|:\s*+(?P<number>[-\u2212]?\d[-+\u2212\d.,\u066beE]*+)')
_NUMBER_SYMBOLS = str.maketrans({",": ".", "\u066b": ".", "\u2212": "-"})


def parse_message(line: bytes) -> dict[str, Any] | None:
    """Returns the JSON object in `line`, or None if it is malformed."""

    def normalize_number(match: re.Match[str]) -> str:
        if not match["number"]:
            return match[0]
        number = match["number"].removesuffix(",")
        return f":{number.translate(_NUMBER_SYMBOLS)}{match['number'][len(number) :]}"

    try:
        message = json.loads(_STRING_OR_NUMBER.sub(normalize_number, line.decode(errors="replace")), parse_int=float)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


def get_number(message: object, key: str) -> float | None:
    """Returns the field `key` of a parsed `message`, or None unless it is a finite number."""
    value = message.get(key) if isinstance(message, dict) else None
    return value if isinstance(value, float) and math.isfinite(value) else None


def format_message(message_type: str, **fields: str) -> bytes:
    """Returns a message with no trailing newline, which would make the simulator discard it."""
    return json.dumps({"msg_type": message_type, **fields}, separators=(",", ":")).encode()


def format_control(command: ControlCommand) -> bytes:
    """Returns the "control" message of `command`. A negative throttle is sent as the brake, so it never reverses."""
    values = {"steering": command.steering, "throttle": max(0, command.throttle), "brake": max(0, -command.throttle)}
    return format_message("control", **{name: f"{value:.4f}" for name, value in values.items()})
