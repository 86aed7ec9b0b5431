"""A proxy in front of a bucket that misbehaves on demand."""

import io
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.proxy import Proxy, _Forwarder
from support.roots import Bucket


class _Signer(SigV4Auth):
    """Signs the path as it was sent, as S3 wants, and the digest that the sender gave."""

    def _normalize_url_path(self, path: str) -> str:
        return path


class Exchange(_Forwarder):
    """One request to storage. A rule ends it with `forward`, `fail` or `hang`."""

    server: "FaultyStorage"

    @property
    def target(self) -> str:
        return unquote(self.path)

    @property
    def is_commit(self) -> bool:
        return self.command == "PUT" and self.target.endswith(".manifest")

    def forward(self) -> None:
        self._forward()

    def apply_silently(self) -> bytes:
        """Lets storage act on the request, and gives its reply, which the client has not seen."""
        reply = io.BytesIO()
        client, self.wfile = self.wfile, reply
        try:
            self._forward()
        finally:
            self.wfile = client
        del self.headers["content-length"], self.headers["transfer-encoding"]
        return reply.getvalue()

    def drop_header(self, name: str) -> None:
        """Removes a header. That breaks the signature, so the request is signed again."""
        if name not in self.headers:
            return
        del self.headers[name], self.headers["authorization"]
        options = self.server.root.storage_options
        keys = Credentials(options["aws_access_key_id"], options["aws_secret_access_key"])
        digest = self.headers["x-amz-content-sha256"]
        url, headers = self.server.url + self.path, {"x-amz-content-sha256": digest}
        request = AWSRequest(self.command, url, headers)
        _Signer(keys, "s3", options["aws_region"]).add_auth(request)
        del self.headers["x-amz-date"]
        for signed in ["x-amz-date", "authorization"]:
            self.headers[signed] = request.headers[signed]

    def fail(self, status: int = 503) -> None:
        self._body()
        self.send_response_only(status)
        self.send_header("content-length", "0")
        self.end_headers()

    def hang(self) -> None:
        """Says nothing for as long as the present rule is in force."""
        self.server.rule_ended.wait()
        self.close_connection = True

    def setup(self) -> None:
        super().setup()
        self.server.connections.add(self.connection)

    def handle(self) -> None:
        # Clients give up on a request, and are killed in the middle of one.
        with suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        self.server.connections.discard(self.connection)
        super().finish()

    def _obey(self) -> None:
        self.server.rule(self)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = _obey


Rule = Callable[[Exchange], None]


class FaultyStorage(Proxy):
    """Its `root` is `bucket`, reached through the proxy."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket.storage_options["aws_endpoint"])
        self.root = Bucket(bucket.uri, bucket.storage_options | {"aws_endpoint": self.url})
        self.rule: Rule = Exchange.forward
        self.rule_ended = threading.Event()
        self.connections: set[socket.socket] = set()
        self.RequestHandlerClass = Exchange

    @contextmanager
    def following(self, rule: Rule) -> Iterator[None]:
        self.rule_ended, self.rule = threading.Event(), rule
        try:
            yield
        finally:
            self.rule = Exchange.forward
            self.rule_ended.set()

    @contextmanager
    def refusing_connections(self) -> Iterator[None]:
        self.shutdown()
        self.socket.close()
        # Bound and not listening, so that nothing else is given the port meanwhile.
        self.socket = socket.socket()
        self.server_bind()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self.server_activate()
            threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
