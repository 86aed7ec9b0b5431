"""Hostile input, slow clients and greedy keys, none of which may stop the server."""

import random
import resource
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
import pytest
import urllib3

from support import codes, contexts, tls
from support.api import ARROW_STREAM, ApiError, arrow_stream, grant
from support.data import rows

DEEP = 100_000


def nested_arrow(depth):
    """A stream whose one column is a list of lists, `depth` deep."""
    kind = pa.int8()
    for _ in range(depth):
        kind = pa.list_(kind)
    return pa.schema([("deep", kind)]).serialize().to_pybytes()


def hostile_uploads():
    whole = arrow_stream(rows(range(1000)))
    schema = 8 + struct.unpack("<i", whole[4:8])[0]
    zeros = pa.table({"id": pa.repeat(0, 40_000_000)})
    yield from (whole[:cut] for cut in [1, 7, schema - 1, schema + 20, len(whole) // 2])
    yield b"\xff\xff\xff\xff\xff\xff\xff\x7f" + bytes(64)
    yield whole[:schema] + b"\xff\xff\xff\xff\x00\x00\x00\x70"
    yield arrow_stream(zeros, compression="zstd")
    yield nested_arrow(60)


def test_hostile_input_gets_a_4xx_under_a_memory_cap(serve, directory):
    server = serve(directory)
    admin = server.admin
    admin.create("t", rows([1]))
    memory = contexts.create(admin) + "$tenant=a"
    # Threads reserve their stacks whole, so the cap is a GiB on top of what is mapped already.
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    mapped = int(status.split("VmData:")[1].split()[0]) << 10
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (mapped + (1 << 30),) * 2)

    requests = [("/v1/table/t/insert", upload, ARROW_STREAM) for upload in hostile_uploads()]
    bodies = [b'{"k": 1, "filter": "id', b"[" * DEEP, b'{"a":' * DEEP, b'"' + b"x" * (20 << 20)]
    for path in ["/v1/table/t/query", f"/v1/context/{memory}/add", "/v1/auth/keys"]:
        requests += [(path, body, "application/json") for body in bodies]
    for sql in [
        "(" * 30_000,
        "NOT " * 16_000 + "true",
        "id" + "+1" * 30_000 + ">0",
        "[" * 30_000,
        "x" * 70_000,
    ]:
        requests += [("/v1/table/t/count_rows", {"predicate": sql}, "application/json")]
    for path, body, kind in requests:
        reply = admin.send("POST", path, body, {"content-type": kind})
        assert 400 <= reply.status < 500, (path, str(body)[:80], reply.data[:300])
    assert admin.count("t") == 1


def test_a_damaged_arrow_stream_is_never_a_server_error(admin, ns):
    admin.create(f"{ns}$t", rows([1]))
    whole, draw = arrow_stream(rows(range(8))), random.Random(0)
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.choice([0, 0x7F, 0xFF])
        reply = admin.send(
            "POST", f"/v1/table/{ns}$t/insert", bytes(damaged), {"content-type": ARROW_STREAM}
        )
        assert reply.status < 500, reply.data


def test_one_key_s_rate_does_not_limit_another(serve, directory):
    admin = serve(directory, "--max-key-rate", "2").admin
    greedy, modest = (admin.with_key(grant("", "reader")) for _ in range(2))
    replies = (greedy.send("GET", "/v1/auth/whoami") for _ in range(1000))
    refusal = ApiError(next(reply for reply in replies if reply.status != 200))
    assert (refusal.status, refusal.code) == (429, codes.THROTTLED)
    assert modest.send("GET", "/v1/auth/whoami").status == 200


@pytest.mark.parametrize("stage", ["silent", "headers", "json", "upload"])
def test_a_client_that_stalls_is_cut_off(serve, directory, stage):
    admin = serve(directory, "--client-timeout", "1s").admin
    operation = "create" if stage == "upload" else "declare"
    head = f"POST /v1/table/t/{operation} HTTP/1.1\r\nhost: h\r\nx-api-key: {admin.key}\r\n"
    sent = {"silent": "", "headers": head}.get(stage, head + "content-length: 99\r\n\r\n{")
    with socket.create_connection(("127.0.0.1", urlsplit(admin.url).port), timeout=60) as client:
        client.sendall(sent.encode())
        assert b" 200 " not in client.makefile("rb").read()
    assert admin.tables() == []


def test_tls_serves_the_api_and_names_itself_in_credentials(serve, directory, tmp_path):
    cert, key = tls.certificate(tmp_path)
    server = serve(directory, "--tls-cert", cert, "--tls-key", key)
    assert server.url.startswith("https://")
    http = urllib3.PoolManager(
        ca_certs=cert, retries=False, headers={"x-api-key": server.admin.key}
    )
    declared = http.request("POST", f"{server.url}/v1/table/t/declare", json={}).json()
    assert declared["storage_options"]["aws_endpoint"].rstrip("/") == server.url
    with pytest.raises(urllib3.exceptions.ProtocolError):
        http.request("GET", server.url.replace("https", "http") + "/healthz")
