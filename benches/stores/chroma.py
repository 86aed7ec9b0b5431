"""Chroma's single-node server, with a collection for each tenant and its default HNSW index."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

from benches import load
from benches.load import Load
from benches.stores.store import TENANTS, TOP, Corpus
from benches.workloads import MARK, Request, Workload
from support import process
from support.api import Api, Json

PACKAGE = process.REPOSITORY / ".tools" / "chroma"
COLLECTIONS = "/api/v2/tenants/default_tenant/databases/default_database/collections"
# The server alone. The package's Python half, which has the telemetry, is never imported.
RUN = "import sys, chromadb_rust_bindings as it; it.cli(['chroma', 'run', sys.argv[1]])"


class Chroma:
    name = "Chroma"

    def __init__(self, api: Api, corpus: Corpus) -> None:
        self.api, self.corpus = api, corpus
        created = [api.call("POST", COLLECTIONS, {"name": f"tenant{n}"}) for n in range(TENANTS)]
        self.paths = [f"{COLLECTIONS}/{it['id']}" for it in created]
        for batch in corpus.batches():
            records = {
                "ids": corpus.ids[batch],
                "documents": corpus.texts[batch],
                "embeddings": corpus.vectors[batch],
            }
            for path in self.paths:
                api.call("POST", f"{path}/add", records)

    def nearest(self, tenant: int) -> list[str]:
        reply = self.api.call("POST", f"{self.paths[tenant]}/query", self._query(tenant))
        return list(reply["ids"][0])

    def search(self, connections: int, seconds: int) -> Load:
        bodies = [self._query(tenant) for tenant in range(TENANTS)]
        return load.apply(self.api, self._workload("query", bodies), connections, seconds)

    def add(self, connections: int, seconds: int) -> Load:
        bodies = [
            {"ids": [f"new{MARK}"], "documents": [f"note {MARK}"], "embeddings": [vector]}
            for vector in self.corpus.vectors[:TENANTS]
        ]
        return load.apply(self.api, self._workload("add", bodies), connections, seconds)

    def count(self) -> int:
        return sum(self.api.call("GET", f"{path}/count") for path in self.paths)

    def _query(self, tenant: int) -> Json:
        query = self.corpus.queries[tenant]
        return {
            "query_embeddings": [query],
            "n_results": TOP,
            "include": ["documents", "distances"],
        }

    def _workload(self, operation: str, bodies: list[Json]) -> Workload:
        requests = [
            Request("POST", f"{path}/{operation}", json.dumps(body))
            for path, body in zip(self.paths, bodies, strict=True)
        ]
        return Workload(operation, requests, "spread")


@contextmanager
def start(folder: Path, corpus: Corpus) -> Iterator[Chroma]:
    port = process.free_port()
    # Started from a file, it logs no requests and exports no traces.
    config = folder / "config.yaml"
    config.write_text(
        json.dumps({"listen_address": "127.0.0.1", "port": port, "persist_path": str(folder)})
    )
    environment = {"PYTHONPATH": str(PACKAGE), "ANONYMIZED_TELEMETRY": "false"}
    command = [sys.executable, "-c", RUN, str(config)]
    with process.serving(command, port, env=environment, stdout=DEVNULL, stderr=DEVNULL):
        yield Chroma(Api(f"http://127.0.0.1:{port}"), corpus)
