"""A context namespace with a partition and a key for each tenant."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benches import load, servers
from benches.load import Load
from benches.servers import PENNON, Running
from benches.stores.store import TENANTS, TOP, Corpus
from benches.workloads import MARK, Request, Workload
from support import contexts
from support.api import Json, grant
from support.contexts import Memory
from support.embedding import DIMENSIONS
from support.roots import Directory

NAMESPACE = "contexts"
ROLES = ["user", "assistant"]


class Pennon:
    name = PENNON

    def __init__(self, server: Running, corpus: Corpus) -> None:
        self.server, self.corpus = server, corpus
        grants = [grant(NAMESPACE, "writer", tenant=f"t{n}") for n in range(TENANTS)]
        self.tenants = [Memory(server.api.with_key(it), NAMESPACE) for it in grants]

    def fill(self) -> None:
        corpus = self.corpus
        contexts.create(self.server.api, dimensions=DIMENSIONS, name=NAMESPACE)
        records = [
            {"id": id, "text": text, "embedding": vector, "role": ROLES[int(id) % len(ROLES)]}
            for id, text, vector in zip(corpus.ids, corpus.texts, corpus.vectors, strict=True)
        ]
        for memory in self.tenants:
            for batch in corpus.batches():
                memory.add(*records[batch])
        self.optimize()

    def optimize(self) -> None:
        self.server.api.table(NAMESPACE, "optimize")

    def workload(self, operation: str, body_of: Callable[[int], Json]) -> Workload:
        path = f"/v1/context/{NAMESPACE}/{operation}"
        requests = [
            Request("POST", path, json.dumps(body_of(n)), memory.api.key)
            for n, memory in enumerate(self.tenants)
        ]
        return Workload(operation, requests, "spread")

    def search_body(self, tenant: int) -> Json:
        return {"query": self.corpus.queries[tenant], "limit": TOP, "include_embedding": False}

    def new_record(self, tenant: int) -> Json:
        return {"text": f"note {MARK}", "embedding": self.corpus.vectors[tenant]}

    def warm(self, workload: Workload) -> None:
        """Asks each tenant once, so that its records are cached."""
        for request in workload.requests:
            request.send(self.server.api, 0)

    def apply(self, workload: Workload, connections: int, seconds: int) -> Load:
        self.warm(workload)
        return load.apply(self.server.api, workload, connections, seconds)

    def nearest(self, tenant: int) -> list[str]:
        hits = self.tenants[tenant].call("search", **self.search_body(tenant))["results"]
        return [hit["record"]["id"] for hit in hits]

    def search(self, connections: int, seconds: int) -> Load:
        return self.apply(self.workload("search", self.search_body), connections, seconds)

    def add(self, connections: int, seconds: int) -> Load:
        adds = self.workload("add", lambda tenant: {"records": [self.new_record(tenant)]})
        return load.apply(self.server.api, adds, connections, seconds)

    def count(self) -> int:
        return int(self.server.api.count(NAMESPACE))


@contextmanager
def start(folder: Path, corpus: Corpus) -> Iterator[Pennon]:
    with servers.pennon(Directory(folder), role="admin") as server:
        store = Pennon(server, corpus)
        store.fill()
        yield store
