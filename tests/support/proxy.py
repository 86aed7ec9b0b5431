"""A reverse proxy that records requests. It keeps the Host header, so S3 signatures stay valid."""

import http.client
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

HOP_HEADERS = {"connection", "content-length", "expect", "transfer-encoding"}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(
        self, upstream_url: str, rewrite: Callable[[str, bytes], bytes] | None = None
    ) -> None:
        """`rewrite` takes a request's path and its reply's body, and gives the body to send."""
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = urlsplit(upstream_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rewrite = rewrite
        self.requests: list[tuple[str, str]] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def take(self) -> list[tuple[str, str]]:
        """The method and path of each request since the last call."""
        taken, self.requests = self.requests, []
        return taken

    def take_operations(self) -> list[str]:
        """Of those, the catalog's operations, such as `describe` and `version/list`."""
        paths = [path for _, path in self.take() if path.startswith("/v1/")]
        return [path.split("/", 4)[-1] for path in paths]

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _body(self) -> bytes:
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _forward(self) -> None:
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        headers = {k: v for k, v in self.headers.items() if k.lower() not in HOP_HEADERS}
        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            upstream.request(self.command, self.path, self._body() or None, headers)
            reply = upstream.getresponse()
            body = reply.read()
        finally:
            upstream.close()
        if self.server.rewrite:
            body = self.server.rewrite(path, body)
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        length = reply.getheader("content-length", "0") if self.command == "HEAD" else len(body)
        self.send_header("content-length", str(length))
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = _forward

    def log_message(self, format: str, *args: Any) -> None:
        pass
