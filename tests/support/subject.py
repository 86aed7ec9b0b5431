"""A table under test, as its users reach it: a plain one, or a tenant's partition."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from support import clients, generated
from support.api import Api, arrow_stream, grant
from support.data import partitioned, unique


@dataclass(frozen=True)
class Subject:
    id: str
    api: Api

    @classmethod
    def create(cls, admin: Api, kind: str, rows: pa.Table) -> "Subject":
        """Writes rows of tenant acme, and gives them with a key that reaches nothing else."""
        if kind == "partition":
            namespace = partitioned(admin, schema=rows.schema)
            id, own = f"{namespace}$tenant=acme", grant(namespace, "admin", tenant="acme")
        else:
            namespace = unique()
            admin.namespace(namespace, "create")
            id, own = f"{namespace}$t", grant(namespace, "admin")
        admin.create(id, rows)
        return cls(id, admin.with_key(own))

    @property
    def client(self) -> Any:
        return generated.tables(self.api)

    def dataset(self) -> Any:
        """The table as pylance reads it from storage."""
        return clients.dataset(self.api, self.id)

    def query(self, k: int = 0, **fields: Any) -> pa.Table:
        reply = self.client.query_table(self.id, {"k": k, "vector": {}} | fields)
        return pa.ipc.open_file(pa.py_buffer(reply)).read_all()

    def merge(self, rows: pa.Table, on: str = "id", **parameters: Any) -> Any:
        return self.client.merge_insert_into_table(self.id, [on], arrow_stream(rows), **parameters)


KINDS = ["table", "partition"]
