"""Runs a dashboard in this process, with a real bridge or a stub of its control protocol."""

import asyncio
import http.client
import json
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import msgspec
import websocket

from pipeline.dashboard.app import Dashboard
from pipeline.dashboard.workspace import Workspace
from roadcraft.control_protocol import BridgeState, CarState, PilotState
from tests.support import wait_until

TIMEOUT_SECONDS = 240


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)


class DashboardClient:
    def __init__(self, url, workspace):
        self.url = url
        self.host = url.removeprefix("http://").rstrip("/")
        self.workspace = workspace

    def send(self, path, body=None, headers=None):
        """Sends a GET request, or a POST request if there is a `body`, which is bytes or a JSON value."""
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection(self.host, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def call(self, path, body=None):
        """Returns the JSON of a successful request for `path` under /api."""
        response = self.send(f"/api/{path}", body)
        assert response.status == 200, response.content
        return response.json

    def find_entry(self, path):
        [entry] = [entry for entry in self.call("data") if entry["path"] == str(path)]
        return entry

    def wait_for_service(self, name):
        """Returns the service's port, once it listens."""

        def get_port():
            service = self.call("status")["services"][name]
            return service["state"] in ("running", "attached") and service["port"]

        return wait_until(get_port, TIMEOUT_SECONDS)

    def connect_socket(self, **options):
        url = f"ws://{self.host}/api/drive"
        return websocket.create_connection(url, timeout=TIMEOUT_SECONDS, http_no_proxy=["*"], **options)


def create_workspace(directory):
    workspace = Workspace(directory / "runs", directory / "exports", directory / "recordings")
    workspace.export_directory.mkdir()
    return workspace


@contextmanager
def run_dashboard(workspace, ports, bridge_flags=()):
    """Yields a `DashboardClient`. Its workers have normal priority, or other tests would starve them."""
    url = Future()
    stop_requested = threading.Event()

    async def serve():
        try:
            async with Dashboard(workspace, ports, bridge_flags, is_low_priority=False).serve() as served_url:
                url.set_result(served_url)
                await asyncio.to_thread(stop_requested.wait)
        except Exception as error:
            url.set_exception(error)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield DashboardClient(url.result(TIMEOUT_SECONDS), workspace)
    finally:
        stop_requested.set()
        thread.join()


class StubBridge(ThreadingHTTPServer):
    """Answers every control request with `state`, and keeps the posted `requests`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _StubHandler)
        self.state = BridgeState("udacity", "steering", 20, CarState(PilotState.TAKEOVER, takeover_count=1))
        self.requests = []
        self.get_count = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()


class _StubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.get_count += 1
        self._send_state()

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self._send_state()

    def _send_state(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(self.server.state))

    def log_message(self, *arguments):
        pass
