"""What an operator sees of a server: metrics, traces and the audit trail."""

import json

import pytest

from support import codes, contexts
from support.api import Api, grant, refused
from support.contexts import Memory
from support.data import partitioned, rows
from support.metrics import metric
from support.stub import Stub


def test_metrics_count_work_and_name_no_tenant(serve, directory):
    admin = serve(directory).admin
    name = partitioned(admin)
    admin.insert(name, rows([1], "zq-tenant"))
    for _ in range(3):
        admin.table(f"{name}$tenant=zq-tenant", "describe")
    text = Api(admin.url).send("GET", "/metrics").data.decode()
    assert 'pennon_request_seconds_count{operation="DescribeTable",outcome="ok"} 3' in text
    assert "zq-tenant" not in text
    assert name not in text


def test_metrics_count_the_calls_to_storage(serve, directory):
    admin = serve(directory).admin
    admin.create("t", rows([1]))
    puts, gets = [metric(admin, "storage_requests_total", method=it) for it in ["put", "get"]]
    admin.query("t")
    assert metric(admin, "storage_requests_total", method="put") == puts
    assert metric(admin, "storage_requests_total", method="get") > gets
    admin.insert("t", rows([2]))
    assert metric(admin, "storage_requests_total", method="put") >= puts + 2


def slow_requests(server):
    events = [json.loads(line) for line in server.log.splitlines()]
    return [event for event in events if event.get("message") == "slow request"]


def test_a_slow_request_is_logged_with_its_calls_to_storage(serve, directory):
    server = serve(directory, "--log-format=json", "--slow-request=1ns")
    memory = Memory(server.admin, f"{contexts.create(server.admin)}$tenant=acme")
    for text in ["first", "second"]:
        memory.add({"text": text})
    for _ in range(2):
        memory.call("list")
    calls = [(it["operation"], it["storage"]) for it in slow_requests(server)[-3:]]
    assert calls == [
        ("AddRecords", "list=1 probe=2 put=2"),
        ("ListRecords", "get=2 list=1 probe=2"),
        ("ListRecords", "list=1 probe=2"),
    ]


@pytest.mark.parametrize("limit", ["0s", "1h"])
def test_other_requests_are_not_logged(serve, directory, limit):
    server = serve(directory, "--log-format=json", f"--slow-request={limit}")
    server.admin.create("t", rows([1]))
    assert slow_requests(server) == []


def test_traces_reach_a_collector_and_name_no_tenant(serve, directory):
    # A stub of a collector: it takes the protobuf, and does not decode it.
    with Stub(lambda _: (200, b"")) as collector:
        server = serve(directory, "--otlp-endpoint", f"{collector.url}/v1/traces")
        server.admin.create("zq-table", rows([1]))
        server.stop()
    sent = b"".join(call.body for call in collector.calls if call.path == "/v1/traces")
    assert [word for word in [b"CreateTable", b"storage", b"probe"] if word not in sent] == []
    assert b"zq-table" not in sent


@pytest.mark.parametrize("where", ["file", "stderr"])
def test_each_vend_write_denial_and_key_change_is_audited(serve, directory, tmp_path, where):
    file = tmp_path / "audit.jsonl"
    server = serve(directory, *(["--audit-log", str(file)] if where == "file" else []))
    name = partitioned(server.admin)
    acme = server.admin.with_key(grant(name, "writer", tenant="acme"))
    key_id = acme.call("GET", "/v1/auth/whoami")["id"]
    acme.insert(name, rows([1]))
    acme.count(name)
    vended = acme.table(name, "describe")["storage_options"]
    with refused(codes.DENIED):
        acme.count([name, 'tenant=x"\n{"audit": "forged"}'])
    server.admin.call("DELETE", f"/v1/auth/keys/{key_id}")
    server.stop()

    text = file.read_text() if where == "file" else server.log
    events = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    assert [(it["audit"], it["operation"], it["key_id"] == key_id) for it in events] == [
        ("write", "CreateNamespace", False),
        ("key", "CreateKey", False),
        ("write", "InsertIntoTable", True),
        ("vend", "DescribeTable", True),
        ("denial", "CountTableRows", True),
        ("key", "RevokeKey", False),
    ]
    assert "acme" in json.dumps(events[2])
    secrets = [
        acme.key,
        server.admin.key,
        vended["aws_secret_access_key"],
    ]
    assert [secret for secret in secrets if secret in text] == []
