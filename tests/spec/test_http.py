"""What holds for every route: ids, errors and headers."""

import json

import pytest

from support import codes
from support.api import Api, ApiError, refused
from support.data import rows
from support.process import REPOSITORY
from support.server import pennon


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/openapi.json"])
def test_probes_and_the_api_document_need_no_key(admin, path):
    assert Api(admin.url).send("GET", path).status == 200


def test_the_committed_api_document_is_current(admin):
    committed = json.loads((REPOSITORY / "openapi/pennon.json").read_text())
    assert json.loads(pennon("openapi").stdout) == committed, "run `make openapi`"
    assert admin.call("GET", "/openapi.json") == committed


def test_every_reply_has_a_request_id_of_its_own(admin):
    replies = [
        admin.send("GET", "/healthz"),
        admin.send("GET", "/v1/namespace/%24/list"),
        admin.send("GET", "/v1/namespace/%24/list"),
        admin.send("GET", "/v1/nothing"),
        Api(admin.url).send("GET", "/v1/table"),
    ]
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nothing", 404),
        ("POST", "/v1/table/t/nothing", 404),
        ("POST", "/v2/namespace/a/create", 404),
        ("PUT", "/v1/namespace/a/create", 405),
    ],
)
def test_an_unknown_route_gets_the_error_json(admin, method, path, status):
    reply = admin.send(method, path)
    assert reply.headers["content-type"] == "application/json"
    assert (reply.status, ApiError(reply).code) == (status, codes.UNSUPPORTED)


@pytest.mark.parametrize(
    "body",
    [b"{", b"[1]", b"\xff\xfe", b"{} {}", b'{"mode": 7}', b'{"id": "a"}', b'{"properties": [1]}'],
)
def test_a_malformed_body_is_invalid_input(admin, ns, body):
    with refused(codes.INVALID_INPUT):
        admin.call("POST", f"/v1/namespace/{ns}$child/create", body)
    assert admin.namespaces(ns) == []


def test_a_field_of_the_wrong_type_is_named(admin):
    with refused(codes.INVALID_INPUT, "load_detailed_metadata"):
        admin.table("t", "describe", load_detailed_metadata="perhaps")


@pytest.mark.parametrize("query", [{"limit": "many"}, {"limit": -1}, {"page_token": "?!"}])
def test_a_malformed_query_is_invalid_input(admin, query):
    with refused(codes.INVALID_INPUT, *query):
        admin.namespaces(**query)


@pytest.mark.parametrize("id", ["a$$b", "%ff", "a%00b"])
def test_a_malformed_id_is_invalid_input(admin, id):
    with refused(codes.INVALID_INPUT):
        admin.call("POST", f"/v1/namespace/{id}/create", {})


def test_a_body_id_must_be_the_path_id(admin, ns):
    with refused(codes.INVALID_INPUT):
        admin.namespace(f"{ns}$a", "create", id=[ns, "b"])
    assert admin.namespaces(ns) == []
    admin.namespace(f"{ns}$a", "create", id=[ns, "a"])
    assert admin.namespaces(ns) == ["a"]


def test_a_body_is_optional(admin, ns):
    admin.call("POST", f"/v1/namespace/{ns}$a/create")
    assert admin.namespaces(ns) == ["a"]


def test_a_plus_in_the_path_is_a_space(admin, ns):
    admin.call("POST", f"/v1/namespace/{ns}%24a+b/create", {})
    admin.call("POST", f"/v1/namespace/{ns}%24a%2Bb/create", {})
    assert admin.namespaces(ns) == ["a b", "a+b"]


def test_a_request_may_choose_its_delimiter(admin, ns):
    admin.call("POST", f"/v1/namespace/{ns}::child/create", {}, delimiter="::")
    admin.create(f"{ns}/child/t", rows([1]), delimiter="/")
    assert admin.tables(f"{ns}$child") == ["t"]
    assert admin.tables(f"{ns}.child", delimiter=".") == ["t"]
    assert ns in admin.namespaces(":", delimiter=":")
    assert f"{ns}.child.t" in admin.all_tables(delimiter=".")


def test_a_name_cannot_hold_the_stored_delimiter(admin, ns):
    with refused(codes.INVALID_INPUT, "$"):
        admin.call("POST", f"/v1/namespace/{ns}.a$b/create", {}, delimiter=".")
    with refused(codes.INVALID_INPUT, "$"):
        admin.namespace(f"{ns}$a$b", "create", id=[ns, "a$b"])
    assert admin.namespaces(ns) == []
