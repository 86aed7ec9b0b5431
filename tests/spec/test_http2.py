"""HTTP/2, spoken by curl, and frame by frame where no client would misbehave so."""

import http.client
import json
import socket
import subprocess
import time
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from support import process, tls
from support.api import ARROW_STREAM, arrow_stream
from support.data import rows

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, GOAWAY = 0, 1, 3, 4, 7
END_STREAM, END_HEADERS = 1, 4
NO_ERROR, CANCEL = 0, 8
# An Arrow stream ends with these many bytes, and may also end without them.
END_MARKER_BYTES = 8


def curl(url, *options, body=None):
    """The reply's body. It must be a success in HTTP/2."""
    upload = [] if body is None else ["--data-binary", "@-"]
    command = ["curl", "-sSf", "-w", "%{http_version}", *upload, *options, url]
    output = subprocess.check_output(command, input=body, env=process.environment())
    assert output.endswith(b"2")
    return output[:-1]


@pytest.mark.parametrize("is_secure", [False, True])
def test_the_api_and_the_gateway_answer_in_http2(serve, directory, tmp_path, is_secure):
    flags, how = [], ["--http2-prior-knowledge"]
    if is_secure:
        cert, key = tls.certificate(tmp_path)
        flags, how = ["--tls-cert", cert, "--tls-key", key], ["--http2", "--cacert", cert]
    server = serve(directory, *flags)
    table = f"{server.url}/v1/table/t"
    api = [*how, "-H", f"x-api-key: {server.admin.key}"]
    # Larger than the windows of flow control, in both directions.
    stored = rows(range(100_000))
    curl(f"{table}/create", *api, "-H", f"content-type: {ARROW_STREAM}", body=arrow_stream(stored))
    read = curl(f"{table}/query", *api, body=b'{"k": 0}')
    assert pa.ipc.open_file(read).read_all() == stored

    described = json.loads(curl(f"{table}/describe", *api, body=b"{}"))
    vended = described["storage_options"]
    assert vended["aws_endpoint"].rstrip("/") == server.url
    signed = [*how, "--aws-sigv4", f"aws:amz:{vended['aws_region']}:s3"]
    signed += ["-u", f"{vended['aws_access_key_id']}:{vended['aws_secret_access_key']}"]
    signed += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    file = f"{server.url}/{described['location'].removeprefix('s3://')}/note"
    curl(file, *signed, "-X", "PUT", body=b"kept")
    assert curl(file, *signed) == b"kept"


def frame(kind, payload=b"", flags=0, stream=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def frames(client):
    """The kind and stream of each frame, until the server closes the connection."""
    with client.makefile("rb") as received:
        while head := received.read(9):
            received.read(int.from_bytes(head[:3]))
            yield head[3], int.from_bytes(head[5:])


def connect(api):
    client = socket.create_connection(("127.0.0.1", urlsplit(api.url).port), timeout=60)
    client.sendall(PREFACE + frame(SETTINGS))
    return client


def upload(api, stream, path, body, flags=0):
    fields = {":method": "POST", ":scheme": "http", ":authority": "h", ":path": path}
    fields |= {"x-api-key": api.key, "content-type": ARROW_STREAM}
    block = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in fields.items()
    )
    return frame(HEADERS, block, END_HEADERS, stream) + frame(DATA, body, flags, stream)


@pytest.mark.parametrize("reason", [NO_ERROR, CANCEL])
def test_an_upload_that_is_reset_between_batches_stores_nothing(serve, directory, reason):
    server = serve(directory)
    admin = server.admin
    admin.create("t", rows([0]))
    before = len(directory.files())
    path = "/v1/table/t/insert"
    with connect(admin) as client:
        client.sendall(upload(admin, 1, path, arrow_stream(rows([1]))[:-END_MARKER_BYTES]))
        client.sendall(upload(admin, 3, path, arrow_stream(rows([2])), END_STREAM))
        process.wait_until(lambda: len(directory.files()) > before, "the uploads are being read")
        client.sendall(frame(RESET, reason.to_bytes(4), stream=1))
        client.sendall(upload(admin, 5, path, arrow_stream(rows([3])), END_STREAM))
        process.wait_until(lambda: admin.count("t") >= 3, "the whole uploads are stored")
    server.stop()
    assert sorted(serve(directory).admin.query("t")["id"].to_pylist()) == [0, 2, 3]


def test_a_silent_client_is_told_to_go_and_then_cut_off(serve, directory):
    with connect(serve(directory, "--client-timeout", "1s").admin) as client:
        assert (GOAWAY, 0) in list(frames(client))


def test_an_idle_client_does_not_hold_up_the_shutdown(serve, directory):
    server = serve(directory)
    with connect(server.admin) as client:
        assert next(frames(client)) == (SETTINGS, 0)
        assert server.stop() == 0
    assert "cut off" not in server.log


def test_http1_keeps_a_connection_whose_request_outlasted_the_timeout(serve, directory):
    admin = serve(directory, "--client-timeout", "3s").admin

    def slowly(body):
        for start in range(0, len(body), len(body) // 8):
            time.sleep(0.5)
            yield body[start : start + len(body) // 8]

    client = http.client.HTTPConnection(urlsplit(admin.url).netloc)
    headers = {"x-api-key": admin.key, "content-type": ARROW_STREAM}
    client.request("POST", "/v1/table/t/create", slowly(arrow_stream(rows([1]))), headers)
    reply = client.getresponse()
    assert (reply.status, reply.will_close) == (200, False)
    client.close()
