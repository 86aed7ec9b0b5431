"""Plain HTTP calls to a Pennon server, with nothing of a client's behaviour in between."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow as pa
import pytest
import urllib3

from support import codes

# An id is its segments, or text in which `$` separates them. The root is empty.
Id = str | Sequence[str]
Json = dict[str, Any]

ARROW_STREAM = "application/vnd.apache.arrow.stream"
_POOL = urllib3.PoolManager(maxsize=32, retries=False, timeout=120)


class ApiError(Exception):
    """A reply that is not a success. Its body must be the spec's error JSON."""

    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        super().__init__(f"HTTP {reply.status}: {reply.data.decode(errors='replace')}")
        body = reply.json()
        self.status = reply.status
        self.code: int = body["code"]
        self.message: str = body["error"]


@contextmanager
def refused(code: int, *words: str) -> Iterator[pytest.ExceptionInfo[ApiError]]:
    """Expects the block to fail with this code, its HTTP status, and a message with these words."""
    with pytest.raises(ApiError) as caught:
        yield caught
    error = caught.value
    assert (error.code, error.status) == (code, codes.STATUS[code]), error
    for word in words:
        assert word in error.message, error


def path_id(id: Id) -> str:
    return quote((id if isinstance(id, str) else "$".join(id)) or "$", safe="")


def arrow_stream(rows: pa.Table, **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue())


def grant(namespace: str, role: str, **selector: Any) -> Json:
    path = namespace.split("$") if namespace else []
    return {"namespace": path, "role": role} | ({"selector": selector} if selector else {})


@dataclass(frozen=True)
class Api:
    url: str
    key: str | None = None

    def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        **query: Any,
    ) -> urllib3.BaseHTTPResponse:
        """Sends a dict as JSON, an Arrow table as a stream, and anything else as it is."""
        sent = {"x-api-key": self.key} if self.key else {}
        if isinstance(body, dict):
            body, sent["content-type"] = json.dumps(body).encode(), "application/json"
        elif isinstance(body, pa.Table):
            body, sent["content-type"] = arrow_stream(body), ARROW_STREAM
        texts = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in query.items()
            if value is not None
        }
        url = self.url + path + (f"?{urlencode(texts)}" if texts else "")
        return _POOL.request(method, url, body=body, headers=sent | dict(headers or {}))

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Like `send`, but gives the reply's JSON or raises ApiError."""
        reply = self.send(method, path, body, **query)
        if reply.status >= 300:
            raise ApiError(reply)
        return reply.json() if reply.data else None

    def namespace(self, id: Id, operation: str, /, **body: Any) -> Any:
        return self.call("POST", f"/v1/namespace/{path_id(id)}/{operation}", body)

    def table(self, id: Id, operation: str, /, **body: Any) -> Any:
        return self.call("POST", f"/v1/table/{path_id(id)}/{operation}", body)

    def create(self, id: Id, rows: Any, **query: Any) -> Any:
        return self._upload(id, "create", rows, query)

    def insert(self, id: Id, rows: Any, **query: Any) -> Any:
        return self._upload(id, "insert", rows, query)

    def count(self, id: Id, predicate: str | None = None, **body: Any) -> Any:
        filtered = {} if predicate is None else {"predicate": predicate}
        return self.table(id, "count_rows", **filtered, **body)

    def query(self, id: Id, **body: Any) -> pa.Table:
        """A scan, unless the body has a `vector` or a `full_text_query`."""
        if isinstance(body.get("vector"), list):
            body["vector"] = {"single_vector": body["vector"]}
        reply = self.send("POST", f"/v1/table/{path_id(id)}/query", {"k": 0} | body)
        if reply.status >= 300:
            raise ApiError(reply)
        return pa.ipc.open_file(reply.data).read_all()

    def merge(self, id: Id, rows: Any, on: Sequence[str] = ("id",), **query: Any) -> Any:
        """An upsert, unless `query` says otherwise."""
        upsert = {"when_matched_update_all": True, "when_not_matched_insert_all": True}
        pairs = [("on", column) for column in on]
        for name, value in (upsert | query).items():
            pairs.append((name, value if isinstance(value, str) else json.dumps(value)))
        return self._upload(id, f"merge_insert?{urlencode(pairs)}", rows, {})

    def partition(self, id: Id, operation: str, /, **body: Any) -> Any:
        return self.call("POST", f"/v1/partition/{path_id(id)}/{operation}", body)

    def namespaces(self, id: Id = "", **query: Any) -> list[str]:
        return self._listed(f"/v1/namespace/{path_id(id)}/list", "namespaces", query)

    def tables(self, id: Id = "", **query: Any) -> list[str]:
        return self._listed(f"/v1/namespace/{path_id(id)}/table/list", "tables", query)

    def all_tables(self, **query: Any) -> list[str]:
        return self._listed("/v1/table", "tables", query)

    def partitions(self, id: Id, **body: Any) -> list[Json]:
        reply = self.call("POST", f"/v1/partition/{path_id(id)}/list", body)
        return list(reply["partitions"])

    def versions(self, id: Id, **query: Any) -> list[int]:
        reply = self.call("POST", f"/v1/table/{path_id(id)}/version/list", **query)
        return [entry["version"] for entry in reply["versions"]]

    def with_key(self, *grants: Json, **body: Any) -> "Api":
        """Makes a key with these grants, and gives an Api that sends it."""
        request = {"name": "test", "grants": list(grants)} | body
        return Api(self.url, self.call("POST", "/v1/auth/keys", request)["key"])

    def _upload(self, id: Id, operation: str, rows: Any, query: Json) -> Any:
        path = f"/v1/table/{path_id(id)}/{operation}"
        return self.call("POST", path, rows, headers={"content-type": ARROW_STREAM}, **query)

    def _listed(self, path: str, field: str, query: Json) -> list[str]:
        """Follows page tokens to the end of a list."""
        names: list[str] = []
        while True:
            page = self.call("GET", path, **query)
            names += page[field]
            if not page.get("page_token"):
                return names
            query = query | {"page_token": page["page_token"]}
