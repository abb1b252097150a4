"""The checks and headers that apply to every request.

The server has no authentication, so it must not act for another site that is open in the same browser.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from pipeline.dashboard.workspace import NotFoundError
from roadcraft.errors import UserError
from roadcraft.images import PictureError

logger = logging.getLogger(__name__)

RequestT = TypeVar("RequestT")
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

LOOPBACK_ADDRESS = "127.0.0.1"
_LOOPBACK_HOSTS = (LOOPBACK_ADDRESS, "localhost")
_RESPONSE_HEADERS = {
    # With Trusted Types required, the browser rejects any script's attempt to parse a string as HTML.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@web.middleware
async def reject_other_sites(request: web.Request, handler: _Handler) -> web.StreamResponse:
    """Rejects a request for another host name, as in DNS rebinding, and one that another origin's page sent."""
    host = request.headers.get("Host", "").lower()
    name, _, port = host.partition(":")
    # Any port is accepted, because a forwarded one differs from the server's.
    if name not in _LOOPBACK_HOSTS or (port and not port.isdecimal()):
        return _make_error_response(403, f"the Host header must be {' or '.join(_LOOPBACK_HOSTS)}; got {host!r}")
    origin = request.headers.get("Origin")
    if origin not in (None, f"http://{host}"):
        return _make_error_response(403, f"the Origin header must be http://{host}; got {origin!r}")
    # An image or a script of another site is requested without an Origin header. A link to the page is harmless.
    site = request.headers.get("Sec-Fetch-Site", "none")
    if site not in ("none", "same-origin") and request.path != "/":
        return _make_error_response(403, f"the Sec-Fetch-Site header must be same-origin; got {site!r}")
    return await handler(request)


@web.middleware
async def convert_errors(request: web.Request, handler: _Handler) -> web.StreamResponse:
    """Returns any error as the JSON object {"error": MESSAGE}."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        return _make_error_response(error.status, error.text or error.reason)
    except NotFoundError as error:
        return _make_error_response(404, str(error))
    except (UserError, PictureError, OSError) as error:
        return _make_error_response(400, str(error))
    except Exception as error:
        logger.error("%s %s failed: %s", request.method, request.path, repr(error))
        return _make_error_response(500, f"a bug in Roadcraft: {error!r}")


async def add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    """Sets each security header that the handler has not set."""
    for name, value in _RESPONSE_HEADERS.items():
        response.headers.setdefault(name, value)


async def parse_request(request: web.Request, request_type: type[RequestT]) -> RequestT:
    """Returns the JSON body of `request` as `request_type`, or raises UserError."""
    try:
        return msgspec.json.decode(await request.read(), type=request_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UserError(f"invalid request body: {error}") from None


def _make_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
