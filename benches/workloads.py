"""The requests that are measured, spelled as the stock REST client spells them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from benches.seed import NAMESPACE, digits
from support.api import Api, path_id

# Stands in a request for the digits of a table's number, and is as long as they are.
MARK = "NNNNNNNN"
PAGE = 100


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: str = ""
    # Sent in place of the key of the `Api`.
    key: str | None = None

    def send(self, api: Api, number: int) -> None:
        path, body = (text.replace(MARK, digits(number)) for text in (self.path, self.body))
        caller = Api(api.url, self.key) if self.key else api
        caller.call(self.method, path, json.loads(body) if body else None)

    def text(self, api: Api) -> str:
        lines = [f"{self.method} {self.path} HTTP/1.1", f"host: {api.url.removeprefix('http://')}"]
        if key := self.key or api.key:
            lines.append(f"x-api-key: {key}")
        if self.body:
            lines += ["content-type: application/json", f"content-length: {len(self.body)}"]
        return "\r\n".join([*lines, "", self.body])


@dataclass(frozen=True)
class Workload:
    """Requests, and the order in which table numbers are put into them.

    `random` draws a request and one of `count` numbers from `first`. `rising` counts up from
    `first`, and so does `spread`, which draws the request. `churn` alternates between two
    requests, with the second `count` numbers ahead.
    """

    name: str
    requests: Sequence[Request]
    order: Literal["random", "rising", "spread", "churn"] = "random"
    first: int = 0
    count: int = 1


def on_table(operation: str, *segments: str) -> Request:
    path = f"/v1/table/{path_id(segments)}/{operation}?delimiter=%24"
    return Request("POST", path, json.dumps({"id": segments}))


def empty_route() -> Workload:
    return Workload("empty route", [Request("GET", "/healthz")])


def describe(tables: int) -> Workload:
    return Workload("DescribeTable", [on_table("describe", NAMESPACE, f"t{MARK}")], count=tables)


def declare(size: int) -> Workload:
    return Workload("DeclareTable", [on_table("declare", NAMESPACE, f"t{MARK}")], "rising", size)


def declare_in_root() -> Workload:
    return Workload("DeclareTable, root", [on_table("declare", f"t{MARK}")], "rising")


def churn(size: int) -> Workload:
    """Drops the oldest table and declares a new one, in turn."""
    requests = [on_table(operation, NAMESPACE, f"t{MARK}") for operation in ("drop", "declare")]
    return Workload("DropTable and DeclareTable", requests, "churn", count=size)


def list_tables(api: Api, size: int) -> Workload:
    """Full pages that start all over the namespace, at tokens which this server gave."""
    path = f"/v1/namespace/{NAMESPACE}/table/list"
    stride = min(size // 20, 10_000)
    tokens: list[str | None] = [None]
    while (len(tokens) + 1) * stride < size:
        tokens.append(api.call("GET", path, limit=stride, page_token=tokens[-1])["page_token"])
    last = api.call("GET", path, limit=PAGE, page_token=tokens[-1])["tables"]
    if len(last) != PAGE:
        raise RuntimeError(f"asked for a page of {PAGE} tables and got {len(last)}")
    pages = [f"{path}?delimiter=%24&limit={PAGE}&page_token={token}" for token in tokens[1:]]
    return Workload("ListTables", [Request("GET", page) for page in pages])
