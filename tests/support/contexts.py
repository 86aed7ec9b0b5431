"""Namespaces of the `context` template, and their JSON routes."""

from typing import Any

from support.api import Api, Id, path_id
from support.data import unique


def create(admin: Api, by: str = "tenant", dimensions: int = 2, name: str = "", **more: str) -> str:
    name = name or unique("memory")
    properties = {"template": "context", "embedding_dim": str(dimensions), "partition_by": by}
    admin.namespace(name, "create", properties=properties | more)
    return name


class Memory:
    """One caller's view of a namespace or selector."""

    def __init__(self, api: Api, id: Id) -> None:
        self.api, self.id = api, id

    def call(self, operation: str, /, **body: Any) -> Any:
        return self.api.call("POST", f"/v1/context/{path_id(self.id)}/{operation}", body)

    def add(self, *records: dict[str, Any]) -> Any:
        return self.call("add", records=records)["ids"]

    def upsert(self, *records: dict[str, Any]) -> Any:
        return self.call("upsert", records=records)["ids"]

    def records(self, **body: Any) -> list[dict[str, Any]]:
        """Follows page tokens to the end."""
        found: list[dict[str, Any]] = []
        while True:
            page = self.call("list", **body)
            found += page["records"]
            if not page["page_token"]:
                return found
            body["page_token"] = page["page_token"]

    def texts(self, **body: Any) -> list[str]:
        return [record["text_payload"] for record in self.records(**body)]

    def found(self, operation: str, /, **body: Any) -> list[str]:
        return [hit["record"]["text_payload"] for hit in self.call(operation, **body)["results"]]
