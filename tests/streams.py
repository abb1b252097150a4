"""A local MJPEG server, like that of an IP camera."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

from tests.support import encode_image

PASSWORD = "hunter2"


@contextmanager
def serve_response(content_type, chunks, status=200):
    """Yields a URL, with a password, whose response is the iterable `chunks`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    self.wfile.write(chunk)

    with HTTPServer(("127.0.0.1", 0), Handler) as server, mock.patch.dict("os.environ", no_proxy="127.0.0.1"):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://user:{PASSWORD}@127.0.0.1:{server.server_port}/video?pwd={PASSWORD}"
        finally:
            server.shutdown()


def serve_mjpeg(images):
    """Returns a context manager that yields the URL of a stream of the iterable `images`."""
    contents = (encode_image(image, "JPEG") for image in images)
    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    parts = (header % len(content) + content + b"\r\n" for content in contents)
    return serve_response("multipart/x-mixed-replace; boundary=frame", parts)
